"""Recognizers. Each returns a target-neutral description of a subgraph, and leaves the graph unchanged."""
