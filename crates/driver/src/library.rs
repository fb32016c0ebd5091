//! Finds NVIDIA's shared libraries and binds their functions.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::{Error, Result};

static PREFERRED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
static ADDED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
const TOOLKITS: [&str; 3] = ["/usr/local/cuda/lib64", "/usr/local/cuda-13/lib64", "/usr/local/cuda-12/lib64"];

/// Adds the folders of NVIDIA's pip packages under `site-packages/nvidia`. CUDA 13's share one, and 12's each have one.
/// They are searched after `LD_LIBRARY_PATH` and before the system's.
pub fn add_pip_folders(nvidia: &Path) {
    ADDED.lock().extend(["cu13", "cuda_nvrtc", "cublas"].map(|package| nvidia.join(package).join("lib")));
}

/// Adds a folder to search before all others, for the driver too. Libraries that are already loaded stay.
pub fn prefer_library_folder(folder: impl Into<PathBuf>) {
    PREFERRED.lock().push(folder.into());
}

/// The path of the driver, or its bare name for the system's loader to find.
pub(crate) fn driver_path() -> PathBuf {
    const NAME: &str = "libcuda.so.1";
    PREFERRED.lock().iter().map(|folder| folder.join(NAME)).find(|path| path.is_file()).unwrap_or(NAME.into())
}

/// The libraries that are installed apart from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    Nvrtc,
    CublasLt,
}

impl Library {
    /// The file that is or would be loaded: of CUDA 13 or 12, and no newer than the driver.
    pub fn path(self) -> Result<PathBuf> {
        let newest = crate::driver_version().map_or(13, |(major, _)| major.clamp(12, 13));
        let stem = if self == Self::Nvrtc { "libnvrtc" } else { "libcublasLt" };
        let names: Vec<_> = (12..=newest).rev().map(|major| format!("{stem}.so.{major}")).collect();

        let mut folders = PREFERRED.lock().clone();
        let variable = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        folders.extend(std::env::split_paths(&variable).filter(|folder| !folder.as_os_str().is_empty()));
        folders.extend(ADDED.lock().iter().cloned());
        folders.extend(TOOLKITS.map(PathBuf::from));
        let mut paths = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
        let found = paths.find(|path| path.is_file()).or_else(|| names.iter().find_map(|name| ask_loader(name)));
        found.ok_or_else(|| self.missing(&names[0], newest))
    }

    fn missing(self, file: &str, major: u32) -> Error {
        let (name, package) =
            if self == Self::Nvrtc { ("NVRTC", "nvidia-cuda-nvrtc") } else { ("cuBLASLt", "nvidia-cublas") };
        let package = if major == 12 { format!("{package}-cu12") } else { format!("'{package}=={major}.*'") };
        Error::Unusable(format!(
            "{name} ({file}) was not found. For Python, run `pip install {package}`; otherwise install the CUDA \
             {major} toolkit, or name the library's folder in LD_LIBRARY_PATH"
        ))
    }
}

/// Where the system's loader finds `name`. It only tells once it has loaded the library, which then stays.
fn ask_loader(name: &str) -> Option<PathBuf> {
    let handle = libloading::os::unix::Library::from(open(Path::new(name)).ok()?).into_raw();
    let mut folder = [0u8; libc::PATH_MAX as usize + 1];
    // SAFETY: the handle is live, and the request writes a path of at most PATH_MAX bytes.
    if unsafe { libc::dlinfo(handle, libc::RTLD_DI_ORIGIN, folder.as_mut_ptr().cast()) } != 0 {
        return None;
    }
    Some(Path::new(std::ffi::CStr::from_bytes_until_nul(&folder).ok()?.to_str().ok()?).join(name))
}

pub(crate) fn open(path: &Path) -> Result<libloading::Library> {
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    unsafe { libloading::Library::new(path) }.map_err(|error| {
        let reason = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error::Unusable(format!("{} could not be loaded: {reason}", path.display()))
    })
}

/// Declares a table of C functions that return a status, and `bind`, which fills it from a library that then stays.
macro_rules! functions {
    ($table:ident { $($name:ident($($parameter:ty),*);)* }) => {
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> i32,)*
        }

        impl $table {
            fn bind(library: libloading::Library, path: &std::path::Path) -> $crate::Result<Self> {
                let library = std::mem::ManuallyDrop::new(library);
                let too_old = |name| $crate::Error::Unusable(format!(
                    "{} lacks {name}: update it to CUDA 12.4 (driver 550) or later", path.display()
                ));
                Ok(Self {
                    // SAFETY: the types are those in NVIDIA's headers, and the library is never unloaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.map_err(|_| too_old(stringify!($name)))?,)*
                })
            }
        }
    };
}
pub(crate) use functions;

/// Calls a function of a table, and turns its status into a `Result` with the table's `failure`.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match ($table.$name)($($argument),*) {
            0 => Ok(()),
            status => Err($table.failure(stringify!($name), status)),
        }
    };
}
pub(crate) use call;
