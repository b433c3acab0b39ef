"""The service of the `code-interpreter-v1` template. It runs in the guest, never in the node."""
