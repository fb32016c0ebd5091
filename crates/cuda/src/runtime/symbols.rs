//! Which of a run's sizes each launch depends on.

use sardonyx_ir::Dim;

use crate::program::{Argument, Work};

/// A set of symbols. All past the 63rd share a bit, which can only make a set too large.
pub(super) type Symbols = u64;

fn bit(symbol: usize) -> Symbols {
    1 << symbol.min(63)
}

/// The symbols whose values differ.
pub(super) fn changed(before: &[i64], after: &[i64]) -> Symbols {
    before.iter().zip(after).enumerate().filter(|(_, (a, b))| a != b).fold(0, |set, (symbol, _)| set | bit(symbol))
}

fn of_dims(dims: impl IntoIterator<Item = Dim>) -> Symbols {
    dims.into_iter().flat_map(Dim::symbols).fold(0, |set, symbol| set | bit(symbol as usize))
}

pub(super) fn of_work(work: &Work) -> Symbols {
    match work {
        Work::Kernel(kernel) => kernel.arguments.iter().map(of_argument).fold(of_dims(kernel.grid), |a, b| a | b),
        Work::Blas(blas) => {
            let matrices = [blas.a, blas.b].map(|matrix| [matrix.pointer.offset, matrix.leading, matrix.batch_stride]);
            let others = [blas.c.map(|(_, c)| c), Some(blas.d), blas.bias].into_iter().flatten();
            of_dims([blas.batch, blas.m, blas.n, blas.k])
                | of_dims(matrices.concat())
                | of_dims(others.map(|pointer| pointer.offset))
        }
    }
}

pub(super) fn of_argument(argument: &Argument) -> Symbols {
    match argument {
        Argument::Pointer(pointer) => of_dims([pointer.offset]),
        Argument::I32(dim) | Argument::I64(dim) => of_dims([*dim]),
        Argument::Fault => 0,
        Argument::TensorMap(map) => {
            let windows = map.windows.iter().flat_map(|axis| [axis.first, axis.last]);
            of_dims(map.sizes.iter().chain(&map.strides).copied().chain(windows).chain([map.pointer.offset]))
        }
    }
}
