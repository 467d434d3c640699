"""What the plugins for inference servers share. Importing it needs no host and touches no GPU."""
