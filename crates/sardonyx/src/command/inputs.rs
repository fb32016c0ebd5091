//! The inputs of a subcommand: read from files, and bound to a session.

use std::path::Path;

use sardonyx_ir::{bail, ensure};

use super::files;
use crate::{Binding, Data, Destination, DeviceTensor, Item, Port, Result, Session, Tensor, Value};

/// A tensor for each of a model's inputs, where there is one.
pub(super) type Inputs = Vec<Option<Tensor>>;

#[derive(clap::Args)]
pub(super) struct Files {
    /// An input's file: .npy, .npz, .safetensors, .pb or .json. Without NAME=, the names in the file count.
    #[arg(long, short, value_name = "[NAME=]FILE")]
    input: Vec<String>,
}

impl Files {
    pub fn read(&self, ports: &[Port]) -> Result<Inputs> {
        let mut inputs = vec![None; ports.len()];
        for argument in &self.input {
            for (index, tensor) in read_argument(argument, ports)? {
                ensure!(inputs[index].replace(tensor).is_none(), Input, "input {:?} is given twice", ports[index].name);
            }
        }
        Ok(inputs)
    }
}

fn read_argument(argument: &str, ports: &[Port]) -> Result<Vec<(usize, Tensor)>> {
    let find = |name: &str| ports.iter().position(|port| port.name == name);
    // Both a name and a path may hold an equals sign.
    let named = argument.rmatch_indices('=').find_map(|(at, _)| Some((find(&argument[..at])?, &argument[at + 1..])));
    if let (None, Some((name, _))) = (named, argument.split_once('='))
        && !Path::new(argument).exists()
    {
        return Err(crate::session::unknown("input", name, ports));
    }
    let required: Vec<_> = (0..ports.len()).filter(|&index| ports[index].default.is_none()).collect();
    let only = if let [only] = required[..] { Some(only) } else { None };
    let (path, default) = named.map_or((argument, only), |(index, path)| (path, Some(index)));
    let expected = |name: Option<&str>| ports[name.and_then(find).or(default)?].dtype;
    let mut tensors = files::read(Path::new(path), &expected)?;

    if let Some((index, _)) = named {
        let (wanted, names) = (&ports[index].name, tensors.iter().flat_map(|(name, _)| name));
        let found = tensors.iter().position(|(name, _)| name.as_ref() == Some(wanted) || tensors.len() == 1);
        let Some(found) = found else { bail!(Input, "{path} has no {wanted:?}, but {:?}", names.collect::<Vec<_>>()) };
        return Ok(vec![(index, tensors.swap_remove(found).1)]);
    }
    let default = default.filter(|_| tensors.len() == 1);
    let place = |(name, tensor): (Option<String>, _)| match (name.as_deref().and_then(find).or(default), name) {
        (Some(index), _) => Ok((index, tensor)),
        (None, Some(name)) => Err(crate::session::unknown("input", &name, ports).at(path)),
        (None, None) => bail!(Input, "{path} names no input, so write --input NAME={path}"),
    };
    tensors.into_iter().map(place).collect()
}

/// The names and tensors of the inputs that have one.
pub(super) fn given<'a>(ports: &'a [Port], inputs: &'a Inputs) -> impl Iterator<Item = (&'a String, &'a Tensor)> {
    ports.iter().zip(inputs).filter_map(|(port, input)| Some((&port.name, input.as_ref()?)))
}

pub(super) fn values(inputs: &Inputs) -> Vec<Value> {
    inputs.iter().map(|input| input.clone().map_or(Item::None, |tensor| Item::Tensor(Data::Host(tensor)))).collect()
}

/// Binds the inputs, and asks for every output on the host.
pub(super) fn on_host(session: &Session, inputs: &Inputs) -> Binding {
    Binding { inputs: values(inputs), outputs: vec![Destination::Host; session.outputs().len()] }
}

/// Like [`on_host`], but with the inputs and the buffers for the outputs on the session's GPU, which takes a run.
pub(super) fn on_device(session: &Session, inputs: &Inputs) -> Result<Binding> {
    let mut binding = on_host(session, inputs);
    let Some(gpu) = session.gpu() else { return Ok(binding) };
    for value in &mut binding.inputs {
        if let Item::Tensor(Data::Host(tensor)) = value {
            *value = Item::Tensor(Data::Device(DeviceTensor::upload(gpu, tensor)?));
        }
    }
    binding.outputs.fill(Destination::Device);
    for (value, destination) in super::first_run(session, &binding)?.into_iter().zip(&mut binding.outputs) {
        if let Item::Tensor(Data::Device(buffer)) = value {
            *destination = Destination::Into(buffer);
        }
    }
    Ok(binding)
}
