//! Generates text with a decoder, from the folder that ONNX Runtime GenAI's model builder writes.

mod chat;
mod config;
mod decoder;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sardonyx_ir::ensure;
use tokenizers::{DecodeOptions, DecodeStream, EncodeOptions, Override, Tokenizer};

use self::chat::Template;
use self::config::Config;
use self::decoder::{Decoder, Sequence};
use crate::session::contain_panic;
use crate::{Error, Options, Result, Session};

/// A language model with its tokenizer. Any number of threads may generate with it at once.
pub struct Generator {
    decoder: Arc<Decoder>,
    tokenizer: Tokenizer,
    template: Option<Template>,
}

/// How tokens are chosen, and when to stop. The default takes the likeliest token each time.
#[derive(Debug, Clone)]
pub struct Sampling {
    /// The most tokens to generate. Generation also ends at the end of the model's context.
    pub max_tokens: usize,
    /// What the logits are divided by. With 0, the likeliest token is taken.
    pub temperature: f32,
    /// How many of the likeliest tokens may be drawn, or 0 for all.
    pub top_k: usize,
    /// Of those, only the fewest whose probabilities add up to this may be drawn.
    pub top_p: f32,
    /// The same seed gives the same text on the same device.
    pub seed: u64,
    /// Tokens that end the text, besides the model's own. They are not part of it.
    pub stop_tokens: Vec<u32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 0.0, top_k: 50, top_p: 1.0, seed: 0, stop_tokens: Vec::new() }
    }
}

/// A generated token, and the text that it completes, which is empty while a character lacks some of its bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Token {
    /// Its number in the vocabulary.
    pub id: u32,
    /// What to add to the text so far.
    pub text: String,
}

impl Generator {
    /// Loads a folder with `genai_config.json`, the model that it names, `tokenizer.json`, and perhaps a chat template.
    pub fn open(folder: impl AsRef<Path>, options: &Options) -> Result<Self> {
        contain_panic(|| Self::load(folder.as_ref(), options))
    }

    fn load(folder: &Path, options: &Options) -> Result<Self> {
        let config = Config::read(folder)?;
        let template = Template::read(folder)?;
        // A large vocabulary takes as long to read as CUDA does to start.
        let read_tokenizer = || {
            tokenizers::from_bytes(read_text(&folder.join("tokenizer.json"))?.as_bytes())
                .map_err(|error| Error::Model(format!("tokenizer.json cannot be used: {error}")))
        };
        let (decoder, tokenizer) = sardonyx_cuda::join(|| Decoder::open(folder, config, options), read_tokenizer);
        Ok(Self { tokenizer: tokenizer?, decoder: Arc::new(decoder?), template })
    }

    /// The session that runs the model.
    pub fn session(&self) -> &Session {
        &self.decoder.session
    }

