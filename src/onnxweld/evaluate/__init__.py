"""Evaluation by execution: error metrics, verification and benchmarks."""
