"""Layers, the disks and guest memory built from them, and the records that reference them."""
