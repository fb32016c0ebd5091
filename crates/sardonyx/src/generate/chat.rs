//! A model's chat template, which turns a conversation into the text that the model was trained on.

use std::collections::BTreeMap;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value};

use crate::{Error, Result};

/// The most instructions that a template may run.
const FUEL: u64 = 10_000_000;

pub(super) struct Template {
    source: String,
    /// `bos_token` and its like.
    tokens: Vec<(String, String)>,
}

impl Template {
    /// The template in `chat_template.jinja`, or else in `tokenizer_config.json`.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let (own_file, config) = (folder.join("chat_template.jinja"), folder.join("tokenizer_config.json"));
        let config = if config.exists() { super::read_json(&config)? } else { serde_json::Value::Null };
        let source = match own_file.exists() {
            // Jinja reads every line's end as "\n".
            true => Some(super::read_text(&own_file)?.replace("\r\n", "\n")),
            false => config["chat_template"].as_str().map(str::to_owned),
        };
        let named = config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        let tokens = named
            .filter_map(|(name, token)| Some((name.clone(), token.as_str().or(token["content"].as_str())?.to_owned())));
        Ok(source.map(|source| Self { source, tokens: tokens.collect() }))
    }

    /// Renders as Hugging Face's `transformers` does, for which templates are written.
    pub fn render(&self, messages: &[(&str, &str)]) -> Result<String> {
        let failed = |error: minijinja::Error| Error::Input(format!("the chat template failed: {error}"));
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failed)?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });

        let message = |&(role, content): &(&str, &str)| {
            Value::from(BTreeMap::from(
                [("role", role), ("content", content)].map(|(key, text)| (key.to_owned(), Value::from(text))),
            ))
        };
        let mut context: BTreeMap<String, Value> =
            self.tokens.iter().map(|(name, token)| (name.clone(), token.as_str().into())).collect();
        context.insert("messages".into(), messages.iter().map(message).collect::<Vec<_>>().into());
        context.insert("add_generation_prompt".into(), true.into());
        environment.render_str(&self.source, context).map_err(failed)
    }
}
