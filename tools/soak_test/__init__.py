"""The soak test: clients that model every sandbox's contents, and fault injection."""
