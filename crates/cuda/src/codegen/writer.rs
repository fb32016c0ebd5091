//! The frame of one kernel: its name, parameters and launch.

use sardonyx_compiler::{Group, Strided};
use sardonyx_ir::{Dim, Graph, Op, Origin, Value};

use super::formulas::{name_of, stored_type};
use crate::lower::Lowering;
use crate::program::{Argument, Kernel, Launch, Pointer, TensorMap, Work};

/// Below this many elements, positions and the sums on the way to them fit in 32 bits.
const NARROW_COUNT: i64 = (1 << 31) - (1 << 20);

const MOST_WORDS: usize = 7;

/// How a kernel is launched.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Geometry {
    pub grid: [Dim; 3],
    pub threads: u32,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    pub cluster: u32,
    pub is_cooperative: bool,
    /// How many blocks should fit on a multiprocessor, which bounds the registers; 0 leaves that to the compiler.
    pub resident_blocks: u32,
}

impl Geometry {
    pub fn new(blocks: Dim, threads: u32) -> Self {
        Self {
            grid: [blocks, Dim::ONE, Dim::ONE],
            threads,
            shared_bytes: 0,
            cluster: 1,
            is_cooperative: false,
            resident_blocks: 0,
        }
    }
}

pub(super) struct Parameter {
    pub kind: String,
    pub name: String,
    pub argument: Argument,
}

/// A kernel's source in pieces. Parameters are named in order of use, and no name from the model reaches the source, so
/// layers that do the same work share one compiled kernel.
pub(super) struct Definition {
    /// Of its name.
    pub words: Vec<String>,
    pub includes: Vec<&'static str>,
    /// What stands between the includes and the kernel.
    pub helpers: String,
    pub parameters: Vec<Parameter>,
    pub body: String,
    pub geometry: Geometry,
}

impl Definition {
    pub fn new(geometry: Geometry) -> Self {
        let (words, helpers, parameters, body) = Default::default();
        Self { words, includes: vec!["convert.cuh"], helpers, parameters, body, geometry }
    }

    pub fn add_word(&mut self, word: &str) {
        if self.words.len() < MOST_WORDS && !self.words.iter().any(|known| known == word) {
            self.words.push(word.into());
        }
    }

    pub fn include(&mut self, header: &'static str) {
        if !self.includes.contains(&header) {
            self.includes.push(header);
        }
    }

    pub fn parameter(&mut self, kind: &str, argument: Argument) -> String {
        if let Some(known) = self.parameters.iter().find(|known| known.kind == kind && known.argument == argument) {
            return known.name.clone();
        }
        let letter = if matches!(argument, Argument::I32(_) | Argument::I64(_)) { 'n' } else { 'p' };
        let name = format!("{letter}{}", self.parameters.len());
        self.parameters.push(Parameter { kind: kind.into(), name: name.clone(), argument });
        name
    }

    pub fn int(&mut self, size: Dim) -> String {
        size.as_constant().map_or_else(|| self.parameter("i32", Argument::I32(size)), |size| size.to_string())
    }

    pub fn signature(&self) -> String {
        self.parameters
            .iter()
            .map(|Parameter { kind, name, .. }| format!("{kind} {name}"))
            .collect::<Vec<_>>()
            .join(", ")
    }

    pub fn kernel(&self) -> Kernel {
        let (Geometry { grid, threads, shared_bytes, cluster, is_cooperative, resident_blocks }, name) =
            (self.geometry, self.words.join("_"));
        let includes: String = self.includes.iter().map(|header| format!("#include \"{header}\"\n")).collect();
        let bounds = if resident_blocks == 0 { format!("{threads}") } else { format!("{threads}, {resident_blocks}") };
        let source = format!(
            "{includes}\n{}extern \"C\" __global__ void __launch_bounds__({bounds}) {name}({}) {{\n{}}}\n",
            self.helpers,
            self.signature(),
            indented(&self.body)
        );
        let arguments = self.parameters.iter().map(|parameter| parameter.argument.clone()).collect();
        Kernel { name, source: source.into(), grid, threads, shared_bytes, cluster, is_cooperative, arguments }
    }
}

/// Collects a group's kernel while its body is written.
pub(crate) struct Writer<'l, 'g> {
    pub lowering: &'l mut Lowering<'g>,
    pub graph: &'g Graph,
    pub group: &'l Group,
    /// The arithmetic of the kernel's matrix products.
    pub flops: Dim,
    /// Whether positions need 64 bits. The source calls their types `Index` and `SignedIndex`.
    pub(super) is_wide: bool,
    pub(super) next_name: u32,
    definition: Definition,
    /// The extremes that the kernel finds, each after the value that it ranges over.
    pub(super) found: Vec<(Value, Value)>,
}

impl<'l, 'g> Writer<'l, 'g> {
    pub fn new(lowering: &'l mut Lowering<'g>, group: &'l Group) -> Self {
        let graph = lowering.graph;
        // The other anchors that generated code reads operands for are spelled out before they get this large.
        let is_indexed =
            |&&member: &&Value| Some(member) != group.anchor || matches!(graph[member].op, Op::Recurrence(_));
        let generated = group.members.iter().filter(is_indexed);
        let values = generated.flat_map(|member| graph[*member].inputs.iter().chain([member])).chain(&group.stores);
        let is_wide = values.into_iter().any(|&value| !graph.sizes.less(graph[value].count(), NARROW_COUNT));
        let definition = Definition::new(Geometry::new(Dim::ONE, 0));
        Self { lowering, graph, group, flops: Dim::ZERO, is_wide, next_name: 0, definition, found: Vec::new() }
    }

