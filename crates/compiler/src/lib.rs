//! Rewrites a Sardonyx graph and groups it into fused kernels.
