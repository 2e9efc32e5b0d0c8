"""Runs a model on a sequence of feeds, in one session or partitioned."""
