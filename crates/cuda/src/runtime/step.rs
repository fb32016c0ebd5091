//! One launch, worked out for concrete sizes and addresses, which can change.

use std::sync::Arc;

use sardonyx_driver::{
    self as driver, Arguments, Context, Element, Geometry, Kernel, PreparedProduct, Product, ProductAddresses, Stream,
    TensorMap,
};
use sardonyx_ir::{DType, Evaluation, Result, bail, ensure};

use super::executable::Loaded;
use super::failed;
use super::instance::name;
use super::recipes::{self, Address, Content};
use crate::program::{self, Blas, Pointer, Work};

/// Where everything lies for a run.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Addresses {
    /// By the buffers' numbers.
    pub buffers: Vec<u64>,
    pub fault: u64,
    pub workspace: u64,
}

/// A run's symbols, and the values that they give to the formulas of a program's recipes.
#[derive(Clone)]
pub(super) struct Sizes {
    pub symbols: Box<[i64]>,
    pub values: Evaluation,
}

impl Sizes {
    pub fn new(loaded: &Loaded, symbols: &[i64]) -> Self {
        Self { symbols: symbols.into(), values: loaded.recipes.worksheet.evaluate(symbols) }
    }
}

/// What has changed since a step's last update.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    Nothing,
    Sizes,
    Anything,
}

pub(super) enum Step {
    Kernel { kernel: Arc<Kernel>, geometry: Geometry, arguments: Arguments },
    Blas { product: Option<Box<PreparedProduct>>, at: ProductAddresses },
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
        let geometry = Geometry { grid: [1; 3], threads, shared_bytes, cluster, is_cooperative: work.is_cooperative };
        Ok(Self::Kernel { kernel, geometry, arguments: Arguments::new(recipes::lengths(work)) })
    }

    /// Works the step out for these sizes and addresses. It is the one at this position in the program.
    pub fn update(
        &mut self,
        context: &'static Context,
        (loaded, position): (&Loaded, usize),
        change: Change,
        Sizes { symbols, values }: &Sizes,
        to: &Addresses,
    ) -> Result<()> {
        let (launch, recipes) = (&loaded.program.launches[position], &loaded.recipes);
        match (self, &recipes.kernels[position]) {
            (Self::Kernel { geometry, arguments, .. }, Some(recipe)) => {
                geometry.grid = grid(launch, recipe.grid.map(|size| values.of(size)))?;
                let address = |at: Address| to.buffers[at.buffer as usize].wrapping_add_signed(values.of(at.offset));
                let end = if change == Change::Sizes { recipe.sized_end } else { recipe.fields.end };
                for field in &recipes.fields[recipe.fields.start..end] {
                    let mut set = |words: &[u64]| arguments.set(field.word as usize, words);
                    match field.content {
                        Content::Pointer(at) => set(&[address(at)]),
                        Content::Fault => set(&[to.fault]),
                        Content::I64(formula) => set(&[values.of(formula) as u64]),
                        Content::I32(formula) => {
                            let value = values.of(formula);
                            let fits = (i32::MIN.into()..=u32::MAX.into()).contains(&value);
                            ensure!(
                                fits,
                                Internal,
                                "an argument of the kernel {} is {value}, past 32 bits",
                                name(launch)
                            );
                            set(&[value as u64]);
                        }
                        Content::TensorMap(at, tiling) => {
                            let tiling = &recipes.tilings[tiling as usize];
                            let map = TensorMap::new(context, address(at), tiling, |formula| values.of(formula));
                            set(&map.map_err(|error| failed(error).at(name(launch)))?.0);
                        }
                    }
                }
            }
            (Self::Blas { product: prepared, at }, None) => {
                let Work::Blas(blas) = &launch.work else { bail!(Internal, "a kernel has no recipe") };
                let address =
                    |pointer: Pointer| to.buffers[pointer.buffer].wrapping_add_signed(pointer.offset.eval(symbols));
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

    pub fn as_kernel(&mut self) -> Option<(&Kernel, &Geometry, &mut Arguments)> {
        let Self::Kernel { kernel, geometry, arguments, .. } = self else { return None };
        Some((kernel, geometry, arguments))
    }
}

fn grid(launch: &program::Launch, grid: [i64; 3]) -> Result<[u32; 3]> {
    let fits = grid.iter().zip([i32::MAX.into(), 65_535, 65_535]).all(|(&size, most)| (1..=most).contains(&size));
    ensure!(fits, Unsupported, "the kernel {} would need a grid of {grid:?} blocks", name(launch));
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
