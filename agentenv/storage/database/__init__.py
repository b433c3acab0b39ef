"""The node's SQLite records, their migrations, and the build cache."""
