"""Sandboxes: their lifecycle, and the VMs that they run on."""
