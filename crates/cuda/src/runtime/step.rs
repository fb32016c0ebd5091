//! One launch, worked out for concrete sizes, whose addresses can still change.

use sardonyx_driver::{
    self as driver, Arguments, Context, Element, Geometry, Graph, Kernel, Node, PreparedProduct, Product,
    ProductAddresses, Stream, TensorMap, Tiling,
};
use sardonyx_ir::{DType, Dim, Error, Result, bail, ensure};
use std::sync::Arc;

use super::failed;
use crate::program::{self, Argument, Blas, Pointer};

/// Where everything lies for a run.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Addresses {
    /// By the buffers' numbers.
    pub buffers: Vec<u64>,
    pub fault: u64,
    pub workspace: u64,
}

pub(super) enum Step {
    Kernel { kernel: Arc<Kernel>, geometry: Geometry, arguments: Arguments },
    Blas { product: Box<PreparedProduct>, at: ProductAddresses },
}

impl Step {
    pub fn kernel(work: &program::Kernel, kernel: Arc<Kernel>, symbols: &[i64]) -> Result<Self> {
        let grid = work.grid.map(|size| size.eval(symbols));
        let fits = grid.iter().zip([i32::MAX.into(), 65_535, 65_535]).all(|(&size, most)| (1..=most).contains(&size));
        ensure!(fits, Unsupported, "the kernel {} would need a grid of {grid:?} blocks", work.name);
        let (grid, threads, shared_bytes) = (grid.map(|size| size as u32), work.threads, work.shared_bytes);
        if shared_bytes > 0 {
            kernel.allow_large_shared_memory().map_err(failed)?;
        }
        let is_map: Vec<_> = work.arguments.iter().map(|argument| matches!(argument, Argument::TensorMap(_))).collect();
        let mut arguments = Arguments::new(&is_map);
        for (index, argument) in work.arguments.iter().enumerate() {
            let (Argument::I32(dim) | Argument::I64(dim)) = argument else { continue };
            let value = dim.eval(symbols);
            let fits = matches!(argument, Argument::I64(_)) || (i32::MIN.into()..=u32::MAX.into()).contains(&value);
            ensure!(fits, Internal, "argument {index} of the kernel {} is {value}, past 32 bits", work.name);
            arguments.set_word(index, value as u64);
        }
        Ok(Self::Kernel {
            kernel,
            geometry: Geometry { grid, threads, shared_bytes, cluster: work.cluster },
            arguments,
        })
    }

    pub fn blas(context: &'static Context, blas: &Blas, symbols: &[i64]) -> Result<Self> {
        let element = match blas.dtype {
            DType::F16 => Element::F16,
            DType::BF16 => Element::BF16,
            DType::F32 => Element::F32,
            DType::F64 => Element::F64,
            other => bail!(Internal, "cuBLASLt has no product of {other}"),
        };
        // Only what every buffer promises counts, so that where a run's tensors lie can't change its bits.
        let alignment = |pointer: Pointer| 1 << (pointer.offset.eval(symbols) | 16).trailing_zeros();
        let [batch, m, n, k] = [blas.batch, blas.m, blas.n, blas.k].map(|size| size.eval(symbols) as usize);
        let operand = |matrix: program::Matrix| driver::Matrix {
            transposed: !matrix.row_major,
            row_stride: matrix.leading.eval(symbols),
            batch_stride: matrix.batch_stride.eval(symbols),
            alignment: alignment(matrix.pointer),
        };
        let dense = |pointer| driver::Matrix {
            transposed: false,
            row_stride: n as i64,
            batch_stride: (m * n) as i64,
            alignment: alignment(pointer),
        };
        let product = Product {
            element,
            result: if blas.widens { Element::F32 } else { element },
            tf32: blas.tf32,
            batch,
            m,
            n,
            k,
            a: operand(blas.a),
            b: operand(blas.b),
            c: blas.c.map(|(_, c)| dense(c)),
            d: dense(blas.d),
            alpha: blas.alpha,
            beta: blas.c.map_or(0.0, |(beta, _)| beta),
            bias: blas.bias.map(alignment),
            relu: blas.relu,
        };
        let product = Box::new(PreparedProduct::new(context, product).map_err(failed)?);
        Ok(Self::Blas { product, at: ProductAddresses::default() })
    }

    /// Fills in the addresses. `work` is what the step was made from.
    pub fn bind(&mut self, context: &Context, work: &program::Work, symbols: &[i64], to: &Addresses) -> Result<()> {
        let address = |pointer: Pointer| to.buffers[pointer.buffer].wrapping_add_signed(pointer.offset.eval(symbols));
        match (self, work) {
            (Self::Kernel { arguments, .. }, program::Work::Kernel(kernel)) => {
                for (index, argument) in kernel.arguments.iter().enumerate() {
                    match argument {
                        Argument::Pointer(pointer) => arguments.set_word(index, address(*pointer)),
                        Argument::Fault => arguments.set_word(index, to.fault),
                        Argument::TensorMap(map) => {
                            let map = TensorMap::new(context, address(map.pointer), &tiling(map, symbols));
                            arguments.set_map(index, map.map_err(|error| failed(error).at(&kernel.name))?);
                        }
                        Argument::I32(_) | Argument::I64(_) => {}
                    }
                }
            }
            (Self::Blas { at, .. }, program::Work::Blas(blas)) => {
                let [a, b, d] = [blas.a.pointer, blas.b.pointer, blas.d].map(address);
                let [c, bias] = [blas.c.map(|(_, c)| c), blas.bias].map(|pointer| pointer.map_or(0, address));
                *at = ProductAddresses { a, b, c, d, bias, workspace: to.workspace };
            }
            _ => return Err(Error::Internal("a step was bound to another kind of launch".into())),
        }
        Ok(())
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self, Self::Kernel { .. })
    }

    /// # Safety
    /// The step must be bound to memory that stays valid until it has run.
    pub unsafe fn launch(&mut self, stream: &Stream, after_kernel: bool) -> driver::Result<()> {
        // SAFETY: the caller's promise, and the program's that its arguments suit its kernels.
        unsafe {
            match self {
                Self::Kernel { kernel, geometry, arguments } => {
                    kernel.launch(stream, geometry, arguments, after_kernel)
                }
                Self::Blas { product, at } => product.launch(stream, at),
            }
        }
    }

    /// # Safety
    /// `node` must be the one that this step became in `graph`.
    pub unsafe fn patch(&self, graph: &mut Graph, node: Node) -> driver::Result<()> {
        let Self::Kernel { kernel, geometry, arguments } = self else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe { graph.patch(node, kernel, geometry, arguments) }
    }
}

fn tiling(map: &program::TensorMap, symbols: &[i64]) -> Tiling {
    let values = |dims: &[Dim]| dims.iter().map(|dim| dim.eval(symbols) as u64).collect();
    let window = |axis: &program::WindowBox| {
        (axis.first.eval(symbols) as i32, axis.last.eval(symbols) as i32, axis.stride as u32)
    };
    Tiling {
        element_bytes: map.dtype.bytes(1),
        tf32: map.tf32,
        sizes: values(&map.sizes),
        strides: values(&map.strides),
        tile: map.tile.clone(),
        swizzle_bytes: map.swizzle_bytes,
        windows: map.windows.iter().map(window).collect(),
    }
}
