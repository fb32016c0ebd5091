//! Runs a decoder over a sequence of tokens, carrying its caches and states from each run to the next.

use std::path::Path;
use std::sync::Arc;

use prost::Message;
use sardonyx_ir::{bail, ensure};
use sardonyx_onnx::proto::{GraphProto, ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto};

use super::Sampling;
use super::config::Config;
use crate::{
    Binding, DType, Data, Destination, DeviceTensor, Error, Item, Options, Port, Result, Session, Size, Tensor, Value,
};

/// How many tokens of a prompt one run takes, which bounds the working memory.
const CHUNK: usize = 512;

/// The input and the output of the node that is added to the model.
const SETTINGS: &str = "sardonyx.settings";
const TOKEN: &str = "sardonyx.token";

/// A model that chooses its next token itself, and the positions of its inputs and outputs.
pub(super) struct Decoder {
    pub session: Session,
    pub config: Config,
    tokens: usize,
    mask: Option<usize>,
    positions: Option<usize>,
    settings: usize,
    token: usize,
    /// Each input that is carried over, with the output that it comes from.
    states: Vec<(usize, usize)>,
}

impl Decoder {
    pub fn open(folder: &Path, config: Config, options: &Options) -> Result<Self> {
        let path = folder.join(&config.file);
        // Protobuf merges a message into the one that it is appended to.
        let mut bytes = super::read(&path)?;
        bytes.extend(choosing(config.name("outputs", "logits")).encode_to_vec());
        let options = Options { external_data: path.parent().map(Path::to_owned), ..options.clone() };
        let session = Session::from_bytes(bytes, &options).map_err(|error| error.at(path.display()))?;

        let input = |role: &str| session.input_index(config.name("inputs", role));
        let (tokens, mask, positions) = (input("input_ids")?, input("attention_mask").ok(), input("position_ids").ok());
        let settings = session.input_index(SETTINGS)?;
        let known = [Some(tokens), mask, positions, Some(settings)];
        let mut states = Vec::new();
        for (number, Port { name, default, .. }) in session.inputs().iter().enumerate() {
            let rest = name.strip_prefix("past_key_values.").or(name.strip_prefix("past."));
            match rest.and_then(|rest| session.output_index(&format!("present.{rest}")).ok()) {
                Some(output) => states.push((number, output)),
                None if known.contains(&Some(number)) || default.is_some() => {}
                None => bail!(Unsupported, "the generator has no value for the model's input {name:?}"),
            }
        }
        let token = session.output_index(TOKEN)?;
        Ok(Self { session, config, tokens, mask, positions, settings, token, states })
    }

    /// The type and shape of a state at the start of a text. A cache has `length` rows.
    fn state_kind(&self, port: &Port, length: usize) -> Result<(DType, Vec<usize>)> {
        let (Some(dtype), Some(sizes), name) = (port.dtype, &port.shape, &port.name) else {
            bail!(Unsupported, "the model does not declare the type and shape of {:?}", port.name)
        };
        let size = |(axis, size): (usize, &Size)| match (size, axis) {
            (&Size::Fixed(size), _) => Ok(size),
            (_, 0) => Ok(1),
            (_, 2) if is_cache(port) => Ok(length),
            (_, 3) if is_cache(port) => Ok(self.config.head_size),
            _ => bail!(Unsupported, "the generator cannot tell the size of axis {axis} of {name:?}"),
        };
        Ok((dtype, sizes.iter().enumerate().map(size).collect::<Result<_>>()?))
    }
}

/// Whether a state has a row for each token.
fn is_cache(port: &Port) -> bool {
    port.name.starts_with("past_key_values.")
        && matches!(port.shape.as_deref(), Some([_, _, rows, _]) if !matches!(rows, Size::Fixed(_)))
}

/// The part of a model that chooses a token from `logits`.
fn choosing(logits: &str) -> ModelProto {
    let (domain, port) = ("ai.sardonyx", |name: &str| ValueInfoProto { name: name.into(), ..Default::default() });
    let node = NodeProto {
        input: [logits, SETTINGS].map(String::from).into(),
        output: vec![TOKEN.into()],
        op_type: "ChooseToken".into(),
        domain: domain.into(),
        ..Default::default()
    };
    let graph =
        GraphProto { node: vec![node], input: vec![port(SETTINGS)], output: vec![port(TOKEN)], ..Default::default() };
    let opset_import = vec![OperatorSetIdProto { domain: domain.into(), version: 1 }];
    ModelProto { graph: Some(graph), opset_import, ..Default::default() }
}

/// One text's way through a decoder.
pub(super) struct Sequence {
    decoder: Arc<Decoder>,
    binding: Binding,
    length: usize,
    /// The length of caches that are updated in place. Otherwise they grow.
    capacity: Option<usize>,
    /// The temperature, `top_k` and `top_p`, unless the likeliest token is taken.
    limits: Option<[f32; 3]>,
    random: fastrand::Rng,
}