    /// Includes a file of `kernels/`.
    pub fn include(&mut self, header: &'static str) {
        self.definition.include(header);
    }

    /// Declares `wgmma` for so many columns. It must come before any header that calls that.
    pub fn include_wgmma(&mut self, columns: usize) {
        if columns > 64 {
            self.include("ptx_wide_hopper.cuh");
        }
    }

    /// The name of the parameter of C++ type `kind` that carries `argument`.
    pub fn parameter(&mut self, kind: &str, argument: Argument) -> String {
        self.definition.parameter(kind, argument)
    }

    /// A pointer to the memory of `value`, which is writable if this kernel stores it.
    pub fn pointer(&mut self, value: Value) -> String {
        let pointer = self.lowering.pointer(value);
        let constness =
            if self.group.stores.contains(&value) || self.group.scalars.contains(&value) { "" } else { "const " };
        self.parameter(&format!("{constness}{}*", stored_type(self.graph[value].dtype)), Argument::Pointer(pointer))
    }

    /// A pointer to the first element of an operand.
    pub fn operand(&mut self, view: &Strided) -> String {
        let pointer = self.lowering.start(view);
        self.parameter(&format!("const {}*", stored_type(self.graph[view.base].dtype)), Argument::Pointer(pointer))
    }

    /// A writable pointer to elements of the C++ type `element`.
    pub fn memory(&mut self, element: &str, pointer: Pointer) -> String {
        self.parameter(&format!("{element}*"), Argument::Pointer(pointer))
    }

    /// A size that the caller knows to fit an `i32`: a literal if it is constant, else a parameter.
    pub fn int(&mut self, size: Dim) -> String {
        self.definition.int(size)
    }

    /// A size as an `i64`.
    pub fn long(&mut self, size: Dim) -> String {
        size.as_constant().map_or_else(|| self.parameter("i64", Argument::I64(size)), |size| format!("i64({size}ull)"))
    }

    pub fn tensor_map(&mut self, map: TensorMap) -> String {
        self.parameter("const __grid_constant__ TensorMap", Argument::TensorMap(Box::new(map)))
    }

    /// The two arguments `u32* fault, u32 code` with which a kernel fails the run with `message`.
    pub fn fault(&mut self, message: String) -> String {
        let code = self.lowering.fault(message);
        format!("{}, {}", self.parameter("u32*", Argument::Fault), self.parameter("u32", Argument::I32(code.into())))
    }

    /// Whether `value` is a weight, which may be read before `wait_for_inputs`.
    pub fn is_weight(&self, value: Value) -> bool {
        matches!(self.graph[self.graph.storage(value)].op, Op::Constant(_))
    }

    /// The shape of the stored values, if they agree on it and none is packed into bytes.
    pub(super) fn stored_shape(&self) -> Option<&'g [Dim]> {
        let (graph, stores) = (self.graph, &self.group.stores);
        let shape = &graph[stores[0]].shape;
        stores.iter().all(|&stored| graph[stored].shape == *shape && graph[stored].dtype.bits() >= 8).then_some(shape)
    }

    /// Adds the kernel with this body to the program. `family` starts its name.
    pub fn launch(mut self, family: &str, geometry: Geometry, body: &str) {
        self.add_launch(family, geometry, body);
    }

    /// As [`Self::launch`], for a kernel that may share a launch with its neighbours. Its grid has one axis, which only the
    /// body itself asks for, and its threads don't cooperate.
    pub fn launch_beside(mut self, family: &str, geometry: Geometry, body: &str) {
        let finds_extremes = !self.found.is_empty();
        self.add_launch(family, geometry, body);
        if !finds_extremes {
            super::side_by_side::share(self.lowering, self.definition);
        }
    }

    fn add_launch(&mut self, family: &str, geometry: Geometry, body: &str) {
        let body = format!("{1}{body}{0}", self.store_scalars(), self.declare_extremes());
        let (definition, bits) = (&mut self.definition, if self.is_wide { 64 } else { 32 });
        definition.add_word(family);
        let others = self.group.members.iter().filter(|&&member| Some(member) != self.group.anchor);
        others.filter_map(|&member| name_of(&self.graph[member].op)).for_each(|word| definition.add_word(&word));
        definition.helpers = format!("using Index = u{bits};\nusing SignedIndex = i{bits};\n\n");
        (definition.body, definition.geometry) = (body, geometry);
        let (work, origins) = (Work::Kernel(definition.kernel()), origins(self.graph, self.group));
        let operands = self.group.anchor.and_then(|anchor| Some(self.graph[*self.graph[anchor].inputs.first()?].dtype));
        self.lowering.program.launches.push(Launch { work, origins, flops: self.flops, operands });
    }
}

/// The model's nodes that a group computes.
pub(crate) fn origins(graph: &Graph, group: &Group) -> Vec<Origin> {
    let mut origins: Vec<Origin> = Vec::new();
    // A broadcast number is shared by every node that uses it, and bears the name of the first.
    let own = group.members.iter().filter(|&&member| graph.scalar(member).is_none() || group.stores.contains(&member));
    for origin in own.map(|&member| &graph[member].origin) {
        if !origins.contains(origin) {
            origins.push(origin.clone());
        }
    }
    origins
}

pub(super) fn indented(code: &str) -> String {
    code.lines().map(|line| format!("  {line}\n")).collect()
}
