"""Thin wrappers for the Linux system calls that Python lacks."""
