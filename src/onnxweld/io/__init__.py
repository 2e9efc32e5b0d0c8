"""Reads and writes models and their weights files."""
