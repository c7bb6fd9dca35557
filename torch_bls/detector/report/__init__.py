"""The files that the command writes for people."""
