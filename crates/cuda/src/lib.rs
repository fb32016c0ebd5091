//! Generates, compiles and launches the CUDA kernels of Sardonyx.
