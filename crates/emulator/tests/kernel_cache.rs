//! The kernel cache on disk, over the stand-in for NVRTC.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use sardonyx_driver::{Error, KernelCache, Source};
use sardonyx_emulator::{install, take_counters};

const SOURCE: Source = Source {
    entry: "store",
    text: "#include \"one.cuh\"\nextern \"C\" __global__ void store(int* to) { *to = one; }",
    headers: &[("one.cuh", "constexpr int one = 1;")],
};

/// Whether a new process would have to compile. Either way it must get the right cubin.
fn compiles(folder: &Path, source: Source, capability: u32) -> bool {
    install();
    let expected = sardonyx_driver::compile(source, capability).unwrap().cubin;
    take_counters();
    assert!(KernelCache::new(Some(folder.into()), 1 << 20).cubin(source, capability).unwrap() == expected);
    take_counters().compilations == 1
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn the_key_is_all_that_decides_the_cubin() {
    let root = tempfile::tempdir().unwrap();
    let other_header = Source { headers: &[("one.cuh", "constexpr int one = 2;")], ..SOURCE };
    let other_text = Source { text: "extern \"C\" __global__ void store() {}", ..SOURCE };
    for (source, capability) in [(SOURCE, 80), (SOURCE, 90), (other_header, 80), (other_text, 80)] {
        assert!(compiles(root.path(), source, capability));
        assert!(!compiles(root.path(), source, capability));
    }
}

#[test]
fn the_cache_is_private_and_trusts_only_whole_entries_of_its_own() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("made/here");
    compiles(&folder, SOURCE, 80);
    let entry = entries(&folder).remove(0);
    assert_eq!([&folder, &entry].map(|path| fs::metadata(path).unwrap().permissions().mode() & 0o777), [0o700, 0o600]);

    let whole = fs::read(&entry).unwrap();
    let flipped = [&whole[..50], &[!whole[50]], &whole[51..]].concat();
    for damaged in [&[][..], &whole[..10], &whole[..whole.len() - 1], &flipped] {
        fs::write(&entry, damaged).unwrap();
        assert!(compiles(&folder, SOURCE, 80));
        assert!(!compiles(&folder, SOURCE, 80));
    }
    fs::set_permissions(&entry, Permissions::from_mode(0o666)).unwrap();
    assert!(compiles(&folder, SOURCE, 80));
}

#[test]
fn a_folder_that_cannot_be_written_only_costs_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!((0..2).all(|_| compiles(&file.path().join("kernels"), SOURCE, 80)));
}

#[test]
fn many_writers_keep_it_bounded_and_leave_other_files_alone() {
    install();
    let (root, limit) = (tempfile::tempdir().unwrap(), 4000);
    let (abandoned, foreign) = (root.path().join(".tmpKilled.kernel"), root.path().join("notes.txt"));
    fs::write(&abandoned, [0; 3000]).and_then(|()| fs::write(&foreign, "")).unwrap();
    let fill = |capabilities: std::ops::Range<u32>| {
        let cache = KernelCache::new(Some(root.path().into()), limit);
        capabilities.for_each(|capability| assert!(!cache.cubin(SOURCE, capability).unwrap().is_empty()));
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| fill(0..100)))));
    fill(100..101);
    let bytes: u64 = entries(root.path()).iter().map(|path| fs::metadata(path).unwrap().len()).sum();
    assert!((limit / 2..=limit).contains(&bytes), "{bytes} bytes are kept");
    assert!(foreign.exists() && !abandoned.exists());
}

#[test]
fn a_compiler_error_names_the_kernel_and_the_cause() {
    install();
    let outcome = KernelCache::new(None, 0).cubin(Source { headers: &[("one.cuh", "")], ..SOURCE }, 80);
    assert!(matches!(outcome, Err(Error::Compile { kernel, log }) if kernel == "store" && log.contains("one")));
}
