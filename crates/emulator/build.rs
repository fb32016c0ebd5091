//! Compiles `library/` into one shared object, and links the names of NVIDIA's libraries to it.

use std::path::Path;
use std::process::Command;

const LIBRARY: &str = "libsardonyx_emulator.so";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for path in ["library", "device/fibers.h", "device/halves.h"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let (out, root) = (std::env::var("OUT_DIR")?, std::env::var("CARGO_MANIFEST_DIR")?);
    let sources =
        ["blas", "compiler", "device", "fibers", "memory", "streams"].map(|name| format!("library/{name}.cpp"));
    let status = Command::new("g++")
        .args(["-std=c++17", "-O2", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"])
        .args([format!("-DEMULATOR_ROOT={root:?}"), format!("-DEMULATOR_LIBRARY=\"{out}/{LIBRARY}\"")])
        .args(sources)
        .args([format!("-Wl,-soname,{LIBRARY}"), format!("-o{out}/new.so"), "-ldl".into()])
        .status()
        .map_err(|error| format!("the emulator needs g++: {error}"))?;
    if !status.success() {
        return Err("g++ could not compile the emulator".into());
    }
    // Tests that are running never see half a library.
    std::fs::rename(format!("{out}/new.so"), format!("{out}/{LIBRARY}"))?;
    for name in ["libcuda.so.1", "libnvrtc.so.13", "libcublasLt.so.13"] {
        let link = Path::new(&out).join(name);
        if !link.exists() {
            std::os::unix::fs::symlink(LIBRARY, link)?;
        }
    }
    Ok(())
}
