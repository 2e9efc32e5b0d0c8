"""Quantization to int8, int4 and fp16 within a measured error budget."""
