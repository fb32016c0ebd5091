//! The Python extension module of Sardonyx.
