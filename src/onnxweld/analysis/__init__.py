"""Static analyses of what a graph computes."""
