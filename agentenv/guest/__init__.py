"""The guest agent, which runs inside the VM, and its protocol. Uses only the standard library."""
