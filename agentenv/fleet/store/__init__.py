"""Snapshots in the shared store: formats, upload, download and garbage collection."""
