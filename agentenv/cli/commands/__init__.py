"""The Click commands: argument parsing and output."""
