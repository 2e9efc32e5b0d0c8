"""Tasks: the ways in which one or more components turn a sample into the outputs that a user reads."""
