"""Names that the command line checks before it imports torch."""

BACKENDS = ("torch", "onnx", "onnx-int8")
