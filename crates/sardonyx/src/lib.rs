//! Runs ONNX models on NVIDIA GPUs as a few fused kernels.
