//! The inputs of a subcommand: read from files, or made up from the model's own description.

use std::path::Path;

use sardonyx_ir::{bail, ensure};

use super::files;
use crate::{Binding, Data, Destination, DeviceTensor, Item, Port, Result, Session, Size, Tensor, Value};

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

/// Inputs for the subcommands that can do without real ones.
#[derive(clap::Args)]
pub(super) struct FilesOrMadeUp {
    #[command(flatten)]
    files: Files,
    /// The size of a named dimension, for the inputs that are made up. Sizes that are not given are 1.
    #[arg(long, value_name = "NAME=SIZE", value_parser = parse_size)]
    dim: Vec<(String, usize)>,
}

fn parse_size(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.to_owned(), size.parse().ok()?)));
    parsed.ok_or("use a name and a whole number, such as batch=8")
}

impl FilesOrMadeUp {
    pub fn get(&self, ports: &[Port]) -> Result<Inputs> {
        let mut known: Vec<_> = ports.iter().flat_map(|port| port.shape.iter().flatten()).filter_map(name).collect();
        known.sort_unstable();
        known.dedup();
        for (name, _) in &self.dim {
            ensure!(known.contains(&name.as_str()), Input, "no input has a dimension {name:?}; they have {known:?}");
        }
        let mut inputs = self.files.read(ports)?;
        let mut sizes = Vec::new();
        for (port, tensor) in ports.iter().zip(&inputs) {
            let pairs = port.shape.iter().flatten().zip(tensor.iter().flat_map(Tensor::shape));
            sizes.extend(pairs.filter_map(|(size, &given)| Some((name(size)?, given))));
        }
        sizes.extend(self.dim.iter().map(|(name, size)| (name.as_str(), *size)));
        for (port, input) in ports.iter().zip(&mut inputs) {
            if input.is_none() && port.default.is_none() && !port.optional {
                *input = Some(make_up(port, &sizes)?);
            }
        }
        Ok(inputs)
    }
}

fn name(size: &Size) -> Option<&str> {
    if let Size::Named(name) = size { Some(name) } else { None }
}

/// Floats are spread over [0, 1). Integers are 1, which is a valid token, mask and length for most models.
fn make_up(port: &Port, sizes: &[(&str, usize)]) -> Result<Tensor> {
    let (false, Some(dtype), Some(shape)) = (port.sequence, port.dtype, &port.shape) else {
        bail!(Input, "input {:?} is no tensor of a stated type and rank, so it cannot be made up", port.name);
    };
    let size = |size: &Size| match size {
        Size::Fixed(fixed) => *fixed,
        _ => sizes.iter().rfind(|(known, _)| Some(*known) == name(size)).map_or(1, |(_, given)| *given),
    };
    let shape: Vec<_> = shape.iter().map(size).collect();
    let count = Tensor::checked_count(&shape)?;
    ensure!(
        count <= 1 << 31,
        Input,
        "input {:?} would be {shape:?}, past the 2^31 elements that are made up",
        port.name
    );
    if !dtype.is_float() {
        return Tensor::from_integers(dtype, &shape, &vec![1; count]);
    }
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let values: Vec<_> = (1..=count).map(|index| (index as f64 * GOLDEN_RATIO).fract()).collect();
    crate::unpacked::from_floats(dtype, &shape, &values)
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
