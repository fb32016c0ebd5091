//! `sardonyx generate`: prints a language model's text as it comes.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use super::{device_name, parse_device, remark};
use crate::{Device, Error, Generator, Options, Result, Sampling};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The folder that ONNX Runtime GenAI's model builder wrote.
    folder: PathBuf,
    /// The user's message, or without a chat template the text to continue.
    #[arg(long)]
    prompt: String,
    /// The system message.
    #[arg(long, conflicts_with = "raw")]
    system: Option<String>,
    /// Continues the prompt as it is, even if there is a chat template.
    #[arg(long)]
    raw: bool,
    /// The most tokens to generate.
    #[arg(long, default_value_t = Sampling::default().max_tokens)]
    max_tokens: usize,
    /// With 0, the likeliest token is taken each time.
    #[arg(long, default_value_t = Sampling::default().temperature)]
    temperature: f32,
    /// How many of the likeliest tokens may be drawn, or 0 for all.
    #[arg(long, default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Draws only from the fewest tokens whose probabilities add up to this.
    #[arg(long, default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// The same seed gives the same text.
    #[arg(long, default_value_t = Sampling::default().seed)]
    seed: u64,
    /// The number of a token that ends the text, besides the model's own. May be repeated.
    #[arg(long = "stop-token", value_name = "ID")]
    stop_tokens: Vec<u32>,
    /// cpu, cuda or cuda:N. By default the GPU is used if there is one.
    #[arg(long, value_parser = parse_device)]
    device: Option<Device>,
}

pub(super) fn main(arguments: Arguments) -> Result<()> {
    let Arguments { folder, prompt, system, raw, max_tokens, temperature, top_k, top_p, seed, stop_tokens, device } =
        arguments;
    let generator = Generator::open(folder, &Options { device: device.unwrap_or_default(), ..Options::default() })?;
    if let Some(warning) = generator.session().warning() {
        remark(format_args!("warning: {warning}"));
    }
    let prompt = if system.is_some() || generator.has_chat_template() && !raw {
        let messages = system.iter().map(|text| ("system", &text[..])).chain([("user", &prompt[..])]);
        generator.encode_chat(&messages.collect::<Vec<_>>())?
    } else {
        generator.encode(&prompt)?
    };
    let mut tokens =
        generator.generate(&prompt, &Sampling { max_tokens, temperature, top_k, top_p, seed, stop_tokens })?;
    for text in tokens.by_ref().map(|token| Ok(token?.text)).chain([Ok::<_, Error>("\n".to_owned())]) {
        let mut out = std::io::stdout();
        match out.write_all(text?.as_bytes()).and_then(|()| out.flush()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            printed => printed.map_err(|error| Error::Io(format!("cannot print: {error}")))?,
        }
    }
    let timing = tokens.timing();
    let speed =
        timing.tokens_per_second().map(|speed| format!(", then {} at {speed:.1} tokens/s", timing.later_tokens));
    remark(format_args!(
        "{} prompt tokens on {}: the first token after {:.3} s{}",
        prompt.len(),
        device_name(generator.session()),
        timing.first_token.as_secs_f64(),
        speed.unwrap_or_default()
    ));
    Ok(())
}
