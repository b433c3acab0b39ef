"""Request forwarding between nodes, and the routes that only a fleet has."""
