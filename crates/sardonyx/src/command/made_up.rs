//! Inputs for the subcommands that can do without real ones, made up from the model's own description.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use sardonyx_ir::{bail, ensure};

use super::inputs::{Files, Inputs};
use super::remark;
use crate::{Port, Result, Size, Tensor};

#[derive(clap::Args)]
pub(super) struct FilesOrMadeUp {
    #[command(flatten)]
    files: Files,
    /// The size of a named dimension, for the inputs that are made up. Sizes that are not given are 1.
    #[arg(long, value_name = "NAME=SIZE", value_parser = parse_size)]
    dim: Vec<(String, usize)>,
    /// The whole shape of an input that is made up, such as pixels=1,3,224,224.
    #[arg(long, value_name = "INPUT=SIZES", value_parser = parse_shape)]
    shape: Vec<(String, Vec<usize>)>,
}

fn parse_size(text: &str) -> Result<(String, usize), &'static str> {
    let parsed = text.rsplit_once('=').and_then(|(name, size)| Some((name.to_owned(), size.parse().ok()?)));
    parsed.ok_or("use a name and a whole number, such as batch=8")
}

fn parse_shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    let sizes = |sizes: &str| sizes.split_terminator(',').map(|size| size.trim().parse().ok()).collect::<Option<_>>();
    let parsed = text.rsplit_once('=').and_then(|(name, shape)| Some((name.to_owned(), sizes(shape)?)));
    parsed.ok_or("use an input's name and whole numbers, such as pixels=1,3,224,224")
}

impl FilesOrMadeUp {
    pub fn get(&self, ports: &[Port]) -> Result<Inputs> {
        let mut inputs = self.files.read(ports)?;
        for (name, shape) in &self.shape {
            let index = ports.iter().position(|port| port.name == *name);
            let index = index.ok_or_else(|| crate::session::unknown("input", name, ports))?;
            let earlier = inputs[index].replace(make_up(&ports[index], shape)?);
            ensure!(earlier.is_none(), Input, "input {name:?} is given twice");
        }
        let mut sizes = NamedSizes { known: self.known_sizes(ports, &inputs)?, open: BTreeSet::new() };
        for (port, input) in ports.iter().zip(&mut inputs) {
            if input.is_none() && port.default.is_none() && !port.optional {
                *input = Some(make_up(port, &sizes.shape(port)?)?);
            }
        }
        if !sizes.open.is_empty() {
            let open = Vec::from_iter(sizes.open).join(", ");
            remark(format_args!("note: these sizes are 1, since no --dim or --shape gives them: {open}"));
        }
        Ok(inputs)
    }

    /// The sizes of named dimensions in the inputs that are given, and in `--dim`.
    fn known_sizes<'a>(&'a self, ports: &'a [Port], inputs: &Inputs) -> Result<FxHashMap<&'a str, usize>> {
        let names: BTreeSet<_> = ports.iter().flat_map(|port| port.shape.iter().flatten()).filter_map(name).collect();
        let mut sizes = FxHashMap::default();
        for (port, tensor) in ports.iter().zip(inputs) {
            let pairs = port.shape.iter().flatten().zip(tensor.iter().flat_map(Tensor::shape));
            sizes.extend(pairs.filter_map(|(size, &given)| Some((name(size)?, given))));
        }
        for (name, size) in &self.dim {
            ensure!(names.contains(name.as_str()), Input, "no input has a dimension {name:?}; they have {names:?}");
            sizes.insert(name.as_str(), *size);
        }
        Ok(sizes)
    }
}

fn name(size: &Size) -> Option<&str> {
    if let Size::Named(name) = size { Some(name) } else { None }
}

struct NamedSizes<'a> {
    known: FxHashMap<&'a str, usize>,
    /// The sizes that were asked for and are not known.
    open: BTreeSet<String>,
}

impl NamedSizes<'_> {
    fn shape(&mut self, port: &Port) -> Result<Vec<usize>> {
        let Some(shape) = &port.shape else { bail!(Input, "input {:?} has no stated rank: use --shape", port.name) };
        let size = |(axis, size): (usize, &Size)| match size {
            Size::Fixed(fixed) => *fixed,
            Size::Named(name) => self.size(name),
            _ => self.assume(format!("axis {axis} of {:?}", port.name)),
        };
        Ok(shape.iter().enumerate().map(size).collect())
    }

    /// Exporters name a sum of dimensions by its formula, such as `past_sequence_length + 1`.
    fn size(&mut self, name: &str) -> usize {
        match self.known.get(name) {
            Some(&size) => size,
            None if name.contains('+') => {
                let term = |term: &str| term.parse().unwrap_or_else(|_| self.size(term));
                name.split('+').map(str::trim).map(term).fold(0, usize::saturating_add)
            }
            None => self.assume(format!("{name:?}")),
        }
    }

    fn assume(&mut self, what: String) -> usize {
        self.open.insert(what);
        1
    }
}

/// Floats are spread over [0, 1). Integers are 1, which is a valid token, mask and length for most models.
fn make_up(port: &Port, shape: &[usize]) -> Result<Tensor> {
    let name = &port.name;
    let (false, Some(dtype)) = (port.sequence, port.dtype) else {
        bail!(Input, "input {name:?} is no tensor of a stated type, so it cannot be made up");
    };
    let count = Tensor::checked_count(shape)?;
    ensure!(count <= 1 << 31, Input, "input {name:?} would be {shape:?}, past the 2^31 elements that are made up");
    if !dtype.is_float() {
        return Tensor::from_integers(dtype, shape, &vec![1; count]);
    }
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let values: Vec<_> = (1..=count).map(|index| (index as f64 * GOLDEN_RATIO).fract()).collect();
    crate::unpacked::from_floats(dtype, shape, &values)
}
