//! Keeps cubins on disk. Any trouble with the disk only costs a compilation.
//!
//! An entry is named by the hash of all that decides its contents, and holds a checksum followed by the cubin.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::{Result, Source, nvrtc};

const DEFAULT_LIMIT: u64 = 256 << 20;
const CHECKSUM_BYTES: usize = 32;
const SUFFIX: &str = ".kernel";

pub struct KernelCache {
    folder: Option<PathBuf>,
    limit: u64,
    written: AtomicU64,
}

impl KernelCache {
    /// The cache in `SARDONYX_CACHE_DIR`, or else in the user's cache folder.
    pub fn from_environment() -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let root = variable("SARDONYX_CACHE_DIR")
            .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("sardonyx")))
            .or_else(|| Some(std::env::home_dir()?.join(".cache/sardonyx")));
        Self::new(root.map(|root| root.join("kernels")), DEFAULT_LIMIT)
    }

    /// A cache of about `limit` bytes; without a folder it keeps nothing.
    pub fn new(folder: Option<PathBuf>, limit: u64) -> Self {
        Self { folder, limit, written: AtomicU64::new(0) }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// The cubin from the cache, or else from NVRTC, which is only loaded then.
    pub fn cubin(&self, source: Source, capability: u32) -> Result<Vec<u8>> {
        let name = entry_name(source, capability)?;
        if let Some(cubin) = self.folder().and_then(|folder| read(folder, &name).ok()) {
            return Ok(cubin);
        }
        let cubin = nvrtc::compile(source, capability)?.cubin;
        if let Some(folder) = self.folder()
            && let Err(error) = self.write(folder, &name, &cubin)
        {
            tracing::debug!("the kernel cache in {} can't be written: {error}", folder.display());
        }
        Ok(cubin)
    }

    fn write(&self, folder: &Path, name: &str, cubin: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        // Listing the folder is slow, so it happens at the first write and then after each sixteenth of the limit.
        let (bytes, step) = (cubin.len() as u64, (self.limit / 16).max(1));
        let before = self.written.fetch_add(bytes, Ordering::Relaxed);
        if before == 0 || before / step != (before + bytes) / step {
            trim(folder, self.limit.saturating_sub(step + bytes))?;
        }
        // The suffix makes what a killed writer leaves behind an old entry like any other.
        let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(folder)?;
        file.write_all(&checksum(name, cubin))?;
        file.write_all(cubin)?;
        file.persist(folder.join(name))?;
        Ok(())
    }
}

/// NVRTC's version is known by its file, since asking it would mean loading a hundred megabytes.
fn entry_name(source: Source, capability: u32) -> Result<String> {
    let file = fs::metadata(nvrtc::path()?).map(|file| (file.len(), file.mtime()));
    let compiler = format!("{:?} {:?}", file.ok(), nvrtc::options(capability));
    let headers = source.headers.iter().flat_map(|&(name, text)| [name, text]);
    let mut hash = Sha256::new();
    for part in [&compiler, source.entry, source.text].into_iter().chain(headers) {
        hash.update(part.len().to_le_bytes());
        hash.update(part);
    }
    Ok(format!("{:x}{SUFFIX}", hash.finalize()))
}

fn checksum(name: &str, cubin: &[u8]) -> [u8; CHECKSUM_BYTES] {
    Sha256::new().chain_update(name).chain_update(cubin).finalize().into()
}

fn read(folder: &Path, name: &str) -> io::Result<Vec<u8>> {
    let mut file = File::open(folder.join(name))?;
    let metadata = file.metadata()?;
    // SAFETY: takes nothing and can't fail.
    let user = unsafe { libc::geteuid() };
    // An entry is code that we will run, so nobody but this user or root may have been able to write it.
    if ![user, 0].contains(&metadata.uid()) || metadata.mode() & 0o022 != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let (mut expected, mut cubin) = ([0; CHECKSUM_BYTES], Vec::new());
    file.read_exact(&mut expected)?;
    file.read_to_end(&mut cubin)?;
    if checksum(name, &cubin) != expected {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // Marks the entry as recently used, where the disk allows.
    let _ = file.set_modified(SystemTime::now());
    Ok(cubin)
}

/// Removes the entries that were used longest ago, until `bytes` are left.
fn trim(folder: &Path, bytes: u64) -> io::Result<()> {
    let ours = fs::read_dir(folder)?.flatten().filter(|entry| entry.file_name().to_string_lossy().ends_with(SUFFIX));
    let mut entries: Vec<_> = ours.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))).collect();
    entries.sort_by_key(|(metadata, _)| std::cmp::Reverse(metadata.modified().ok()));
    let mut kept = 0;
    for (metadata, path) in entries {
        kept += metadata.len();
        if kept > bytes {
            // Another process may have been quicker.
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
