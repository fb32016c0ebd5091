//! Straight-line code for one thread, with its loads and stores joined into vector accesses.

use rustc_hash::FxHashMap;
use sardonyx_compiler::VECTOR_BYTES;
use sardonyx_ir::{Atom, Dim, Value};

use super::Writer;
use super::evaluate::Element;
use super::formulas::stored_type;
use super::indices::Condition;

/// A block's lines are printed stage by stage, so that all its loads are in flight before any is needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// Positions, and loads that need not wait for earlier kernels.
    Weights,
    Inputs,
    Arithmetic,
}

/// Loads from one buffer, under one condition, at constant distances from one position.
struct Loads {
    value: Value,
    base: Dim,
    condition: Condition,
    /// Each distance, and the variable that gets its element.
    elements: Vec<(i64, String)>,
    /// The C++ pointer, base and condition.
    spelled: [String; 3],
}

enum Line {
    Text(String),
    Loads(usize),
}

pub(super) struct Block<'w, 'l, 'g> {
    pub writer: &'w mut Writer<'l, 'g>,
    /// How many neighbouring positions the schedule evaluates together.
    pub lanes: usize,
    pub atoms: FxHashMap<Atom, (String, Stage)>,
    pub evaluated: FxHashMap<(Value, Dim, Condition), Element>,
    /// Values that the schedule provides: a row's reductions, or the anchor's current element.
    pub provided: FxHashMap<Value, Element>,
    /// Each gathered index that has been checked against an axis of some size.
    pub checked: FxHashMap<(String, Dim, Condition), Dim>,
    /// The positions that were stored, by value.
    pub stored: Vec<(Value, Dim)>,
    lines: Vec<(Stage, Line)>,
    loads: Vec<Loads>,
    load_numbers: FxHashMap<(Value, Dim, Condition), usize>,
}

impl<'w, 'l, 'g> Block<'w, 'l, 'g> {
    pub fn new(writer: &'w mut Writer<'l, 'g>, lanes: usize) -> Self {
        let (atoms, evaluated, provided, checked, load_numbers) = Default::default();
        let (stored, lines, loads) = Default::default();
        Self { writer, lanes, atoms, evaluated, provided, checked, stored, lines, loads, load_numbers }
    }

    /// A number that no other variable of the kernel has. The first few are left to the schedules.
    pub fn fresh(&mut self) -> u32 {
        self.writer.next_name += 1;
        self.writer.next_name + 2
    }

    pub fn line(&mut self, stage: Stage, text: String) {
        self.lines.push((stage, Line::Text(text)));
    }

    /// A new variable with this value.
    pub fn define(&mut self, stage: Stage, kind: &str, expression: &str) -> String {
        let name = format!("v{}", self.fresh());
        self.line(stage, format!("const {kind} {name} = {expression};"));
        name
    }

    /// The element, or the byte of packed elements, at `position` in the memory of `value`, as it is stored.
    pub fn load(&mut self, value: Value, position: Dim, condition: &Condition) -> String {
        let distance = position.constant_term();
        let key = (value, position - distance, condition.clone());
        let number = self.load_numbers.get(&key).copied().unwrap_or_else(|| {
            let ((base, after_base), (test, after_test)) = (self.index(key.1), self.test(condition));
            // A tuned kernel has no registers to spare for the model's inputs until it needs them.
            let is_early = self.writer.group.anchor.is_none() && self.writer.graph.is_given(value);
            let stage = if is_early || self.writer.is_weight(value) { Stage::Weights } else { Stage::Inputs };
            let spelled = [self.writer.pointer(value), base, test];
            self.lines.push((stage.max(after_base).max(after_test), Line::Loads(self.loads.len())));
            self.loads.push(Loads { value, base: key.1, condition: condition.clone(), elements: Vec::new(), spelled });
            self.loads.len() - 1
        });
        self.load_numbers.insert(key, number);
        if let Some((_, name)) = self.loads[number].elements.iter().find(|(known, _)| *known == distance) {
            return name.clone();
        }
        let name = format!("v{}", self.fresh());
        self.loads[number].elements.push((distance, name.clone()));
        name
    }

    /// Every position that is loaded, by value.
    pub fn loaded(&self) -> impl Iterator<Item = (Value, Dim)> {
        self.loads
            .iter()
            .flat_map(|loads| loads.elements.iter().map(|(distance, _)| (loads.value, loads.base + *distance)))
    }

