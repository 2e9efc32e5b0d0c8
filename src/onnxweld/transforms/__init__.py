"""The rewrites, one package for each kind."""
