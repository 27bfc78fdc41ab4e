"""The translation of programs to ONNX."""
