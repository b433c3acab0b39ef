"""The data plane: the routes of E2B's envd, served by the node."""
