//! Flattens a model's graphs into one list of instructions: functions are inlined, and control flow becomes jumps.

mod control;
mod flex;
mod order;
mod scope;

use rustc_hash::FxHashMap;
use sardonyx_ir::{Error, Origin, Result, Tensor, bail, ensure};

pub use self::scope::OPSETS;
use self::scope::{Scope, domain, unknown_opset};
use crate::attribute::Attribute;
use crate::code::{Call, Code, Instruction, Slot, Step};
use crate::limits::{check_nesting, check_nodes};
use crate::model::{Metadata, Model};
use crate::node::Operator;
use crate::port::Port;
use crate::proto::{AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto};
use crate::tensors::Decoder;

/// The operators of the standard domain that become constants and jumps instead of calls.
pub const BUILT_IN: &[&str] = &["Constant", "If", "Loop", "Scan", "SequenceMap"];

type Slots = Vec<Option<Slot>>;

/// A function's domain, name and overload.
type FunctionName<'m> = (&'m str, &'m str, &'m str);

struct Flattener<'m> {
    functions: FxHashMap<FunctionName<'m>, &'m FunctionProto>,
    decoder: Decoder,
    code: Code,
    unsupported: Vec<String>,
    nodes: usize,
}

/// A node with its names looked up.
struct Site<'m, 's> {
    node: &'m NodeProto,
    scope: &'s Scope<'m, 's>,
    inputs: Slots,
    attributes: Vec<(&'m str, &'m AttributeProto)>,
    origin: Origin,
}

pub(crate) fn flatten(proto: &ModelProto, decoder: Decoder, metadata: Metadata) -> Result<Model> {
    let Some(graph) = &proto.graph else { bail!(Model, "the file has no graph") };
    ensure!(!proto.opset_import.is_empty(), Model, "the model imports no opset; the file may be truncated");
    ensure!(!graph.output.is_empty(), Model, "the graph has no outputs");
    let functions = proto.functions.iter().map(|f| ((domain(&f.domain), &f.name[..], &f.overload[..]), f)).collect();
    let mut flattener = Flattener { functions, decoder, code: Code::default(), unsupported: Vec::new(), nodes: 0 };
    check_nodes(flattener.inlined_size(&graph.node, 0, &mut FxHashMap::default())?)?;

    let (mut inputs, outputs) = (flattener.ports("input", &graph.input)?, flattener.ports("output", &graph.output)?);
    let slots: Slots = inputs.iter().map(|_| Some(flattener.code.slot())).collect();
    let results = flattener.graph(graph, Scope::new(&proto.opset_import, FxHashMap::default(), 0)?, &slots)?;
    let Flattener { mut code, unsupported, .. } = flattener;
    code.push(Instruction { step: Step::Return, inputs: results, outputs: Vec::new(), origin: "the outputs".into() });
    for (slot, input) in inputs.iter_mut().enumerate() {
        input.default = code.constants.get(&slot).cloned();
    }
    Ok(Model { inputs, outputs, metadata, unsupported, code })
}

/// How messages name a node. One without a name goes by its first output.
fn origin(node: &NodeProto) -> Origin {
    let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty()).unwrap_or(&node.name);
    format!("node {name:?} ({})", node.op_type.escape_debug()).into()
}

impl<'m> Flattener<'m> {
    /// The function that a node calls. Sardonyx's own operators come first.
    fn function(&self, node: &'m NodeProto) -> Option<(FunctionName<'m>, &'m FunctionProto)> {
        let name = (domain(&node.domain), &node.op_type[..], &node.overload[..]);
        self.functions.get(&name).filter(|_| crate::ops::find(name.0, name.1).is_none()).map(|&found| (name, found))
    }

    /// Counts nodes without inlining them: a few functions that each call the next one twice can stand for billions.
    fn inlined_size(
        &self,
        nodes: &'m [NodeProto],
        depth: usize,
        known: &mut FxHashMap<FunctionName<'m>, Option<usize>>,
    ) -> Result<usize> {
        check_nesting(depth)?;
        let mut size = nodes.len();
        for node in nodes {
            for graph in node.attribute.iter().filter_map(|attribute| attribute.g.as_ref()) {
                size = size.saturating_add(self.inlined_size(&graph.node, depth + 1, known)?);
            }
            let Some((name, function)) = self.function(node) else { continue };
            let body = match known.insert(name, None) {
                None => self.inlined_size(&function.node, depth + 1, known)?,
                Some(Some(body)) => body,
                Some(None) => bail!(Model, "the function {:?} calls itself", function.name),
            };
            known.insert(name, Some(body));
            size = size.saturating_add(body);
        }
        Ok(size)
    }

