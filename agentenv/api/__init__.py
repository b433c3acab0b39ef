"""The node's HTTP API, which translates E2B's requests into sandbox and template operations."""