    /// Stores `elements` at `position` and after it, in accesses as wide as its alignment allows.
    pub fn store(&mut self, value: Value, position: Dim, elements: &[Element], condition: &Condition) {
        let dtype = self.writer.graph[value].dtype;
        let mut width = (VECTOR_BYTES * 8 / dtype.bits()).min(1 << elements.len().trailing_zeros());
        while width * dtype.bits() > 8 && width > 1 && !self.writer.is_multiple(position, width) {
            width /= 2;
        }
        let pointer = self.writer.pointer(value);
        let guard = if condition.is_empty() { String::new() } else { format!("if ({}) ", self.test(condition).0) };
        for (number, chunk) in elements.chunks(width).enumerate() {
            let (function, at) = match dtype.bits() {
                bits @ ..8 => (format!("store_packed<{bits}>"), (position + number * width).div_floor(8 / bits)),
                _ => ("store_as".into(), position + number * width),
            };
            let (at, values) = (self.index(at).0, chunk.iter().map(Element::to_store).collect::<Vec<_>>().join(", "));
            self.line(Stage::Arithmetic, format!("{guard}{function}({pointer} + ({at}), {{{values}}});"));
            for extreme in self.writer.extremes(value) {
                self.line(Stage::Arithmetic, format!("{guard}{extreme}->see({{{values}}});"));
            }
        }
        self.stored.extend((0..elements.len()).map(|lane| (value, position + lane)));
    }

    /// The code of each stage.
    pub fn finish(self) -> [String; 3] {
        let mut stages: [String; 3] = Default::default();
        for (stage, line) in &self.lines {
            match line {
                Line::Text(text) => stages[*stage as usize] += &format!("{text}\n"),
                Line::Loads(number) => stages[*stage as usize] += &self.spell(&self.loads[*number]),
            }
        }
        stages
    }

    /// The code of all stages, with `wait` between the weights and the inputs.
    pub fn finish_with(self, wait: &str) -> String {
        let [weights, inputs, arithmetic] = self.finish();
        [&weights, wait, &inputs, &arithmetic].concat()
    }

    fn spell(&self, loads: &Loads) -> String {
        let node = &self.writer.graph[loads.value];
        let ([pointer, base, test], kind) = (&loads.spelled, stored_type(node.dtype));
        let element_bytes = node.dtype.bits().div_ceil(8);
        let mut rest = loads.elements.clone();
        rest.sort();
        let mut code = String::new();
        while let Some(&(first, _)) = rest.first() {
            let within =
                |width: i64| rest.iter().filter(|(at, _)| at.div_euclid(width) == first.div_euclid(width)).count();
            // An access may take in elements that nobody asked for, but only ones inside the buffer.
            let suits = |&width: &i64| {
                let (used, stored) = (within(width) as i64, node.bytes().div_floor(element_bytes));
                used > within(width / 2) as i64
                    && self.writer.is_multiple(loads.base, width)
                    && (used == width || self.writer.is_multiple(stored, width))
            };
            let mut widths = [16, 8, 4, 2].into_iter().filter(|&width| width as usize * element_bytes <= VECTOR_BYTES);
            let width = widths.find(suits).unwrap_or(1);
            let (start, count) = (first - first.rem_euclid(width), within(width));
            let address = match start {
                0 => format!("{pointer} + ({base})"),
                // A distance that can't wrap around becomes part of the instruction.
                1.. if loads.base.is_nonnegative() => format!("{pointer} + ({base}) + {start}"),
                _ => format!("{pointer} + ({base} + Index({start}))"),
            };
            let load = format!("load<{width}>({address})");
            let load = if loads.condition.is_empty() {
                load
            } else {
                format!("{test} ? {load} : Vector<{kind}, {width}>{{}}")
            };
            let vector = format!("{}s", rest[0].1);
            let parts: Vec<String> =
                rest.drain(..count).map(|(at, name)| format!("{name} = {vector}.at[{}]", at - start)).collect();
            code += &format!("const auto {vector} = {load};\nconst {kind} {};\n", parts.join(", "));
        }
        code
    }
}

impl Writer<'_, '_> {
    /// How many lanes fill a vector of the widest type that the kernel moves in bulk.
    pub(super) fn lanes(&self) -> usize {
        let (graph, members) = (self.graph, &self.group.members);
        let read = members.iter().flat_map(|&member| &graph[member].inputs).filter(|input| !members.contains(input));
        let moved: Vec<_> = read.chain(&self.group.stores).map(|&value| &graph[value]).collect();
        // The largest values are those of the highest degree in the sizes, and then of the largest factor.
        let weight = |count: Dim| count.terms().first().map_or((0, 0), |term| (term.atoms.len(), term.factor));
        let (degree, factor) = moved.iter().map(|node| weight(node.count())).max().unwrap_or_default();
        let bulk = moved.iter().filter(|node| weight(node.count()) >= (degree, factor / 4));
        VECTOR_BYTES * 8 / bulk.map(|node| node.dtype.bits()).max().unwrap_or(0).max(8)
    }
}
