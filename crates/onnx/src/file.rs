//! Gets the bytes of a model and of its external data, and names what people mistake for a model.

use std::cell::RefCell;
use std::fs;
use std::path::{Component, Path, PathBuf};

use prost::Message;
use prost::bytes::Bytes;
use rustc_hash::FxHashMap;
use sardonyx_ir::{Error, Result, bail, ensure};

use crate::proto::ModelProto;

/// Smaller files are copied into memory, so that their owner may overwrite them while a session lives.
const LEAST_MAPPED_BYTES: u64 = 16 << 20;

/// The contents of a file.
#[allow(unsafe_code)]
pub(crate) fn read(path: &Path) -> Result<Bytes> {
    let failed = |error: std::io::Error| Error::Io(format!("can't read {}: {error}", path.display()));
    let metadata = fs::metadata(path).map_err(failed)?;
    ensure!(!metadata.is_dir(), Io, "{} is a folder, not a file", path.display());
    ensure!(metadata.is_file(), Io, "{} is not a regular file", path.display());
    if metadata.len() < LEAST_MAPPED_BYTES {
        return fs::read(path).map(Bytes::from).map_err(failed);
    }
    let file = fs::File::open(path).map_err(failed)?;
    // SAFETY: the mapping is only read, and `Model::open` requires that the file stay as it is.
    unsafe { memmap2::Mmap::map(&file) }.map(Bytes::from_owner).map_err(failed)
}

/// Decodes a model, or says what the bytes are instead.
pub(crate) fn decode(bytes: Bytes) -> Result<ModelProto> {
    ensure!(!bytes.is_empty(), Model, "the file is empty");
    crate::limits::check_encoding(&bytes)?;
    let outcome = ModelProto::decode(bytes.clone());
    if let Ok(ModelProto { graph: Some(_), .. }) = outcome {
        return outcome.map_err(|error| Error::Model(error.to_string()));
    }
    if let Some(kind) = recognize(&bytes) {
        bail!(Model, "this is not an ONNX model, but {kind}");
    }
    // Every writer starts with field 1, the IR version.
    ensure!(bytes[0] == 0x08, Model, "this is not an ONNX model");
    let Err(error) = outcome else {
        bail!(Model, "the file has no graph: it is truncated, or another kind of protobuf file")
    };
    let cause = error.to_string();
    let ends_early = cause.ends_with("buffer underflow");
    ensure!(
        !ends_early,
        Model,
        "the file is truncated: it ends after {} bytes, in the middle of the model",
        bytes.len()
    );
    bail!(Model, "the file is damaged, truncated, or another kind of protobuf file: {cause}")
}

/// Other formats, by the bytes that they have at an offset.
const FORMATS: &[(usize, &[u8], &str)] = &[
    (0, b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the file itself"),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint; unpack it or export it to ONNX"),
    (0, b"\x80\x02", "a Python pickle, such as a PyTorch checkpoint; export it to ONNX"),
    (0, b"\x80\x03", "a Python pickle"),
    (0, b"\x80\x04", "a Python pickle"),
    (0, b"\x80\x05", "a Python pickle"),
    (0, b"\x1f\x8b", "a gzip archive; unpack it"),
    (0, b"\xfd7zXZ", "an xz archive; unpack it"),
    (0, b"\x28\xb5\x2f\xfd", "a zstd archive; unpack it"),
    (0, b"BZh", "a bzip2 archive; unpack it"),
    (257, b"ustar", "a tar archive; unpack it"),
    (0, b"GGUF", "a GGUF file"),
    (0, b"\x89HDF", "an HDF5 file, such as a Keras model; export it to ONNX"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (4, b"ORTM", "a model in ONNX Runtime's own format; use the .onnx file that it was made from"),
    (8, b"{\"", "a safetensors file, which holds weights but no graph"),
    (0, b"ir_version:", "one in protobuf's text format; save it as binary"),
];

fn recognize(bytes: &[u8]) -> Option<&'static str> {
    let has = |offset: usize, magic: &[u8]| bytes.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    let start = &bytes[..bytes.len().min(512)];
    let is_text = start.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    FORMATS.iter().find(|format| has(format.0, format.1)).map(|format| format.2).or_else(|| {
        is_text.then(|| match start.trim_ascii_start().first() {
            Some(b'<') => "an HTML or XML page, as a failed download leaves",
            Some(b'{' | b'[') => "a JSON file",
            _ => "a text file",
        })
    })
}

/// The files beside a model that hold its weights.
#[derive(Default)]
pub(crate) struct ExternalFiles {
    folder: Option<PathBuf>,
    /// Where the model's file is, once links are followed.
    real_model: Option<PathBuf>,
    opened: RefCell<FxHashMap<String, Bytes>>,
}

impl ExternalFiles {
    pub fn beside(model: &Path) -> Self {
        Self { real_model: model.canonicalize().ok(), ..Self::inside(&model.with_file_name(".")) }
    }

    pub fn inside(folder: &Path) -> Self {
        Self { folder: Some(folder.to_owned()), ..Self::default() }
    }

    /// The contents of the file at `location`, relative to the model.
    pub fn read(&self, location: &str) -> Result<Bytes> {
        if let Some(bytes) = self.opened.borrow().get(location) {
            return Ok(bytes.clone());
        }
        let bytes = self.resolve(location).and_then(|path| read(&path));
        let bytes = bytes.map_err(|error| error.at(format_args!("external data {location:?}")))?;
        self.opened.borrow_mut().insert(location.to_owned(), bytes.clone());
        Ok(bytes)
    }

    fn resolve(&self, location: &str) -> Result<PathBuf> {
        let Some(folder) = &self.folder else {
            bail!(Model, "it can only be found if the model is opened by its path")
        };
        let descends =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(descends, Model, "it lies outside the model's folder");
        let real = |path: &Path| {
            path.canonicalize().map_err(|error| Error::Io(format!("can't read {}: {error}", path.display())))
        };
        let folder = real(folder)?;
        let path = real(&folder.join(location))?;
        // In the Hugging Face cache the model and its data are both links into one folder of blobs.
        let beside_real_model = self.real_model.as_ref().is_some_and(|model| model.parent() == path.parent());
        ensure!(path.starts_with(&folder) || beside_real_model, Model, "it links to a file outside the model's folder");
        Ok(path)
    }
}