    /// Notes what Sardonyx lacks and goes on, so that all of it can be listed at once.
    fn tolerate<T>(&mut self, outcome: Result<T>, place: impl std::fmt::Display) -> Result<Option<T>> {
        match outcome.map_err(|error| error.at(place)) {
            Err(Error::Unsupported(message)) => {
                self.unsupported.push(message);
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn ports(&mut self, kind: &str, protos: &[ValueInfoProto]) -> Result<Vec<Port>> {
        let port = |proto: &ValueInfoProto| {
            ensure!(!proto.name.is_empty(), Model, "an {kind} of the graph has no name");
            let port = self.tolerate(Port::new(proto), format_args!("{kind} {:?}", proto.name))?;
            Ok(port.unwrap_or_else(|| Port { name: proto.name.clone(), ..Port::default() }))
        };
        protos.iter().map(port).collect()
    }

    /// Appends a graph whose inputs are in `arguments`, and gives the slots of its outputs.
    fn graph(&mut self, graph: &'m GraphProto, mut scope: Scope<'m, '_>, arguments: &[Option<Slot>]) -> Result<Slots> {
        let (declared, given) = (graph.input.len(), arguments.len());
        ensure!(declared == given, Model, "a subgraph has {declared} inputs, but is given {given}");
        for (input, &slot) in graph.input.iter().zip(arguments) {
            scope.define(&input.name, slot)?;
        }
        let dense = graph.initializer.iter().map(|tensor| (&tensor.name, self.decoder.dense(tensor)));
        let sparse = graph.sparse_initializer.iter().map(|tensor| (&tensor.values.name, self.decoder.sparse(tensor)));
        for (name, tensor) in dense.chain(sparse).collect::<Vec<_>>() {
            let input = scope.own(name).filter(|slot| scope.depth == 0 && !self.code.constants.contains_key(slot));
            let slot = input.unwrap_or_else(|| self.code.slot());
            if input.is_none() {
                scope.define(name, Some(slot))?;
            }
            if let Some(tensor) = self.tolerate(tensor, format_args!("initializer {name:?}"))? {
                self.code.constants.insert(slot, tensor);
            }
        }
        self.nodes(&graph.node, &mut scope)?;
        graph.output.iter().map(|output| scope.find(&output.name).map_err(|error| error.at("the outputs"))).collect()
    }

    fn nodes(&mut self, nodes: &'m [NodeProto], scope: &mut Scope<'m, '_>) -> Result<()> {
        self.nodes += nodes.len();
        check_nodes(self.nodes)?;
        for node in order::sort(nodes)? {
            let origin = origin(node);
            self.node(node, origin.clone(), scope).map_err(|error| error.at(origin))?;
        }
        Ok(())
    }

    fn node(&mut self, node: &'m NodeProto, origin: Origin, scope: &mut Scope<'m, '_>) -> Result<()> {
        let inputs = node.input.iter().map(|name| scope.find(name)).collect::<Result<_>>()?;
        let site = Site { node, scope, inputs, attributes: scope.attributes(node)?, origin };
        let outputs = match (self.function(node), domain(&node.domain), &node.op_type[..]) {
            (Some((_, function)), ..) => Some(self.inline(&site, function)?),
            (_, "", "If") => Some(self.branches(&site)?),
            (_, "", "Loop") => Some(self.repeat(&site)?),
            (_, "", "Scan") => Some(self.scan(&site)?),
            (_, "", "SequenceMap") => Some(self.map_sequences(&site)?),
            (_, "ai.onnx.preview", "FlexAttention") => Some(self.flex_attention(&site)?),
            (_, domain, name) => {
                let outputs =
                    if (domain, name) == ("", "Constant") { self.constant(&site) } else { self.operator(&site) };
                match outputs {
                    Err(Error::Unsupported(_)) => self.tolerate(outputs, &site.origin)?,
                    outputs => Some(outputs?),
                }
            }
        };
        // Nothing writes the outputs of an unsupported node.
        let outputs = outputs.unwrap_or_else(|| node.output.iter().map(|_| Some(self.code.slot())).collect());
        let (listed, made) = (node.output.len(), outputs.len());
        ensure!(listed <= made, Model, "it lists {listed} outputs, but has {made}");
        node.output.iter().zip(outputs).try_for_each(|(name, slot)| scope.define(name, slot))
    }

    fn operator(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        let (domain, name) = (domain(&site.node.domain), &site.node.op_type);
        let Some(operator) = crate::ops::find(domain, name) else {
            let domain = if domain.is_empty() { "ai.onnx" } else { domain };
            bail!(Unsupported, "the operator {} of {domain:?} is not supported", name.escape_debug())
        };
        let opset = site.scope.opset(domain)?;
        // Only a plain function of one input is sure to have meant the same in an earlier opset.
        if domain.is_empty() && opset < *OPSETS.start() && !(site.attributes.is_empty() && site.inputs.len() == 1) {
            return Err(unknown_opset(opset));
        }
        let decode = |(name, proto): &(&str, &AttributeProto)| {
            let value = self.decoder.attribute(proto).map_err(|error| error.at(format_args!("attribute {name:?}")))?;
            Ok((name.to_string(), value))
        };
        // By ONNX's rules, attributes that start with two underscores are notes of the tool that wrote them.
        let attributes = site.attributes.iter().filter(|(name, _)| !name.starts_with("__")).map(decode);
        let call = Call { operator, opset, attributes: attributes.collect::<Result<_>>()? };
        let outputs: Slots = site.node.output.iter().map(|name| (!name.is_empty()).then(|| self.code.slot())).collect();
        self.emit(site, Step::Call(call), &site.inputs, &outputs);
        Ok(outputs)
    }

    fn constant(&mut self, site: &Site<'m, '_>) -> Result<Slots> {
        let [(_, proto)] = site.attributes[..] else { bail!(Model, "it must have exactly one attribute") };
        let tensor = match self.decoder.attribute(proto)? {
            Attribute::Tensor(tensor) => tensor,
            Attribute::Int(value) => Tensor::scalar(value),
            Attribute::Float(value) => Tensor::scalar(value),
            Attribute::Ints(values) => Tensor::new(&[values.len()], values)?,
            Attribute::Floats(values) => Tensor::new(&[values.len()], values)?,
            Attribute::Text(_) | Attribute::Texts(_) => bail!(Unsupported, "the element type string is not supported"),
            Attribute::Other => bail!(Model, "its attribute holds no value"),
        };
        Ok(vec![Some(self.code.constant(tensor))])
    }

    fn inline(&mut self, site: &Site<'m, '_>, function: &'m FunctionProto) -> Result<Slots> {
        let (declared, given) = (function.input.len(), site.inputs.len());
        ensure!(given <= declared, Model, "the function has {declared} inputs, but is given {given}");
        let defaults = function.attribute_proto.iter().map(|attribute| (&attribute.name[..], attribute));
        let arguments = defaults.chain(site.attributes.iter().copied()).collect();
        let mut scope = Scope::new(&function.opset_import, arguments, site.scope.depth + 1)?;
        for (number, name) in function.input.iter().enumerate() {
            scope.define(name, site.inputs.get(number).copied().flatten())?;
        }
        self.nodes(&function.node, &mut scope)?;
        function.output.iter().map(|name| scope.find(name)).collect()
    }

    fn emit(&mut self, site: &Site, step: Step, inputs: &[Option<Slot>], outputs: &[Option<Slot>]) -> usize {
        let (inputs, outputs, origin) = (inputs.to_vec(), outputs.to_vec(), site.origin.clone());
        self.code.push(Instruction { step, inputs, outputs, origin })
    }

    /// Appends a call of an operator with one output, and gives that output's slot.
    fn call(&mut self, site: &Site, call: Call, inputs: &[Option<Slot>]) -> Option<Slot> {
        let output = Some(self.code.slot());
        self.emit(site, Step::Call(call), inputs, &[output]);
        output
    }
}

impl From<Operator> for Call {
    fn from(operator: Operator) -> Self {
        Self { operator, opset: *OPSETS.end(), attributes: Vec::new() }
    }
}
