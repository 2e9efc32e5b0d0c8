"""Basic queries on ONNX graphs."""
