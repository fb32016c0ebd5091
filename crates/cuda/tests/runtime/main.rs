//! The runtime on the emulator, with programs written by hand.

mod failures;
mod programs;
mod replay;
mod transfers;
