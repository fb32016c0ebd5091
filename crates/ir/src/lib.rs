//! Data types, tensors, symbolic sizes and the graph of Sardonyx.
