//! Calls into ONNX Runtime, and errors in both directions.

use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use ort_sys::*;
use sardonyx::{DType, Error, Result};

use crate::abi;

static TABLES: OnceLock<(&OrtApi, &abi::EpApi)> = OnceLock::new();

/// Whether this ONNX Runtime has the version of the interface that we need.
pub unsafe fn connect(base: *const OrtApiBase) -> bool {
    let Some(api) = ((*base).GetApi)(abi::VERSION).as_ref() else { return false };
    TABLES.get_or_init(|| (api, &*(api.GetEpApi)().cast()));
    true
}

pub fn ort() -> &'static OrtApi {
    TABLES.get().expect("the entry point has connected").0
}

pub fn ep() -> &'static abi::EpApi {
    TABLES.get().expect("the entry point has connected").1
}

/// Calls a function that returns a status: `call!(ort.Name(arguments))`.
macro_rules! call {
    ($table:ident.$name:ident($($argument:expr),*)) => {
        $crate::api::check(stringify!($name), ($crate::api::$table().$name)($($argument),*))
    };
}
pub(crate) use call;

/// Like [`call`], for a function whose last parameter takes its result. C's enums are taken as integers, `as i32`,
/// since later versions add values.
macro_rules! get {
    ($table:ident.$name:ident($($argument:expr),*) as i32) => {{
        let mut out = 0i32;
        $crate::api::call!($table.$name($($argument,)* (&raw mut out).cast())).map(|()| out)
    }};
    ($table:ident.$name:ident($($argument:expr),*)) => {{
        let mut out = Default::default();
        $crate::api::call!($table.$name($($argument,)* &raw mut out)).map(|()| out)
    }};
}
pub(crate) use get;

/// The items of a list that one function counts and another fills in.
macro_rules! list {
    ($owner:expr, $count:ident, $fill:ident) => {
        $crate::api::get!(ort.$count($owner)).and_then(|count| {
            let mut items = vec![Default::default(); count];
            if count > 0 {
                $crate::api::call!(ort.$fill($owner, items.as_mut_ptr(), count))?;
            }
            Ok(items)
        })
    };
}
pub(crate) use list;

pub unsafe fn check(function: &str, status: OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    let message = text((ort().GetErrorMessage)(status.0));
    (ort().ReleaseStatus)(status.0);
    Err(Error::Input(format!("ONNX Runtime's {function} failed: {message}")))
}

/// Runs the body of a callback. Neither an error nor a panic goes further than its status.
pub unsafe fn guard(body: impl FnOnce() -> Result<()>) -> OrtStatusPtr {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::Internal("a panic".into())));
    let Err(error) = outcome else { return OrtStatusPtr::default() };
    let code =
        if matches!(error, Error::Input(_)) { OrtErrorCode::ORT_INVALID_ARGUMENT } else { OrtErrorCode::ORT_EP_FAIL };
    (ort().CreateStatus)(code, c_text(&format!("Sardonyx: {error}")).as_ptr())
}

/// Drops an object that ONNX Runtime was given as a box.
pub unsafe extern "C" fn release<T>(object: *mut T) {
    if !object.is_null() {
        drop(Box::from_raw(object));
    }
}

pub unsafe fn log(logger: *const OrtLogger, level: OrtLoggingLevel, message: &str) -> Result<()> {
    call!(ort.Logger_LogMessage(logger, level, c_text(message).as_ptr(), c"sardonyx".as_ptr(), 0, crate::NAME.as_ptr()))
}

pub unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() { String::new() } else { CStr::from_ptr(pointer).to_string_lossy().into_owned() }
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Unlike `from_raw_parts`, this takes the null that C passes for an empty list.
pub unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    if length == 0 { &[] } else { std::slice::from_raw_parts(start, length) }
}

/// An object of ONNX Runtime's that we must release.
pub struct Owned<T>(pub *mut T, pub unsafe fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the function is the one that releases this kind of object.
        unsafe { (self.1)(self.0) };
    }
}

/// The ONNX number of a tensor's type, and its sizes.
pub unsafe fn layout(value: *const OrtValue) -> Result<(i32, Vec<i64>)> {
    let info = Owned(get!(ort.GetTensorTypeAndShape(value))?, |info| (ort().ReleaseTensorTypeAndShapeInfo)(info));
    Ok((element_type(info.0)?, list!(info.0, GetDimensionsCount, GetDimensions)?))
}

/// The number in `onnx.proto` of a tensor's type.
pub unsafe fn element_type(info: *const OrtTensorTypeAndShapeInfo) -> Result<i32> {
    get!(ort.GetTensorElementType(info) as i32)
        .map(|code| RENUMBERED.iter().find(|pair| pair.0 == code).map_or(code, |pair| pair.1))
}

/// ONNX Runtime's number for a type.
pub fn ort_code(dtype: DType) -> i32 {
    RENUMBERED.iter().find(|pair| pair.1 == dtype.onnx_code()).map_or(dtype.onnx_code(), |pair| pair.0)
}

/// The types whose numbers in ONNX Runtime's C interface and in `onnx.proto` differ: uint2, int2 and float8e8m0.
const RENUMBERED: [(i32, i32); 3] = [(24, 25), (25, 26), (26, 24)];

/// Where a tensor's elements lie, on whichever device, and how many bytes they take.
pub unsafe fn extent(value: *const OrtValue) -> Result<(*mut u8, usize)> {
    Ok((get!(ort.GetTensorData(value))?.cast_mut().cast(), get!(ort.GetTensorSizeInBytes(value))?))
}
