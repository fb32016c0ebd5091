//! A program as text, for `sardonyx inspect`.

use std::fmt::Write;

use rustc_hash::FxHashSet;

use crate::program::{Program, Work};

/// One line for each launch, each followed by the model's nodes that it computes, and with `sources` by its code.
pub fn describe(program: &Program, sources: bool) -> String {
    let mut text = String::new();
    let mut compiled = FxHashSet::default();
    for (number, launch) in (1..).zip(&program.launches) {
        let _ = match &launch.work {
            Work::Kernel(kernel) => writeln!(text, "{number:>4}  {}", kernel.name),
            Work::Blas(blas) => {
                let bias = if blas.bias.is_some() { ", bias" } else { "" };
                let relu = if blas.relu { ", relu" } else { "" };
                writeln!(text, "{number:>4}  cuBLASLt {} product{bias}{relu}", blas.dtype)
            }
        };
        text.extend(launch.origins.iter().map(|origin| format!("        {origin}\n")));
        if let Work::Kernel(kernel) = &launch.work
            && sources
            && compiled.insert(&kernel.source)
        {
            text += &format!("\n{}\n", kernel.source);
        }
    }
    text
}
