"""The network, the trees, their blend, and the saved format."""
