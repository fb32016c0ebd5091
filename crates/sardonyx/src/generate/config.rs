//! What `genai_config.json` says of a decoder.

use std::path::{Component, Path, PathBuf};

use sardonyx_ir::ensure;
use serde_json::Value;

use crate::{Error, Result};

pub(super) struct Config {
    /// Inside the folder.
    pub file: PathBuf,
    /// The most tokens in a text.
    pub context: usize,
    pub vocabulary: usize,
    pub head_size: usize,
    pub stop_tokens: Vec<u32>,
    /// Whether a cache may be longer than its content, and be updated in place.
    pub shares_caches: bool,
    decoder: Value,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("genai_config.json");
        ensure!(
            path.exists(),
            Io,
            "there is no {}: name a folder that ONNX Runtime GenAI's model builder wrote",
            path.display()
        );
        let json = super::read_json(&path)?;
        let lacking = |path: &str, what: &str| Error::Model(format!("genai_config.json needs {what} at {path}"));
        let size = |path: &str| {
            let size = json.pointer(path).and_then(Value::as_u64).filter(|size| (1..1 << 31).contains(size));
            size.map(|size| size as usize).ok_or_else(|| lacking(path, "a number from 1 to 2^31"))
        };
        let (model, decoder) = (&json["model"], json["model"]["decoder"].clone());
        let file =
            PathBuf::from(decoder["filename"].as_str().ok_or_else(|| lacking("/model/decoder/filename", "a name"))?);
        let is_inside = file.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(is_inside, Model, "genai_config.json names the model {file:?}, which is outside its folder");
        let ends = model["eos_token_id"].as_array().map_or(std::slice::from_ref(&model["eos_token_id"]), Vec::as_slice);
        Ok(Self {
            file,
            context: size("/model/context_length")?,
            vocabulary: size("/model/vocab_size")?,
            head_size: size("/model/decoder/head_size")?,
            stop_tokens: ends.iter().filter_map(|token| token.as_u64()?.try_into().ok()).collect(),
            shares_caches: json["search"]["past_present_share_buffer"] == true,
            decoder,
        })
    }

    /// The model's name for one of its `inputs` or `outputs`.
    pub fn name<'a>(&'a self, side: &str, role: &'a str) -> &'a str {
        self.decoder[side][role].as_str().unwrap_or(role)
    }
}
