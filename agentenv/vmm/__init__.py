"""Virtual machine monitors (VMMs) that implement one interface."""
