//! Runs Sardonyx graphs on the CPU.
