//! Spells If, Loop, Scan and SequenceMap out as branches and jumps.

use sardonyx_ir::{DType, Dim, Error, Expr, Result, Tensor, bail, ensure};

use super::{Flattener, Site, Slots};
use crate::attribute::{Attribute, FromAttribute};
use crate::code::{Call, Slot, Step};
use crate::node::Operator::{Any, One};
use crate::node::{Item, Node, Operator};
use crate::ops::axes::{at, flip, move_axis};
use crate::ops::sequence::insert;
use crate::port::Port;
use crate::proto::{GraphProto, ValueInfoProto};

/// A loop's slots that a trip reads, and that the end of a trip writes.
struct Trip {
    number: Option<Slot>,
    carried: Slots,
}

/// How Scan walks one of its inputs or outputs.
#[derive(Clone, Copy, Default)]
struct Walk {
    axis: i64,
    backward: bool,
}

/// A scan output, which gathers one value from each trip along a new axis.
type Pile<'a> = (&'a ValueInfoProto, Walk);

/// Appends the body of a loop, and gives the slots of its results.
type Body<'a, 'm, Inputs> = &'a mut dyn FnMut(&mut Flattener<'m>, &Inputs) -> Result<Slots>;

const COPY: Operator = Any(|node| Ok(node.item(0)));

impl<'m> Flattener<'m> {
    pub(super) fn branches(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        site.allow(&["then_branch", "else_branch"])?;
        let outputs: Slots = site.node.output.iter().map(|_| Some(self.code.slot())).collect();
        let test = One(|node| Ok(truth(node, node.int(node.input(0)?)? != 0))).into();
        let branch = self.emit(site, Step::Branch { test, otherwise: 0 }, &site.inputs, &[]);
        self.branch(site, "then_branch", &outputs)?;
        let jump = self.emit(site, Step::Jump(0), &[], &[]);
        self.code.land(branch);
        self.branch(site, "else_branch", &outputs)?;
        self.code.land(jump);
        Ok(outputs)
    }

    fn branch(&mut self, site: &Site<'m, '_>, name: &str, outputs: &[Option<Slot>]) -> Result<()> {
        let results = self.graph(site.subgraph(name)?, site.scope.inner()?, &[])?;
        ensure!(results.len() == outputs.len(), Model, "{name} has {} outputs, not {}", results.len(), outputs.len());
        for (result, &output) in results.into_iter().zip(outputs) {
            self.emit(site, Step::Call(COPY.into()), &[result], &[output]);
        }
        Ok(())
    }

    pub(super) fn repeat(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        site.allow(&["body"])?;
        let graph = site.subgraph("body")?;
        let [limit, condition] = [0, 1].map(|number| site.inputs.get(number).copied().flatten());
        let limit = limit.and_then(|_| self.call(site, One(known_size).into(), &[limit]));
        let first = condition.unwrap_or_else(|| self.code.constant(Tensor::scalar(true)));
        let initial: Slots = [Some(first)].into_iter().chain(site.inputs.iter().skip(2).copied()).collect();
        let piles = site.piles(graph, initial.len())?;
        let outputs = self.trips(site, limit, condition.is_some(), &initial, &piles, &mut |this, trip| {
            this.graph(graph, site.scope.inner()?, &[&[trip.number], &trip.carried[..]].concat())
        })?;
        Ok(outputs[1..].to_vec())
    }

    pub(super) fn scan(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        let (graph, batched) = (site.subgraph("body")?, site.scope.opset("")? < 9);
        let inputs = site.inputs.get(usize::from(batched)..).unwrap_or_default();
        let scanned: i64 = self.attribute(site, "num_scan_inputs")?.unwrap_or(0);
        ensure!((1..=inputs.len() as i64).contains(&scanned), Model, "num_scan_inputs is {scanned}");
        let states = inputs.len() - scanned as usize;
        let piles = site.piles(graph, states)?;
        let directions = if batched { "directions" } else { "scan_input_directions" };
        let (reading, writing) = (["scan_input_axes", directions], ["scan_output_axes", "scan_output_directions"]);
        site.allow(&[&["body", "num_scan_inputs"][..], &reading, &writing].concat())?;
        let reads = self.walks(site, reading, scanned as usize)?;
        let walks = self.walks(site, writing, piles.len())?;
        let piles: Vec<_> = graph.output[states..].iter().zip(walks).collect();
        let mut scan = |this: &mut Self, inputs: &[Option<Slot>]| {
            this.walk(site, inputs, &reads, &piles, &mut |this, inputs| this.graph(graph, site.scope.inner()?, inputs))
        };
        if !batched {
            return scan(self, inputs);
        }
        ensure!(site.inputs[0].is_none(), Unsupported, "the input sequence_lens is not supported");
        self.walk(site, inputs, &vec![Walk::default(); inputs.len()], &site.piles(graph, 0)?, &mut scan)
    }

