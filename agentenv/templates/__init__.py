"""Templates, which are named snapshots that sandboxes are created from, and their builds."""
