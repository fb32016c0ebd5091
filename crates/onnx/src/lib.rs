//! Reads ONNX files and traces them into Sardonyx graphs.