    /// A loop over the slices of the last of `inputs`, one for each of `reads`, that carries the others along.
    fn walk(
        &mut self,
        site: &Site<'m, '_>,
        inputs: &[Option<Slot>],
        reads: &[Walk],
        piles: &[Pile],
        body: Body<'_, 'm, [Option<Slot>]>,
    ) -> Result<Slots> {
        let (states, scanned) = inputs.split_at(inputs.len() - reads.len());
        let lined_up: Slots = scanned
            .iter()
            .zip(reads)
            .map(|(&input, walk)| self.call(site, walk.call(One(line_up)), &[input]))
            .collect();
        let limit = self.call(site, One(common_length).into(), &lined_up);
        self.trips(site, limit, false, states, piles, &mut |this, trip| {
            let slices = lined_up.iter().map(|&input| this.call(site, One(element).into(), &[input, trip.number]));
            let arguments: Slots = trip.carried.iter().copied().chain(slices).collect();
            body(this, &arguments)
        })
    }

    pub(super) fn map_sequences(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        site.allow(&["body"])?;
        let graph = site.subgraph("body")?;
        let limit = self.call(site, One(common_length).into(), &site.inputs);
        let empty = self.call(site, Any(|_| Ok(Item::Sequence(Vec::new()))).into(), &[]);
        let pick = One(|node| if let Item::Tensor(whole) = node.item(0) { Ok(whole) } else { element(node) });
        self.trips(site, limit, false, &vec![empty; graph.output.len()], &[], &mut |this, trip| {
            let arguments: Slots =
                site.inputs.iter().map(|&input| this.call(site, pick.into(), &[input, trip.number])).collect();
            let results = this.graph(graph, site.scope.inner()?, &arguments)?;
            Ok(trip
                .carried
                .iter()
                .zip(results)
                .map(|(&list, last)| this.call(site, Any(insert).into(), &[list, last]))
                .collect())
        })
    }

    /// Appends a loop of at most `limit` trips, which also stops, if it is `conditional`, once its first carried value
    /// is false. `body` gives the next carried values and then one value for each pile, as does the loop in the end.
    fn trips(
        &mut self,
        site: &Site<'m, '_>,
        limit: Option<Slot>,
        conditional: bool,
        initial: &[Option<Slot>],
        piles: &[Pile],
        body: Body<'_, 'm, Trip>,
    ) -> Result<Slots> {
        let number = self.call(site, One(|node| Ok(node.builder.integer(DType::I64, 0))).into(), &[]);
        let trip =
            Trip { number, carried: initial.iter().map(|&value| self.call(site, COPY.into(), &[value])).collect() };
        let piled: Slots = piles.iter().map(|_| self.call(site, COPY.into(), &[])).collect();
        let tested = [number, limit, if conditional { trip.carried[0] } else { None }];
        let head = self.emit(site, Step::Branch { test: One(goes_on).into(), otherwise: 0 }, &tested, &[]);
        let mut results = body(self, &trip)?;
        for result in results.iter_mut().skip(initial.len()) {
            *result = self.call(site, One(|node| Ok(node.input(0)?.unsqueeze(0))).into(), &[*result]);
        }
        let next = self.call(site, One(|node| Ok(node.input(0)? + Dim::ONE)).into(), &[number]);
        let (inputs, outputs) = ([&[next], &results[..]].concat(), [&[number], &trip.carried[..], &piled[..]].concat());
        self.emit(site, Step::Repeat { head, carried: 1 + initial.len() }, &inputs, &outputs);
        self.code.land(head);

        let mut outputs = trip.carried;
        for (slot, (declared, walk)) in piled.into_iter().zip(piles) {
            let mut call = walk.call(One(finish_pile));
            call.attributes.extend(empty_pile(declared).map(|empty| ("empty".into(), Attribute::Tensor(empty))));
            outputs.push(self.call(site, call, &[slot]));
        }
        Ok(outputs)
    }

    fn attribute<T: for<'a> FromAttribute<'a>>(&self, site: &Site, name: &str) -> Result<Option<T>> {
        let Some((_, proto)) = site.attributes.iter().find(|attribute| attribute.0 == name) else { return Ok(None) };
        self.decoder.attribute(proto)?.read(name).map(Some)
    }

