"""Conversion of kernels, Debian packages and OCI images to layers."""
