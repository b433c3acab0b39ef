"""The control plane: the API-key-authenticated routes that manage sandboxes and templates."""
