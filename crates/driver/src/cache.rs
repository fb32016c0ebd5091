//! Keeps cubins on disk. Any trouble with the disk only costs a compilation.
//!
//! Each kernel has an entry, named by its key: the hash of all that decides its code. The entry holds a checksum, the
//! number and keys of the kernels that were compiled together, and their cubin.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::{Headers, Result, Source, batch, nvrtc};

const DEFAULT_LIMIT: u64 = 256 << 20;
const SUFFIX: &str = ".kernel";

type Hash = [u8; 32];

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

    /// NVRTC's version is known by its file, since asking it would mean loading a hundred megabytes.
    pub fn compiler<'h>(&'h self, headers: Headers<'h>, capability: u32) -> Result<Compiler<'h>> {
        let file = fs::metadata(nvrtc::path()?).map(|file| (file.len(), file.mtime()));
        let settings = format!("{:?} {:?} {}", file.ok(), nvrtc::options(capability), headers.len());
        let texts = headers.iter().flat_map(|&(name, text)| [name, text]);
        Ok(Compiler { cache: self, headers, capability, shared: with_texts(Sha256::new(), texts.chain([&*settings])) })
    }

    fn write(&self, folder: &Path, keys: &[Hash], cubin: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let entry = [&checksum(keys, cubin)[..], &[keys.len() as u8], keys.as_flattened(), cubin].concat();
        // Listing the folder is slow, so it happens at the first write and then after each sixteenth of the limit.
        let (bytes, step) = ((keys.len() * entry.len()) as u64, (self.limit / 16).max(1));
        let before = self.written.fetch_add(bytes, Ordering::Relaxed);
        if before == 0 || before / step != (before + bytes) / step {
            trim(folder, self.limit.saturating_sub(step + bytes))?;
        }
        for key in keys {
            // The suffix makes what a killed writer leaves behind an old entry like any other.
            let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(folder)?;
            file.write_all(&entry)?;
            file.persist(path(folder, key))?;
        }
        Ok(())
    }
}

/// Compiles kernels with one set of headers for one compute capability, through a cache.
pub struct Compiler<'h> {
    cache: &'h KernelCache,
    headers: Headers<'h>,
    capability: u32,
    /// Of what all keys have in common.
    shared: Sha256,
}

pub struct Cubin<'a> {
    pub image: Vec<u8>,
    /// The kernels in it that were asked for, each with its name there.
    pub symbols: Vec<(Source<'a>, String)>,
}

impl Compiler<'_> {
    /// The cubins of those kernels that the cache has, which are taken out of `sources`.
    pub fn take_cached<'a>(&self, sources: &mut Vec<Source<'a>>) -> Vec<Cubin<'a>> {
        let Some(folder) = self.cache.folder() else { return Vec::new() };
        let keys = self.keys(sources);
        let mut wanted: HashMap<Hash, Source> = keys.iter().copied().zip(sources.drain(..)).collect();
        let mut cubins = Vec::new();
        for key in &keys {
            if wanted.contains_key(key)
                && let Ok((held, image)) = read(folder, key)
            {
                let take = |(position, key)| {
                    wanted.remove(key).map(|source| (source, batch::symbol(source.entry, position, held.len())))
                };
                cubins.push(Cubin { image, symbols: held.iter().enumerate().filter_map(take).collect() });
            }
        }
        sources.extend(keys.iter().filter_map(|key| wanted.remove(key)));
        cubins
    }

    /// Compiles one of the [`batches`](crate::batches), and keeps it in the cache. NVRTC is only loaded for this.
    pub fn compile<'a>(&self, sources: &[Source<'a>]) -> Result<Cubin<'a>> {
        let image = batch::compile(sources, self.headers, self.capability)?.cubin;
        if let Some(folder) = self.cache.folder()
            && let Err(error) = self.cache.write(folder, &self.keys(sources), &image)
        {
            tracing::debug!("the kernel cache in {} can't be written: {error}", folder.display());
        }
        let name =
            |(position, &source): (_, &Source<'a>)| (source, batch::symbol(source.entry, position, sources.len()));
        Ok(Cubin { image, symbols: sources.iter().enumerate().map(name).collect() })
    }

    fn keys(&self, sources: &[Source]) -> Vec<Hash> {
        sources
            .iter()
            .map(|source| with_texts(self.shared.clone(), [source.entry, source.text]).finalize().into())
            .collect()
    }
}

fn with_texts<'a>(hash: Sha256, texts: impl IntoIterator<Item = &'a str>) -> Sha256 {
    texts.into_iter().fold(hash, |hash, text| hash.chain_update(text.len().to_le_bytes()).chain_update(text))
}

fn path(folder: &Path, key: &Hash) -> PathBuf {
    folder.join(key.map(|byte| format!("{byte:02x}")).concat() + SUFFIX)
}

fn checksum(keys: &[Hash], cubin: &[u8]) -> Hash {
    Sha256::new()
        .chain_update([keys.len() as u8])
        .chain_update(keys.as_flattened())
        .chain_update(cubin)
        .finalize()
        .into()
}

/// The keys and the cubin in an entry.
fn read(folder: &Path, key: &Hash) -> io::Result<(Vec<Hash>, Vec<u8>)> {
    let mut file = File::open(path(folder, key))?;
    let metadata = file.metadata()?;
    // SAFETY: takes nothing and can't fail.
    let user = unsafe { libc::geteuid() };
    // An entry is code that we will run, so nobody but this user or root may have been able to write it.
    if ![user, 0].contains(&metadata.uid()) || metadata.mode() & 0o022 != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let (mut expected, mut count) = (Hash::default(), [0]);
    file.read_exact(&mut expected)?;
    file.read_exact(&mut count)?;
    let (mut keys, mut cubin) = (vec![Hash::default(); count[0].into()], Vec::new());
    file.read_exact(keys.as_flattened_mut())?;
    file.read_to_end(&mut cubin)?;
    if checksum(&keys, &cubin) != expected || !keys.contains(key) {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // Marks the entry as recently used, where the disk allows.
    let _ = file.set_modified(SystemTime::now());
    Ok((keys, cubin))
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
