"""HTTP support code that the control plane and the data plane share."""
