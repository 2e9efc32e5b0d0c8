"""Latency benchmarks, with the models interleaved."""
