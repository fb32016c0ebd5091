//! Matrix products through cuBLASLt. Ours are row-major and its are column-major, so it computes Dᵀ = Bᵀ Aᵀ.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtEpilogue_t, cublasLtMatmulAlgo_t, cublasLtMatmulDescAttributes_t,
    cublasLtMatmulPreferenceAttributes_t, cublasLtMatrixLayoutAttribute_t, cublasLtReductionScheme_t, cublasStatus_t,
    cudaDataType,
};
use cudarc::driver::sys::CUstream;

use crate::library::{self, call, functions};
use crate::{Context, Error, Library, Result, Stream};

/// The scratch memory that a product needs, as NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

type Handle = *mut c_void;

/// cublasLtMatmulHeuristicResult_t.
#[repr(C)]
pub(crate) struct Choice {
    algorithm: cublasLtMatmulAlgo_t,
    rest: [u64; 4],
}

functions!(Lt {
    cublasLtCreate(*mut Handle);
    cublasLtMatmulDescCreate(*mut Handle, cublasComputeType_t, cudaDataType);
    cublasLtMatmulDescSetAttribute(Handle, u32, *const c_void, usize);
    cublasLtMatmulDescDestroy(Handle);
    cublasLtMatrixLayoutCreate(*mut Handle, cudaDataType, u64, u64, i64);
    cublasLtMatrixLayoutSetAttribute(Handle, u32, *const c_void, usize);
    cublasLtMatrixLayoutDestroy(Handle);
    cublasLtMatmulPreferenceCreate(*mut Handle);
    cublasLtMatmulPreferenceSetAttribute(Handle, u32, *const c_void, usize);
    cublasLtMatmulPreferenceDestroy(Handle);
    cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut Choice, *mut i32);
    cublasLtMatmul(
        Handle, Handle, *const c_void, u64, Handle, u64, Handle, *const c_void, u64, Handle, u64, Handle,
        *const cublasLtMatmulAlgo_t, u64, usize, CUstream
    );
});

impl Lt {
    fn failure(&self, call: &'static str, status: i32) -> Error {
        if status == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as i32 {
            return Error::OutOfMemory { call };
        }
        Error::Call { call, reason: format!("cuBLAS status {status}") }
    }
}

/// The library and a context's handle to it, which threads may share.
pub(crate) struct Blas {
    lt: &'static Lt,
    handle: Handle,
}

// SAFETY: cuBLASLt's handles may be used from any number of threads.
unsafe impl Sync for Blas {}

impl Context {
    /// Loads cuBLASLt ahead of the first product, which takes a while.
    pub fn load_blas(&'static self) -> Result<()> {
        self.blas().map(drop)
    }

    fn blas(&'static self) -> Result<&'static Blas> {
        static LT: OnceLock<Result<Lt>> = OnceLock::new();
        static CREATING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _creating = CREATING.lock();
        if let Some(blas) = self.blas.get() {
            return Ok(blas);
        }
        let path = Library::CublasLt.path()?;
        let lt = LT.get_or_init(|| Lt::bind(library::open(&path)?, &path)).as_ref().map_err(Clone::clone)?;
        let mut handle = null_mut();
        // SAFETY: writes one handle.
        unsafe { call!(lt, cublasLtCreate(&mut handle)) }?;
        Ok(self.blas.get_or_init(|| Blas { lt, handle }))
    }
}

/// The types that cuBLASLt multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    F16,
    BF16,
    F32,
    F64,
}

impl Element {
    fn code(self) -> cudaDataType {
        match self {
            Self::F16 => cudaDataType::CUDA_R_16F,
            Self::BF16 => cudaDataType::CUDA_R_16BF,
            Self::F32 => cudaDataType::CUDA_R_32F,
            Self::F64 => cudaDataType::CUDA_R_64F,
        }
    }
}

/// How a batch of row-major matrices lies in memory, in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Matrix {
    /// Whether memory holds the transpose. Only A and B may be.
    pub transposed: bool,
    /// From one stored row to the next.
    pub row_stride: i64,
    pub batch_stride: i64,
    /// A power of two, in bytes, of which the address will always be a multiple.
    pub alignment: u32,
}

