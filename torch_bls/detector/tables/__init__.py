"""Files and data frames as a graph."""
