//! The kernel cache on disk, over the stand-in for NVRTC.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sardonyx_driver::{Error, Headers, KernelCache, Result, Source, batches};
use sardonyx_emulator::{install, take_counters};

const SOURCE: Source =
    Source { entry: "store", text: "#include \"one.cuh\"\nextern \"C\" __global__ void store(int* to) { *to = one; }" };
const OTHER: Source = Source { entry: "store", text: "#include \"one.cuh\"\nextern \"C\" __global__ void store() {}" };
const HEADERS: Headers = &[("one.cuh", "#pragma once\nconstexpr int one = 1;")];

fn cubin(cache: &KernelCache, source: Source, headers: Headers, capability: u32) -> Result<Vec<u8>> {
    install();
    let compiler = cache.compiler(headers, capability)?;
    Ok(compiler.take_cached(&mut vec![source]).pop().map_or_else(|| compiler.compile(&[source]), Ok)?.image)
}

/// Whether a new process would have to compile. Either way it must get the right cubin.
fn compiles_with(folder: &Path, source: Source, headers: Headers, capability: u32) -> bool {
    install();
    let expected = sardonyx_driver::compile(&[source], headers, capability).unwrap().cubin;
    take_counters();
    assert!(cubin(&KernelCache::new(Some(folder.into()), 1 << 20), source, headers, capability).unwrap() == expected);
    take_counters().compilations == 1
}

fn compiles(folder: &Path) -> bool {
    compiles_with(folder, SOURCE, HEADERS, 80)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_key_is_all_that_decides_the_cubin() {
    let root = tempfile::tempdir().unwrap();
    let other_headers: Headers = &[("one.cuh", "constexpr int one = 2;")];
    let cases = [(SOURCE, HEADERS, 80), (SOURCE, HEADERS, 90), (SOURCE, other_headers, 80), (OTHER, HEADERS, 80)];
    for (source, headers, capability) in cases {
        assert!(compiles_with(root.path(), source, headers, capability));
        assert!(!compiles_with(root.path(), source, headers, capability));
    }
}

#[test]
fn kernels_that_were_compiled_together_are_found_together_or_alone() {
    install();
    let root = tempfile::tempdir().unwrap();
    let cache = KernelCache::new(Some(root.path().into()), 1 << 20);
    let compiler = cache.compiler(HEADERS, 80).unwrap();
    let programs = batches(&[SOURCE, OTHER, SOURCE, OTHER], 1);
    assert_eq!(programs.iter().map(Vec::len).sum::<usize>(), 4);
    assert!(programs.len() < 4, "like kernels share a program");
    let compiled = compiler.compile(&[SOURCE, OTHER]).unwrap();
    assert_ne!(compiled.symbols[0].1, compiled.symbols[1].1);
    for wanted in [&compiled.symbols[..], &compiled.symbols[..1], &compiled.symbols[1..]] {
        let stranger = Source { entry: "other", ..OTHER };
        let mut sources = wanted.iter().map(|(source, _)| *source).chain([stranger]).collect();
        let [found] = &compiler.take_cached(&mut sources)[..] else { panic!("one cubin holds them") };
        assert!(found.image == compiled.image && found.symbols == wanted && sources == [stranger]);
    }
}

#[test]
fn the_cache_is_private_and_trusts_only_whole_entries_of_its_own() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("made/here");
    compiles(&folder);
    let entry = entries(&folder).remove(0);
    assert_eq!([&folder, &entry].map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777), [0o700, 0o600]);

    let whole = fs::read(&entry).unwrap();
    let flipped = [&whole[..50], &[!whole[50]], &whole[51..]].concat();
    for damaged in [&[][..], &whole[..10], &whole[..whole.len() - 1], &flipped] {
        fs::write(&entry, damaged).unwrap();
        assert!(compiles(&folder));
        assert!(!compiles(&folder));
    }
    fs::set_permissions(&entry, Permissions::from_mode(0o666)).unwrap();
    assert!(compiles(&folder));
}

#[test]
fn a_folder_that_cannot_be_written_only_costs_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!((0..2).all(|_| compiles(&file.path().join("kernels"))));
}

#[test]
fn many_writers_keep_it_bounded_and_leave_other_files_alone() {
    install();
    let (root, limit) = (tempfile::tempdir().unwrap(), 4000);
    let (abandoned, foreign) = (root.path().join(".tmpKilled.kernel"), root.path().join("notes.txt"));
    fs::write(&abandoned, [0; 3000]).and_then(|()| fs::write(&foreign, "")).unwrap();
    let fill = |capabilities: std::ops::Range<u32>| {
        let cache = KernelCache::new(Some(root.path().into()), limit);
        capabilities.for_each(|capability| assert!(!cubin(&cache, SOURCE, HEADERS, capability).unwrap().is_empty()));
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| fill(0..100)))));
    fill(100..101);
    let bytes: u64 = entries(root.path()).iter().map(|path| fs::metadata(path).unwrap().len()).sum();
    assert!((limit / 2..=limit).contains(&bytes), "{bytes} bytes are kept");
    assert!(foreign.exists() && !abandoned.exists());
}

#[test]
fn a_compiler_error_names_the_kernel_and_the_cause() {
    let outcome = cubin(&KernelCache::new(None, 0), SOURCE, &[("one.cuh", "")], 80);
    assert!(matches!(outcome, Err(Error::Compile { kernel, log }) if kernel == "store" && log.contains("one")));
}
