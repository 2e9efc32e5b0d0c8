"""Mandatory rewrites that make a model valid for its target."""