/// `D = relu(alpha A B + beta C + bias)`, where A is m by k, B is k by n, and the bias is one row. No size may be 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    /// Of A and B. Half types accumulate in float32.
    pub element: Element,
    /// Of C, D and the bias: the same, or float32 for a half type.
    pub result: Element,
    pub tf32: bool,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Option<Matrix>,
    pub d: Matrix,
    pub alpha: f64,
    pub beta: f64,
    /// The bias's alignment, if there is one.
    pub bias: Option<u32>,
    pub relu: bool,
}

/// Those of operands that the product lacks are ignored.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProductAddresses {
    pub a: u64,
    pub b: u64,
    pub c: u64,
    pub d: u64,
    pub bias: u64,
    /// [`WORKSPACE_BYTES`] aligned to 256, which no other stream uses meanwhile.
    pub workspace: u64,
}

/// One of cuBLASLt's descriptors: host memory that holds attributes.
struct Descriptor {
    lt: &'static Lt,
    raw: Handle,
    set: unsafe extern "C" fn(Handle, u32, *const c_void, usize) -> i32,
    destroy: unsafe extern "C" fn(Handle) -> i32,
}

// SAFETY: a descriptor belongs to no thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    fn set<T>(&mut self, attribute: u32, value: T) -> Result<()> {
        // SAFETY: the library reads the value only if its size is the attribute's.
        match unsafe { (self.set)(self.raw, attribute, (&raw const value).cast(), size_of::<T>()) } {
            0 => Ok(()),
            status => Err(self.lt.failure("setting a cuBLASLt attribute", status)),
        }
    }

    fn operation(lt: &'static Lt, product: &Product) -> Result<Self> {
        use {cublasComputeType_t::*, cublasLtEpilogue_t::*, cublasLtMatmulDescAttributes_t::*};
        let (compute, scale) = match product.element {
            Element::F64 => (CUBLAS_COMPUTE_64F, Element::F64),
            Element::F32 if product.tf32 => (CUBLAS_COMPUTE_32F_FAST_TF32, Element::F32),
            _ => (CUBLAS_COMPUTE_32F, Element::F32),
        };
        let epilogue = match (product.bias.is_some(), product.relu) {
            (false, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (false, true) => CUBLASLT_EPILOGUE_RELU,
            (true, false) => CUBLASLT_EPILOGUE_BIAS,
            (true, true) => CUBLASLT_EPILOGUE_RELU_BIAS,
        };
        let mut raw = null_mut();
        // SAFETY: writes one handle.
        unsafe { call!(lt, cublasLtMatmulDescCreate(&mut raw, compute, scale.code())) }?;
        let mut operation =
            Self { lt, raw, set: lt.cublasLtMatmulDescSetAttribute, destroy: lt.cublasLtMatmulDescDestroy };
        operation.set(CUBLASLT_MATMUL_DESC_TRANSA as u32, i32::from(product.b.transposed))?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSB as u32, i32::from(product.a.transposed))?;
        operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE as u32, epilogue)?;
        if let Some(alignment) = product.bias {
            // The heuristic learns the bias's alignment from this address, which it does not follow.
            operation.set_bias(u64::from(alignment))?;
        }
        Ok(operation)
    }

    fn set_bias(&mut self, address: u64) -> Result<()> {
        self.set(cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_BIAS_POINTER as u32, address)
    }

    fn layout(lt: &'static Lt, element: Element, [batch, rows, columns]: [usize; 3], matrix: Matrix) -> Result<Self> {
        use cublasLtMatrixLayoutAttribute_t::*;
        let (lines, length) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
        // The stride of a single row means nothing, but must still span it.
        let stride = if lines == 1 { matrix.row_stride.max(length as i64) } else { matrix.row_stride };
        let mut raw = null_mut();
        // SAFETY: writes one handle.
        unsafe {
            call!(lt, cublasLtMatrixLayoutCreate(&mut raw, element.code(), length as u64, lines as u64, stride))
        }?;
        let mut layout =
            Self { lt, raw, set: lt.cublasLtMatrixLayoutSetAttribute, destroy: lt.cublasLtMatrixLayoutDestroy };
        if batch > 1 {
            let too_many =
                |_| Error::Call { call: "cublasLtMatmul", reason: format!("a batch of {batch} is too large") };
            layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, i32::try_from(batch).map_err(too_many)?)?;
            layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32, matrix.batch_stride)?;
        }
        Ok(layout)
    }

    fn preference(lt: &'static Lt, product: &Product) -> Result<Self> {
        use cublasLtMatmulPreferenceAttributes_t::*;
        let mut raw = null_mut();
        // SAFETY: writes one handle.
        unsafe { call!(lt, cublasLtMatmulPreferenceCreate(&mut raw)) }?;
        let mut preference =
            Self { lt, raw, set: lt.cublasLtMatmulPreferenceSetAttribute, destroy: lt.cublasLtMatmulPreferenceDestroy };
        preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, WORKSPACE_BYTES as u64)?;
        // The other ways of splitting k round partial sums to the output's type.
        let scheme = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32, scheme)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES as u32, product.b.alignment)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES as u32, product.a.alignment)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES as u32, product.c.unwrap_or(product.d).alignment)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES as u32, product.d.alignment)?;
        Ok(preference)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// A product with its algorithm chosen. The choice depends on the [`Product`] and the device alone.
