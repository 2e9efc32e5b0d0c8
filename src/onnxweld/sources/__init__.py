"""Loads a model bundle from ONNX files, a checkpoint or an adapter."""