impl Sequence {
    /// Room for `most` tokens.
    pub fn new(decoder: Arc<Decoder>, most: usize, sampling: &Sampling) -> Result<Self> {
        let (session, config) = (&decoder.session, &decoder.config);
        let in_place = session.gpu().filter(|_| config.shares_caches && decoder.mask.is_some());
        let mut binding = session.binding();
        let ports = || decoder.states.iter().map(|&(input, _)| &session.inputs()[input]);
        let kinds: Vec<_> =
            ports().map(|port| decoder.state_kind(port, in_place.map_or(0, |_| most))).collect::<Result<_>>()?;
        let mut buffers =
            in_place.map(|gpu| DeviceTensor::uninit_together(gpu, &kinds)).transpose()?.into_iter().flatten();
        for ((&(input, output), (dtype, shape)), port) in decoder.states.iter().zip(&kinds).zip(ports()) {
            (binding.inputs[input], binding.outputs[output]) = match buffers.next() {
                Some(buffer) => {
                    if !is_cache(port) {
                        buffer.write(&zeros(*dtype, shape)?)?;
                    }
                    (Item::Tensor(Data::Device(buffer.clone())), Destination::Into(buffer))
                }
                None => (
                    host(zeros(*dtype, shape)?),
                    if session.gpu().is_some() { Destination::Device } else { Destination::Host },
                ),
            };
        }
        let &Sampling { temperature, top_k, top_p, seed, .. } = sampling;
        let top_k = if (1..config.vocabulary).contains(&top_k) { top_k as f32 } else { f32::INFINITY };
        let limits = (temperature > 0.0).then_some([temperature, top_k, top_p]);
        let (capacity, random) = (in_place.map(|_| most), fastrand::Rng::with_seed(seed));
        Ok(Self { decoder, binding, length: 0, capacity, limits, random })
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Adds one or more tokens, and chooses the next. Only the last token's run computes logits.
    pub fn extend(&mut self, tokens: &[u32], cancelled: &dyn Fn() -> bool) -> Result<u32> {
        let seed = f32::from_bits(self.random.u32(..f32::MAX.to_bits()));
        let settings = self.limits.map_or(vec![], |limits| [&limits[..], &[seed]].concat());
        self.binding.inputs[self.decoder.settings] = host(Tensor::new(&[settings.len()], settings)?);
        let (earlier, last) = tokens.split_at(tokens.len() - 1);
        if self.capacity.is_some() && !earlier.is_empty() {
            // Caches of fixed length let the last token's kernels compile beside the prompt's.
            self.bind(last, Destination::Host)?;
            let (decoder, binding) = (self.decoder.clone(), self.binding.clone());
            sardonyx_cuda::join(|| self.read(earlier, cancelled), || decoder.session.prepare(&binding)).0?;
        } else {
            self.read(earlier, cancelled)?;
        }
        match self.run(last, Destination::Host)? {
            Item::Tensor(Data::Host(token)) => Ok(token.values::<i64>()?[0] as u32),
            _ => bail!(Internal, "the model chose no token"),
        }
    }

    fn read(&mut self, tokens: &[u32], cancelled: &dyn Fn() -> bool) -> Result<()> {
        for chunk in tokens.chunks(CHUNK) {
            self.run(chunk, Destination::Skip)?;
            ensure!(!cancelled(), Cancelled, "the generation was cancelled");
        }
        Ok(())
    }

    fn run(&mut self, tokens: &[u32], token: Destination) -> Result<Value> {
        self.bind(tokens, token)?;
        let mut outputs = self.decoder.session.run_bound(&self.binding)?;
        for &(input, output) in self.decoder.states.iter().filter(|_| self.capacity.is_none()) {
            self.binding.inputs[input] = std::mem::take(&mut outputs[output]);
        }
        self.length += tokens.len();
        Ok(std::mem::take(&mut outputs[self.decoder.token]))
    }

    /// Sets the inputs for `tokens` to come next.
    fn bind(&mut self, tokens: &[u32], token: Destination) -> Result<()> {
        let (decoder, before, after) = (&*self.decoder, self.length, self.length + tokens.len());
        let mut give = |input: usize, shape: &[usize], values: Vec<i64>| {
            let tensor = match decoder.session.inputs()[input].dtype {
                None | Some(DType::I64) => Tensor::new(shape, values),
                Some(dtype) => Tensor::from_integers(dtype, shape, &values),
            };
            tensor.map(|tensor| self.binding.inputs[input] = host(tensor))
        };
        give(decoder.tokens, &[1, tokens.len()], tokens.iter().map(|&token| token.into()).collect())?;
        if let Some(mask) = decoder.mask {
            let (mut ones, length) = (vec![1; after], self.capacity.unwrap_or(after));
            ones.resize(length, 0);
            give(mask, &[1, length], ones)?;
        }
        if let Some(input) = decoder.positions {
            // A multimodal model has positions in time, height and width, which are the same for text.
            let is_multimodal = decoder.session.inputs()[input].shape.as_ref().is_some_and(|shape| shape.len() == 3);
            let (shape, positions) = ([3, 1, tokens.len()], Vec::from_iter(before as i64..after as i64));
            if is_multimodal { give(input, &shape, positions.repeat(3)) } else { give(input, &shape[1..], positions) }?;
        }
        self.binding.outputs[decoder.token] = token;
        Ok(())
    }
}

fn host(tensor: Tensor) -> Value {
    Item::Tensor(Data::Host(tensor))
}

fn zeros(dtype: DType, shape: &[usize]) -> Result<Tensor> {
    let bytes = bytemuck::try_zeroed_vec::<u8>(dtype.bytes(Tensor::checked_count(shape)?));
    Tensor::from_storage(
        dtype,
        shape,
        bytes.map_err(|()| Error::Memory(format!("there is no room for a state of {dtype}{shape:?}")))?,
    )
}
