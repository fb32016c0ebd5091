//! The CUDA driver, NVRTC and cuBLASLt, loaded at run time.