    fn walks(&self, site: &Site, [axes, directions]: [&str; 2], count: usize) -> Result<Vec<Walk>> {
        let list = |name: &str| {
            let values = self.attribute(site, name)?.unwrap_or_else(|| vec![0i64; count]);
            ensure!(values.len() == count, Model, "{name} has {} entries, not {count}", values.len());
            Ok(values)
        };
        Ok(list(axes)?
            .into_iter()
            .zip(list(directions)?)
            .map(|(axis, way)| Walk { axis, backward: way != 0 })
            .collect())
    }
}

impl<'m> Site<'m, '_> {
    fn allow(&self, names: &[&str]) -> Result<()> {
        match self.attributes.iter().find(|(name, _)| !names.contains(name) && !name.starts_with("__")) {
            Some((name, _)) => bail!(Unsupported, "the attribute {name:?} is not supported"),
            None => Ok(()),
        }
    }

    pub(super) fn subgraph(&self, name: &str) -> Result<&'m GraphProto> {
        let found = self.attributes.iter().find(|attribute| attribute.0 == name);
        found
            .and_then(|(_, proto)| proto.g.as_deref())
            .ok_or_else(|| Error::Model(format!("the subgraph {name:?} is missing")))
    }

    /// The outputs of a loop's body after the `carried` ones.
    fn piles(&self, body: &'m GraphProto, carried: usize) -> Result<Vec<Pile<'m>>> {
        let count = body.output.len();
        ensure!(count >= carried, Model, "the body has {count} outputs, but needs at least {carried}");
        Ok(body.output[carried..].iter().map(|output| (output, Walk::default())).collect())
    }
}

impl Walk {
    fn call(self, operator: Operator) -> Call {
        let attributes = [("axis", self.axis), ("backward", self.backward.into())];
        Call {
            attributes: attributes.map(|(name, value)| (name.into(), Attribute::Int(value))).into(),
            ..operator.into()
        }
    }
}

/// What a loop of no trips gives for a pile of values declared so.
fn empty_pile(declared: &ValueInfoProto) -> Option<Tensor> {
    let port = Port::new(declared).ok()?;
    Tensor::from_storage(port.dtype?, &[vec![0], port.guess_shape(0).unwrap_or_default()].concat(), []).ok()
}

fn truth<'g>(node: &Node<'g>, holds: bool) -> Expr<'g> {
    node.builder.integer(DType::Bool, i64::from(holds))
}

/// An integer that is read once, so that each trip need not.
fn known_size<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    Ok(node.builder.integer(DType::I64, node.dim(node.input(0)?)?))
}

fn goes_on<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    if let Some(limit) = node.optional(1)
        && !node.sizes.less(node.dim(node.input(0)?)?, node.dim(limit)?)
    {
        return Ok(truth(node, false));
    }
    Ok(truth(node, node.optional(2).map(|condition| node.int(condition)).transpose()? != Some(0)))
}

/// The length of the inputs that are sequences or, if there are none, of every input's first axis.
fn common_length<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let sequences = (0..node.items().len()).filter_map(|number| node.sequence(number).ok());
    let mut lengths: Vec<Dim> = sequences.map(|sequence| sequence.length()).collect();
    if lengths.is_empty() {
        lengths = node.variadic()?.iter().filter_map(|input| input.shape().first().copied()).collect();
    }
    let agree = !lengths.is_empty() && lengths.iter().all(|&length| node.sizes.equal(length, lengths[0]));
    ensure!(agree, Input, "its inputs have the lengths {:?}, which must be equal", node.sizes.hint_shape(&lengths));
    Ok(node.builder.integer(DType::I64, lengths[0]))
}

/// A trip's element of a sequence, or its slice of a tensor's first axis.
fn element<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let number = node.dim(node.input(1)?)?;
    let Ok(sequence) = node.sequence(0) else { return Ok(at(node.input(0)?, 0, number)) };
    ensure!(node.sizes.less(number, sequence.length()), Input, "the sequence is too short");
    sequence.at(number)
}

/// A view whose first axis runs as Scan walks the input.
fn line_up<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let x = node.input(0)?;
    directed(node, move_axis(x, node.axis(node.required_attribute("axis")?, x.rank())?, 0))
}

fn finish_pile<'g>(node: &Node<'g>) -> Result<Expr<'g>> {
    let empty = node.optional_attribute("empty")?.map(|empty| node.builder.constant(empty));
    let Some(pile) = node.optional(0).or(empty) else {
        bail!(Input, "it makes no trips, and its body doesn't declare the type of an output")
    };
    Ok(move_axis(directed(node, pile)?, 0, node.axis(node.required_attribute("axis")?, pile.rank())?))
}

fn directed<'g>(node: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    Ok(if node.required_attribute("backward")? { flip(x, 0) } else { x })
}
