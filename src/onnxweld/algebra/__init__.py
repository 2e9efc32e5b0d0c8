"""Symbolic dimensions and memory layouts, independent of ONNX."""
