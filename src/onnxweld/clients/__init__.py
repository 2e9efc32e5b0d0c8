"""Writes the files that each client needs in an output directory."""
