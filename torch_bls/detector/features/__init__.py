"""What the network and the trees read about each node."""
