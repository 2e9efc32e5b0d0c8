"""Replaces attention, decomposed or fused, by the SDPA operator."""
