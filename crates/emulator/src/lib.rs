//! A stand-in for the CUDA libraries that lets tests run kernels on the CPU.
