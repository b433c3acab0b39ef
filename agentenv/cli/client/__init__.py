"""Clients of a node's control plane and of a sandbox's envd routes."""
