"""Runs models on ONNX Runtime in worker processes, so that a crash or a hang becomes an exception."""
