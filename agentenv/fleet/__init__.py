"""Multi-node operation: the shared store, and membership, templates and ownership in etcd."""
