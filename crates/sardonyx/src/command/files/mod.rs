//! Reads the tensor files that the command takes, and writes the ones that it gives.

mod json;
mod npy;

use std::fs::Permissions;
use std::io::{Cursor, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use sardonyx_ir::{bail, ensure};

use crate::{DType, Error, Result, Tensor};

/// The model's type for the tensor of a name, or for the file's only tensor. JSON and some `.npy` files carry none.
pub(super) type Expected<'a> = &'a dyn Fn(Option<&str>) -> Option<DType>;

/// The tensors in a file, with their names where the format has any.
pub(super) fn read(path: &Path, expected: Expected) -> Result<Vec<(Option<String>, Tensor)>> {
    let parse = || {
        let bytes = std::fs::read(path).map_err(|error| Error::Io(error.to_string()))?;
        ensure!(!bytes.is_empty(), Input, "the file is empty");
        match path.extension().unwrap_or_default().to_string_lossy().to_lowercase().as_str() {
            "npy" => Ok(vec![(None, npy::read(bytes, expected(None))?)]),
            "npz" => read_npz(&bytes, expected),
            "safetensors" => read_safetensors(&bytes),
            "json" => json::read(&bytes, expected),
            "pb" => {
                let (name, tensor) = sardonyx_onnx::read_tensor(bytes)?;
                Ok(vec![(Some(name).filter(|name| !name.is_empty()), tensor)])
            }
            _ => bail!(Input, "the name of a tensor file must end in .npy, .npz, .safetensors, .pb or .json"),
        }
    };
    parse().map_err(|error| error.at(path.display()))
}

fn read_npz(bytes: &[u8], expected: Expected) -> Result<Vec<(Option<String>, Tensor)>> {
    let damaged = |error: &dyn std::fmt::Display| Error::Input(format!("not a valid .npz file: {error}"));
    let mut archive = zip::ZipArchive::new(Cursor::new(bytes)).map_err(|error| damaged(&error))?;
    let mut tensors = Vec::new();
    for index in 0..archive.len() {
        let (mut member, mut bytes) = (archive.by_index(index).map_err(|error| damaged(&error))?, Vec::new());
        member.read_to_end(&mut bytes).map_err(|error| damaged(&error))?;
        let file = String::from_utf8_lossy(member.name_raw());
        let name = file.strip_suffix(".npy").unwrap_or(&file);
        let tensor = npy::read(bytes, expected(Some(name))).map_err(|error| error.at(format_args!("{name:?}")))?;
        tensors.push((Some(name.to_owned()), tensor));
    }
    Ok(tensors)
}

fn read_safetensors(bytes: &[u8]) -> Result<Vec<(Option<String>, Tensor)>> {
    let file = safetensors::SafeTensors::deserialize(bytes)
        .map_err(|error| Error::Input(format!("not a valid .safetensors file: {error}")))?;
    let tensors = file.iter().map(|(name, view)| {
        // The format's names for the types are ours, but for their case and underscores.
        let spelled = view.dtype().to_string();
        let is_named = |dtype: &&DType| format!("{dtype:?}").eq_ignore_ascii_case(&spelled.replace('_', ""));
        let Some(&dtype) = DType::ALL.iter().find(is_named) else {
            bail!(Unsupported, "{name:?} has the type {spelled}, which Sardonyx lacks");
        };
        Ok((Some(name.to_owned()), crate::unpacked::pack(dtype, view.shape(), view.data().to_vec())?))
    });
    tensors.collect()
}

/// Writes each tensor to `NAME.npy` in `folder`. No earlier file is replaced until every new one is whole.
pub(super) fn write_all(folder: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let failed = |path: &Path, error: std::io::Error| Error::Io(format!("cannot write {}: {error}", path.display()));
    std::fs::create_dir_all(folder).map_err(|error| failed(folder, error))?;
    let mut drafts = Vec::new();
    for (name, tensor) in tensors {
        let path = folder.join(file_name(name));
        let draft = draft_beside(&path, |file| npy::write(file, tensor)).map_err(|error| failed(&path, error))?;
        drafts.push((draft, path));
    }
    drafts.into_iter().try_for_each(|(draft, path)| draft.persist(&path).map_err(|error| failed(&path, error.error)))
}

/// Writes a text file, whole or not at all.
pub(super) fn write_text(path: &Path, text: &str) -> Result<()> {
    draft_beside(path, |file| std::io::Write::write_all(file, text.as_bytes()))
        .and_then(|draft| Ok(draft.persist(path)?))
        .map_err(|error| Error::Io(format!("cannot write {}: {error}", path.display())))
}

fn draft_beside(
    path: &Path,
    fill: impl FnOnce(&mut std::fs::File) -> std::io::Result<()>,
) -> std::io::Result<tempfile::TempPath> {
    let folder = path.parent().unwrap_or(path);
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    fill(draft.as_file_mut())?;
    Ok(draft.into_temp_path())
}

/// Escapes as in a URL whatever could leave the folder or hide the file, so different names stay different.
fn file_name(name: &str) -> String {
    let escape = |(at, character): (usize, char)| match character {
        '/' | '\\' | '%' | '\0'..='\x1f' | '\x7f' => format!("%{:02X}", character as u8),
        '.' if at == 0 => "%2E".to_owned(),
        other => other.to_string(),
    };
    name.char_indices().map(escape).collect::<String>() + ".npy"
}
