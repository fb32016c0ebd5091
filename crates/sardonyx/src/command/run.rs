//! `sardonyx run`: one run, from files to files or to the terminal.

use std::path::PathBuf;

use super::{SessionArguments, device_name, files, inputs, remark, say};
use crate::{DType, Device, Item, Result, Tensor};

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    session: SessionArguments,
    #[command(flatten)]
    inputs: inputs::Files,
    /// The folder that gets a NAME.npy for each output. Without it, the outputs are printed.
    #[arg(long, short, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

pub(super) fn main(arguments: &Arguments, text: &mut String) -> Result<()> {
    let session = arguments.session.open(Device::Auto)?;
    let values = super::first_run(&session, &inputs::on_host(&session, &arguments.inputs.read(session.inputs())?))?;
    remark(format_args!("ran on {}", device_name(&session)));

    let mut outputs = Vec::new();
    for (port, value) in session.outputs().iter().zip(values) {
        let named = match value {
            Item::None => Vec::new(),
            Item::Tensor(data) => vec![(port.name.clone(), data)],
            Item::Sequence(items) => (0..).map(|index| format!("{}[{index}]", port.name)).zip(items).collect(),
        };
        for (name, data) in named {
            outputs.push((name, data.to_host()?));
        }
    }
    if let Some(folder) = &arguments.output {
        files::write_all(folder, &outputs)?;
    }
    for (name, tensor) in &outputs {
        let values = if arguments.output.is_some() { String::new() } else { format!(" = {}", first_values(tensor)?) };
        say!(text, "{}{values}", super::title(name, tensor));
    }
    Ok(())
}

fn first_values(tensor: &Tensor) -> Result<String> {
    const SHOWN: usize = 16;
    let (dtype, count) = (tensor.dtype(), tensor.count().min(SHOWN));
    let first = Tensor::from_storage(dtype, &[count], tensor.bytes()[..dtype.bytes(count)].to_vec())?;
    let integer = |value: i64| match dtype {
        DType::Bool => (value != 0).to_string(),
        DType::U64 => (value as u64).to_string(),
        _ => value.to_string(),
    };
    let float = |value: f64| if dtype == DType::F64 { format!("{value:?}") } else { format!("{:?}", value as f32) };
    let words: Vec<_> = match first.integers().filter(|_| !dtype.is_coded()) {
        Some(values) => values.into_iter().map(integer).collect(),
        None => first.floats().into_iter().map(float).collect(),
    };
    Ok(format!("[{}{}]", words.join(", "), if tensor.count() > SHOWN { ", ..." } else { "" }))
}
