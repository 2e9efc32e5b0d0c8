"""The ordered list of rewrite phases."""
