"""One running VM: its guest channel, its captures, and pools of prestarted VMs."""
