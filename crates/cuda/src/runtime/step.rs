//! One launch, worked out for concrete sizes and addresses, which can change.

use sardonyx_driver::{
    self as driver, Arguments, Context, Element, Geometry, Kernel, PreparedProduct, Product, ProductAddresses, Stream,
    TensorMap, Tiling,
};
use sardonyx_ir::{DType, Dim, Result, bail, ensure};
use std::sync::Arc;

use super::{failed, symbols};
use crate::program::{self, Argument, Blas, Pointer, Work};

/// Where everything lies for a run.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Addresses {
    /// By the buffers' numbers.
    pub buffers: Vec<u64>,
    pub fault: u64,
    pub workspace: u64,
}

/// What has changed since a step's last update.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    Nothing,
    Sizes,
    Anything,
}

pub(super) enum Step {
    /// `sized` lists the arguments that depend on sizes.
    Kernel {
        kernel: Arc<Kernel>,
        geometry: Geometry,
        arguments: Arguments,
        sized: Vec<usize>,
    },
    Blas {
        product: Option<Box<PreparedProduct>>,
        at: ProductAddresses,
    },
}

impl Step {
    /// A step that must be [updated](Self::update) before it is launched. `kernel` is that of `work`, if it has one.
    pub fn new(work: &Work, kernel: Option<Arc<Kernel>>) -> Result<Self> {
        let Some((work, kernel)) = work.as_kernel().zip(kernel) else {
            return Ok(Self::Blas { product: None, at: ProductAddresses::default() });
        };
        let (threads, shared_bytes, cluster) = (work.threads, work.shared_bytes, work.cluster);
        if shared_bytes > 0 {
            kernel.allow_large_shared_memory().map_err(failed)?;
        }
        let is_map: Vec<_> = work.arguments.iter().map(|argument| matches!(argument, Argument::TensorMap(_))).collect();
        let geometry = Geometry { grid: [1; 3], threads, shared_bytes, cluster, is_cooperative: work.is_cooperative };
        let sized = (0..is_map.len()).filter(|&index| symbols::of_argument(&work.arguments[index]) != 0).collect();
        Ok(Self::Kernel { kernel, geometry, arguments: Arguments::new(&is_map), sized })
    }

    /// Works the step out for these sizes and addresses. `work` is what it was made from.
    pub fn update(
        &mut self,
        context: &'static Context,
        work: &Work,
        change: Change,
        symbols: &[i64],
        to: &Addresses,
    ) -> Result<()> {
        let address = |pointer: Pointer| to.buffers[pointer.buffer].wrapping_add_signed(pointer.offset.eval(symbols));
        match (self, work) {
            (Self::Kernel { geometry, arguments, sized, .. }, Work::Kernel(kernel)) => {
                geometry.grid = grid(kernel, symbols)?;
                let (some, all) =
                    if change == Change::Sizes { (&sized[..], 0) } else { (&[][..], kernel.arguments.len()) };
                for index in some.iter().copied().chain(0..all) {
                    match &kernel.arguments[index] {
                        Argument::Pointer(pointer) => arguments.set_word(index, address(*pointer)),
                        Argument::Fault => arguments.set_word(index, to.fault),
                        Argument::I64(dim) => arguments.set_word(index, dim.eval(symbols) as u64),
                        Argument::I32(dim) => {
                            let (value, name) = (dim.eval(symbols), &kernel.name);
                            let fits = (i32::MIN.into()..=u32::MAX.into()).contains(&value);
                            ensure!(fits, Internal, "argument {index} of the kernel {name} is {value}, past 32 bits");
                            arguments.set_word(index, value as u64);
                        }
                        Argument::TensorMap(map) => {
                            let map = TensorMap::new(context, address(map.pointer), &tiling(map, symbols));
                            arguments.set_map(index, map.map_err(|error| failed(error).at(&kernel.name))?);
                        }
                    }
                }
            }
            (Self::Blas { product: prepared, at }, Work::Blas(blas)) => {
                let product = product(blas, symbols)?;
                if prepared.as_ref().is_none_or(|prepared| *prepared.product() != product) {
                    *prepared = Some(Box::new(PreparedProduct::new(context, product).map_err(failed)?));
                }
                let [a, b, d] = [blas.a.pointer, blas.b.pointer, blas.d].map(address);
                let [c, bias] = [blas.c.map(|(_, c)| c), blas.bias].map(|pointer| pointer.map_or(0, address));
                *at = ProductAddresses { a, b, c, d, bias, workspace: to.workspace };
            }
            _ => bail!(Internal, "a step was given another kind of launch"),
        }
        Ok(())
    }

    /// # Safety
    /// The step must have been updated with memory that stays valid until it has run.
    pub unsafe fn launch(&mut self, stream: &Stream, after_kernel: bool) -> driver::Result<()> {
        // SAFETY: the caller's promise, and the program's that its arguments suit its kernels.
        unsafe {
            match self {
                Self::Kernel { kernel, geometry, arguments, .. } => {
                    kernel.launch(stream, geometry, arguments, after_kernel)
                }
                Self::Blas { product, at } => product.as_mut().map_or(Ok(()), |product| product.launch(stream, at)),
            }
        }
    }

    pub fn as_kernel(&self) -> Option<(&Kernel, &Geometry, &Arguments)> {
        let Self::Kernel { kernel, geometry, arguments, .. } = self else { return None };
        Some((kernel, geometry, arguments))
    }
}

fn grid(kernel: &program::Kernel, symbols: &[i64]) -> Result<[u32; 3]> {
    let grid = kernel.grid.map(|size| size.eval(symbols));
    let fits = grid.iter().zip([i32::MAX.into(), 65_535, 65_535]).all(|(&size, most)| (1..=most).contains(&size));
    ensure!(fits, Unsupported, "the kernel {} would need a grid of {grid:?} blocks", kernel.name);
    Ok(grid.map(|size| size as u32))
}

fn product(blas: &Blas, symbols: &[i64]) -> Result<Product> {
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
    Ok(Product {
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
    })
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
        tile: map.tile[..].into(),
        swizzle_bytes: map.swizzle_bytes,
        windows: map.windows.iter().map(window).collect(),
    }
}
