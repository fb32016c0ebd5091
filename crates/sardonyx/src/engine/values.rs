//! The values that go into a run, come out of it, and pass between its segments.

use std::cell::RefCell;
use std::sync::Arc;

use sardonyx_cuda::{DeviceTensor, Input};
use sardonyx_ir::{DType, Result, Tensor, bail};
use sardonyx_onnx::Item;

/// A tensor, wherever it lies.
#[derive(Debug, Clone)]
pub enum Data {
    /// In the host's memory.
    Host(Tensor),
    /// In a GPU's memory.
    Device(DeviceTensor),
}

/// An input or output of a model: a tensor, a sequence of them, or nothing.
pub type Value = Item<Data>;

/// Where an output of a run goes.
#[derive(Debug, Clone)]
pub enum Destination {
    /// Nowhere: it is not computed.
    Skip,
    /// To a new tensor on the host.
    Host,
    /// To a new tensor on the session's GPU.
    Device,
    /// Into this buffer, which must have the output's type and shape. It may be that of an input.
    Into(DeviceTensor),
    /// To one of the other destinations, which is asked for once the output's sizes are known.
    Supplied(Supplier),
}

/// Chooses `Host`, `Device` or `Into` for the output of this position, type and shape.
#[derive(Clone)]
#[allow(clippy::type_complexity, reason = "this is its name")]
pub struct Supplier(pub Arc<dyn Fn(usize, DType, &[usize]) -> Result<Destination> + Send + Sync>);

impl std::fmt::Debug for Supplier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Supplier")
    }
}

impl Data {
    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        match self {
            Self::Host(tensor) => tensor.dtype(),
            Self::Device(tensor) => tensor.dtype(),
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Host(tensor) => tensor.shape(),
            Self::Device(tensor) => tensor.shape(),
        }
    }

    /// The tensor on the host, to which it is copied if it is on a GPU.
    pub fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Host(tensor) => Ok(tensor.clone()),
            Self::Device(tensor) => tensor.download(),
        }
    }

    pub(super) fn as_input(&self) -> Input<'_> {
        match self {
            Self::Host(tensor) => Input::Host(tensor),
            Self::Device(tensor) => Input::Device(tensor),
        }
    }
}

/// The inputs of a segment.
pub(super) type Registers<'a> = super::List<Register<'a>>;

pub(super) enum Register<'a> {
    Given(&'a Data),
    Made(Data),
    /// What a loop has gathered so far. The layers are joined along their first axis when a segment reads them.
    Pile(Vec<Data>),
    /// A sequence that plans don't know tensor by tensor.
    List(Vec<Arc<Data>>),
    /// What random operators start from. Most segments never read it, so it is no tensor until one does.
    Draw(u64),
}

impl Register<'_> {
    pub fn pile(below: Option<Self>, top: &Data) -> Result<Self> {
        let mut layers = match below {
            None => Vec::new(),
            Some(Self::Pile(layers)) => layers,
            Some(_) => bail!(Internal, "a scan output was read before its loop ended"),
        };
        layers.push(top.clone());
        Ok(Self::Pile(layers))
    }

    /// The tensor, if it has been made.
    pub fn data(&self) -> Option<&Data> {
        match self {
            Self::Given(data) => Some(data),
            Self::Made(data) => Some(data),
            Self::Pile(_) | Self::List(_) | Self::Draw(_) => None,
        }
    }

    pub fn to_host(&self) -> Result<Tensor> {
        match self {
            Self::Given(data) => data.to_host(),
            Self::Made(data) => data.to_host(),
            Self::Pile(layers) => join_on_host(layers),
            Self::List(_) => bail!(Internal, "a list is taken for a tensor"),
            Self::Draw(number) => Ok(Tensor::scalar(*number)),
        }
    }
}

/// A segment's inputs as the host reads them. Each is fetched once, however many probes of how many plans ask for it.
pub(super) struct HostCopies<'r, 'a> {
    inputs: &'r [Register<'a>],
    fetched: RefCell<Vec<(usize, Tensor)>>,
}

impl<'r, 'a> HostCopies<'r, 'a> {
    pub fn of(inputs: &'r [Register<'a>]) -> Self {
        Self { inputs, fetched: RefCell::default() }
    }

    pub fn get(&self, number: usize) -> Result<Tensor> {
        let Some(Data::Device(on_device)) = self.inputs[number].data() else { return self.inputs[number].to_host() };
        let mut fetched = self.fetched.borrow_mut();
        if let Some((_, tensor)) = fetched.iter().find(|(known, _)| *known == number) {
            return Ok(tensor.clone());
        }
        let tensor = on_device.download()?;
        fetched.push((number, tensor.clone()));
        Ok(tensor)
    }

    /// The inputs with these numbers, with a placeholder for the others.
    pub fn only(&self, reads: &[usize]) -> Result<Vec<Tensor>> {
        let mut tensors = vec![Tensor::scalar(false); self.inputs.len()];
        for &number in reads {
            tensors[number] = self.get(number)?;
        }
        Ok(tensors)
    }
}

/// The type and shape of a pile.
pub(super) fn joined(layers: &[Data]) -> Result<(DType, Vec<usize>)> {
    let Some(first) = layers.first() else { bail!(Internal, "a value is read after it was handed on") };
    let height = layers.iter().map(|layer| layer.shape()[0]).sum();
    Ok((first.dtype(), [&[height], &first.shape()[1..]].concat()))
}

fn join_on_host(layers: &[Data]) -> Result<Tensor> {
    let (dtype, shape) = joined(layers)?;
    let layers = layers.iter().map(Data::to_host).collect::<Result<Vec<_>>>()?;
    if dtype.bits() < 8 {
        let elements: Vec<i64> = layers.iter().filter_map(Tensor::integers).flatten().collect();
        return Tensor::from_integers(dtype, &shape, &elements);
    }
    Tensor::from_storage(dtype, &shape, layers.iter().map(Tensor::bytes).collect::<Vec<_>>().concat())
}
