//! Puts several kernels into one NVRTC program.
//!
//! A quarter of a typical kernel's compilation goes to starting the compiler and reading the headers, much of it under a
//! lock that all threads share. Kernels that include the same headers pay for that once, and get the same machine code.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::{Compiled, Headers, Result, Source, nvrtc};

/// Larger programs save little more, and every kernel's entry in the cache holds the whole cubin.
const MOST_KERNELS: usize = 6;

/// A header's templates take about as long to compile as this many bytes of generated code.
const HEADER_BYTES: usize = 5000;

impl<'a> Source<'a> {
    fn includes(self) -> Vec<&'a str> {
        self.text.lines().filter(|line| line.starts_with("#include")).collect()
    }

    fn cost(self) -> usize {
        self.text.len() + HEADER_BYTES * self.includes().len()
    }
}

/// Divides kernels into programs for this many threads to compile, longest first. Costs are rough, so none is meant to
/// take more than half of a thread's share of the time.
pub fn batches<'a>(sources: &[Source<'a>], threads: usize) -> Vec<Vec<Source<'a>>> {
    let cost = |sources: &[Source]| sources.iter().map(|source| source.cost()).sum::<usize>();
    let share = (cost(sources) / (2 * threads)).max(1);
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    sources.iter().for_each(|&source| alike.entry(source.includes()).or_default().push(source));
    let mut batches: Vec<Vec<_>> = Vec::new();
    for mut sources in alike.into_values() {
        // Some headers take far longer than their cost says, so each kind is spread over a quarter of the threads.
        let least = sources.len().div_ceil(MOST_KERNELS).max(threads / 4);
        let count = cost(&sources).div_ceil(share).max(least).min(sources.len());
        sources.sort_by_cached_key(|source| Reverse(source.cost()));
        batches.extend((0..count).map(|first| sources[first..].iter().step_by(count).copied().collect()));
    }
    batches.sort_by_cached_key(|batch| Reverse(cost(batch)));
    batches
}

/// The name that the kernel at this position has in the cubin of `count` kernels.
pub(crate) fn symbol(entry: &str, position: usize, count: usize) -> String {
    if count == 1 { entry.to_owned() } else { format!("{entry}_{position}") }
}

/// Compiles one of the [`batches`] for a compute capability such as 80 or 90. Threads may do so at the same time.
pub fn compile(batch: &[Source], headers: Headers, capability: u32) -> Result<Compiled> {
    if let [only] = batch {
        return nvrtc::compile(*only, headers, capability);
    }
    // Each kernel is a file in a namespace of its own. The headers guard against being read again there.
    let (mut text, mut files) = (batch[0].includes().join("\n"), Vec::new());
    for (position, source) in batch.iter().enumerate() {
        let symbol = symbol(source.entry, position, batch.len());
        let (helpers, kernel) = source.text.split_at(source.text.rfind("extern \"C\"").unwrap_or(0));
        let kernel = kernel.replacen(&format!(" {}(", source.entry), &format!(" {symbol}("), 1);
        text += &format!("\nnamespace part{position} {{\n#include \"{symbol}.cu\"\n}}");
        files.push((format!("{symbol}.cu"), format!("{helpers}{kernel}")));
    }
    let files: Vec<_> = files.iter().map(|(name, text)| (&name[..], &text[..])).chain(headers.to_vec()).collect();
    nvrtc::compile(Source { entry: "batch", text: &text }, &files, capability)
}
