//! Compiles CUDA C++ to cubins with NVRTC, which needs neither a GPU nor a driver.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::library::{self, call, functions};
use crate::{Error, Library, Result};

type Program = *mut c_void;
type Strings = *const *const c_char;

functions!(Nvrtc {
    nvrtcVersion(*mut i32, *mut i32);
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, i32, Strings, Strings);
    nvrtcDestroyProgram(*mut Program);
    nvrtcCompileProgram(Program, i32, Strings);
    nvrtcGetProgramLogSize(Program, *mut usize);
    nvrtcGetProgramLog(Program, *mut u8);
    nvrtcGetCUBINSize(Program, *mut usize);
    nvrtcGetCUBIN(Program, *mut u8);
});

/// One kernel's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source<'a> {
    /// The name of its one `extern "C" __global__` function.
    pub entry: &'a str,
    pub text: &'a str,
}

/// The name and text of each file that kernels may include.
pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and the assembler's report of registers and spills.
    pub log: String,
}

impl Compiled {
    /// The functions that store to local memory for want of registers, and how many bytes a thread.
    pub fn spills(&self) -> impl Iterator<Item = (&str, usize)> {
        self.log.split("Function properties for ").filter_map(|report| {
            let bytes = report.split(", ").find_map(|part| part.strip_suffix(" bytes spill stores"))?;
            Some((report.lines().next()?, bytes.parse().ok().filter(|&bytes| bytes > 0)?))
        })
    }
}

/// The library's file, settled at the first success.
pub(crate) fn path() -> Result<&'static Path> {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    if let Some(path) = PATH.get() {
        return Ok(path);
    }
    let path = Library::Nvrtc.path()?;
    Ok(PATH.get_or_init(|| path))
}

pub(crate) fn options(capability: u32) -> [String; 5] {
    // Only sm_90a has Hopper's warpgroup instructions.
    let target = format!("--gpu-architecture=sm_{capability}{}", if capability == 90 { "a" } else { "" });
    // Without `-default-device`, NVRTC takes a generic lambda for a host function.
    [target, "--std=c++17".into(), "--minimal".into(), "-default-device".into(), "--ptxas-options=-v".into()]
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let path = path()?;
        NVRTC.get_or_init(|| Self::load(path)).as_ref().map_err(Clone::clone)
    }

    fn load(path: &Path) -> Result<Self> {
        let nvrtc = Self::bind(library::open(path)?, path)?;
        let (major, minor) = nvrtc.version()?;
        if (major, minor) < (12, 4) {
            let path = path.display();
            return Err(Error::Unusable(format!("{path} is NVRTC {major}.{minor}: install 12.4 or later")));
        }
        // NVRTC asks the loader for this by name, and the loader does not look in pip's folders.
        let builtins = path.with_file_name(format!("libnvrtc-builtins.so.{major}.{minor}"));
        if builtins.is_file() {
            std::mem::forget(library::open(&builtins)?);
        }
        Ok(nvrtc)
    }

    fn version(&self) -> Result<(i32, i32)> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: writes two integers.
        unsafe { call!(self, nvrtcVersion(&mut major, &mut minor)) }?;
        Ok((major, minor))
    }

    fn failure(&self, call: &'static str, status: i32) -> Error {
        Error::Call { call, reason: format!("NVRTC error {status}") }
    }

    /// # Safety
    /// `program` must be live.
    unsafe fn build(&self, program: Program, entry: &str, options: &[*const c_char]) -> Result<Compiled> {
        // SAFETY: the caller's promise, and each buffer is as long as NVRTC asked.
        unsafe {
            let outcome = call!(self, nvrtcCompileProgram(program, options.len() as i32, options.as_ptr()));
            let mut bytes = 0;
            call!(self, nvrtcGetProgramLogSize(program, &mut bytes))?;
            let mut log = vec![0; bytes + 1];
            call!(self, nvrtcGetProgramLog(program, log.as_mut_ptr()))?;
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned();
            if let Err(error) = outcome {
                return Err(Error::Compile { kernel: entry.into(), log: format!("{log}{error}") });
            }
            call!(self, nvrtcGetCUBINSize(program, &mut bytes))?;
            let mut cubin = vec![0; bytes];
            call!(self, nvrtcGetCUBIN(program, cubin.as_mut_ptr()))?;
            Ok(Compiled { cubin, log })
        }
    }
}

pub(crate) fn compile(source: Source, headers: Headers, capability: u32) -> Result<Compiled> {
    let nvrtc = Nvrtc::get()?;
    let mut options = options(capability).to_vec();
    if nvrtc.version()? >= (12, 9) {
        // NVRTC's own cache would initialize the driver and lose the assembler's report.
        options.push("--no-cache".into());
    }
    let c_string = |text: &str| {
        let log = || "its source holds a zero byte".into();
        CString::new(text).map_err(|_| Error::Compile { kernel: source.entry.into(), log: log() })
    };
    let (name, text) = (c_string(&format!("{}.cu", source.entry))?, c_string(source.text)?);
    let options: Vec<_> = options.iter().map(|option| c_string(option)).collect::<Result<_>>()?;
    let names: Vec<_> = headers.iter().map(|header| c_string(header.0)).collect::<Result<_>>()?;
    let texts: Vec<_> = headers.iter().map(|header| c_string(header.1)).collect::<Result<_>>()?;
    let [options, names, texts] =
        [&options, &names, &texts].map(|list| list.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());

    let (mut program, count) = (std::ptr::null_mut(), names.len() as i32);
    // SAFETY: the strings outlive the calls, and the program is destroyed once.
    unsafe {
        call!(
            nvrtc,
            nvrtcCreateProgram(&mut program, text.as_ptr(), name.as_ptr(), count, texts.as_ptr(), names.as_ptr())
        )?;
        let compiled = nvrtc.build(program, source.entry, &options);
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        compiled
    }
}
