"""The HTTP server: its listening socket, TLS, connection limits and request dispatch."""
