"""The onnx backend: standard ONNX operators on stock ONNX Runtime."""
