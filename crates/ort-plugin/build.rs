//! Keeps the library loaded when ONNX Runtime lets go of it: its threads and CUDA's handles live as long as the process.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
