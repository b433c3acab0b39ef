"""The Firecracker backend, for hosts with KVM."""
