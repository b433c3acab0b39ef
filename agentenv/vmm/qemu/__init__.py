"""The QEMU backend, for hosts without KVM."""
