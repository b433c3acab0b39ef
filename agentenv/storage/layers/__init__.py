"""Immutable layer files, stacks of them, and their reference counting."""
