"""Real nodes, fleets, registries and networks for the tests, the benchmark and the soak test."""
