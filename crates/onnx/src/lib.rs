//! Reads ONNX files and traces them into Sardonyx graphs.
#![allow(dead_code)]

mod attribute;
mod node;
mod ops;
mod trace;

pub use node::Item;
