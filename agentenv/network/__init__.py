"""Guest networking: each VM's network namespace and tap device, and its user-space gateway."""
