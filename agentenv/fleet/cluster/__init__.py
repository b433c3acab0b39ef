"""Coordination: etcd, membership, placement and connections to peers."""
