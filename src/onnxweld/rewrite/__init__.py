"""The rewrite engine: rules, the graph builder and the driver that applies patches."""
