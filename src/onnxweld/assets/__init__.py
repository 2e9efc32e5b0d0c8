"""Reads the configuration, tokenizer and processors that accompany a model."""
