"""The same guest on a bare VMM, without a node."""