    /// Whether the folder has a chat template, which [`Self::encode_chat`] needs.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of a text that the model is to continue.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        contain_panic(|| self.tokenize(text, true))
    }

    /// The tokens of a conversation that the model is to answer. Each message has a role, such as `user`, and a text.
    pub fn encode_chat(&self, messages: &[(&str, &str)]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().ok_or_else(|| Error::Input("the model has no chat template".into()))?;
        contain_panic(|| self.tokenize(&template.render(messages)?, false))
    }

    fn tokenize(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let mut options = EncodeOptions::default();
        (options.add_special_tokens, options.padding, options.truncation) =
            (add_special_tokens, Override::Off, Override::Off);
        let encodings = self.tokenizer.encode(text, &options).wait();
        let encodings = encodings.map_err(|error| Error::Input(format!("the prompt cannot be tokenized: {error}")))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// The tokens that follow `prompt`. Each is computed when the iterator is asked for it.
    pub fn generate(&self, prompt: &[u32], sampling: &Sampling) -> Result<Generation> {
        let (&Sampling { temperature, top_p, .. }, Config { context, vocabulary, .. }) =
            (sampling, &self.decoder.config);
        ensure!(
            temperature == 0.0 || temperature > 0.0 && temperature.is_normal(),
            Input,
            "the temperature is {temperature}, but must be 0 or positive"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, Input, "top_p is {top_p}, but must be above 0 and at most 1");
        let length = prompt.len();
        ensure!(length > 0, Input, "the prompt is empty");
        ensure!(
            length < *context,
            Input,
            "the prompt has {length} tokens, which leaves no room in the model's context of {context}"
        );
        let stranger = prompt.iter().find(|&&token| token as usize >= *vocabulary);
        ensure!(
            stranger.is_none(),
            Input,
            "the prompt has the token {}, but the model knows only {vocabulary}",
            stranger.unwrap_or(&0)
        );

        let left = sampling.max_tokens.min(context - length);
        Ok(Generation {
            sequence: Sequence::new(self.decoder.clone(), length + left, sampling)?,
            stop_tokens: [&sampling.stop_tokens[..], &self.decoder.config.stop_tokens].concat(),
            text: self.tokenizer.decode_stream(prompt[length - 1..].to_vec(), DecodeOptions::default()),
            unread: prompt.to_vec(),
            left,
            timing: Timing::default(),
        })
    }
}

/// How long a [`Generation`] has spent in the model.
#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    /// From the prompt to the first token, with any compiling that this took.
    pub first_token: Duration,
    /// How many tokens have been computed since, a stop token included.
    pub later_tokens: usize,
    /// The time for those.
    pub later: Duration,
}

impl Timing {
    /// The speed after the first token, if there were more.
    pub fn tokens_per_second(&self) -> Option<f64> {
        (self.later_tokens > 0).then(|| self.later_tokens as f64 / self.later.as_secs_f64())
    }
}

/// A text being generated. It holds its own cache, and ends after an error.
pub struct Generation {
    sequence: Sequence,
    stop_tokens: Vec<u32>,
    text: DecodeStream,
    /// The tokens that the model has not seen.
    unread: Vec<u32>,
    left: usize,
    timing: Timing,
}

impl Generation {
    /// The time so far.
    pub fn timing(&self) -> Timing {
        self.timing
    }

    /// Like [`Iterator::next`], but fails with [`Error::Cancelled`] once `cancelled` returns true. That is asked after
    /// each part of the prompt.
    pub fn next_until(&mut self, cancelled: &dyn Fn() -> bool) -> Option<Result<Token>> {
        self.left = self.left.checked_sub(1)?;
        let token = contain_panic(|| self.advance(cancelled)).transpose();
        if !matches!(token, Some(Ok(_))) {
            self.left = 0;
        }
        token
    }

    fn advance(&mut self, cancelled: &dyn Fn() -> bool) -> Result<Option<Token>> {
        let (start, is_first) = (Instant::now(), self.sequence.is_empty());
        let id = self.sequence.extend(&self.unread, cancelled)?;
        self.unread = vec![id];
        let text = self
            .text
            .step(&[id])
            .map_err(|error| Error::Model(format!("the token {id} cannot be decoded: {error}")))?;
        if is_first {
            self.timing.first_token = start.elapsed();
        } else {
            self.timing.later += start.elapsed();
            self.timing.later_tokens += 1;
        }
        Ok((!self.stop_tokens.contains(&id)).then(|| Token { id, text: text.unwrap_or_default() }))
    }
}

impl Iterator for Generation {
    type Item = Result<Token>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_until(&|| false)
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).map_err(|error| Error::Io(format!("cannot read {}: {error}", path.display())))
}

/// UTF-8, or what the file's byte order mark says.
fn read_text(path: &Path) -> Result<String> {
    let bytes = read(path)?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, Model, "{} is not valid {}; save it as UTF-8", path.display(), encoding.name());
    Ok(text.into_owned())
}

fn read_json(path: &Path) -> Result<serde_json::Value> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|error| Error::Model(format!("{} is not JSON: {error}", path.display())))
}
