"""Verification by execution: of a full model against the original, and of a patch against the nodes it replaces."""
