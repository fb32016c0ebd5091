"""The module paths under which programs written for ONNX Runtime look for its exceptions."""
