"""Decompositions of fused operators into simpler ones."""
