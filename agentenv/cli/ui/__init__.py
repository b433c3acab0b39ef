"""Terminal output: messages, progress and tables."""
