"""The benchmark that `tools/bench` runs."""
