"""Writable disks, and the FUSE and ublk front ends that export them to a VMM."""