pub struct PreparedProduct {
    blas: &'static Blas,
    product: Product,
    operation: Descriptor,
    /// Of B, A, C and D, as the library orders them.
    layouts: [Descriptor; 4],
    algorithm: cublasLtMatmulAlgo_t,
}

impl PreparedProduct {
    /// Asks the library for its algorithm.
    pub fn new(context: &'static Context, product: Product) -> Result<Self> {
        let blas = context.blas()?;
        let (lt, Product { element, result, batch, m, n, k, a, b, c, d, .. }) = (blas.lt, product.clone());
        let (operation, preference) = (Descriptor::operation(lt, &product)?, Descriptor::preference(lt, &product)?);
        let layouts = [
            Descriptor::layout(lt, element, [batch, k, n], b)?,
            Descriptor::layout(lt, element, [batch, m, k], a)?,
            Descriptor::layout(lt, result, [batch, m, n], c.unwrap_or(d))?,
            Descriptor::layout(lt, result, [batch, m, n], d)?,
        ];
        let [b, a, c, d] = layouts.each_ref().map(|layout| layout.raw);
        let (mut choice, mut found) = (Choice { algorithm: cublasLtMatmulAlgo_t { data: [0; 8] }, rest: [0; 4] }, 0);
        let (handle, what, how) = (blas.handle, operation.raw, preference.raw);
        // SAFETY: the descriptors are live, and there is room for the one result.
        let status =
            unsafe { (lt.cublasLtMatmulAlgoGetHeuristic)(handle, what, b, a, c, d, how, 1, &mut choice, &mut found) };
        if status != 0 || found == 0 {
            let reason = format!("no algorithm (cuBLAS status {status}) for {product:?}");
            return Err(Error::Call { call: "cublasLtMatmulAlgoGetHeuristic", reason });
        }
        Ok(Self { blas, product, operation, layouts, algorithm: choice.algorithm })
    }

    /// What it was prepared for.
    pub fn product(&self) -> &Product {
        &self.product
    }

    /// # Safety
    /// The addresses must be as the product describes them, and stay valid until it has run.
    pub unsafe fn launch(&mut self, stream: &Stream, at: &ProductAddresses) -> Result<()> {
        let product = &self.product;
        if product.bias.is_some() {
            self.operation.set_bias(at.bias)?;
        }
        let (beta, at_c) = if product.c.is_some() { (product.beta, at.c) } else { (0.0, at.d) };
        let (wide, narrow) = ([product.alpha, beta], [product.alpha as f32, beta as f32]);
        let [alpha, beta]: [*const c_void; 2] = match product.element {
            Element::F64 => wide.each_ref().map(|scale| std::ptr::from_ref(scale).cast()),
            _ => narrow.each_ref().map(|scale| std::ptr::from_ref(scale).cast()),
        };
        let [b, a, c, d] = self.layouts.each_ref().map(|layout| layout.raw);
        let (handle, what, how) = (self.blas.handle, self.operation.raw, &raw const self.algorithm);
        // SAFETY: the caller's promise. The scales are read before the call returns.
        unsafe {
            call!(
                self.blas.lt,
                cublasLtMatmul(
                    handle,
                    what,
                    alpha,
                    at.b,
                    b,
                    at.a,
                    a,
                    beta,
                    at_c,
                    c,
                    at.d,
                    d,
                    how,
                    at.workspace,
                    WORKSPACE_BYTES,
                    stream.raw
                )
            )
        }
    }
}
