//! Computes one element of a value: through views to the loads, and back through the arithmetic.

use sardonyx_ir::{Atom, Binary, DType, Dim, Node, Op, Value, index};

use super::block::{Block, Stage};
use super::formulas::{computed_type, converted, element, function, literal, narrowed, stored_type};
use super::indices::Condition;
use super::quantize::Quantization;
use super::row_layout::short_length;

/// A C++ expression for one element, of its computed type.
#[derive(Debug, Clone)]
pub(super) struct Element {
    pub text: String,
    /// Whether it may have more precision than its type.
    pub is_unrounded: bool,
    /// What it was rounded from, if storing that rounds the same way.
    before_rounding: Option<String>,
}

impl Element {
    pub fn exact(text: String) -> Self {
        Self { text, is_unrounded: false, before_rounding: None }
    }

    /// The result of arithmetic in the computed type of `dtype`.
    pub fn computed(text: String, dtype: DType) -> Self {
        Self { text, is_unrounded: dtype != dtype.widened(), before_rounding: None }
    }

    pub fn to_store(&self) -> &str {
        self.before_rounding.as_ref().unwrap_or(&self.text)
    }
}

/// A place in a value. Coordinates are worked out only when a view needs them, and then kept, since they can't always
/// be recovered from the flat position in as simple a form.
#[derive(Debug, Clone)]
pub(super) struct Position {
    pub flat: Dim,
    pub coordinates: Option<Vec<Dim>>,
}

impl Position {
    pub fn flat(flat: Dim) -> Self {
        Self { flat, coordinates: None }
    }

    pub fn at(coordinates: Vec<Dim>, shape: &[Dim]) -> Self {
        Self { flat: index::flatten(&coordinates, shape), coordinates: Some(coordinates) }
    }
}

impl Block<'_, '_, '_> {
    /// The position of `column` in `row`, where rows are `columns` long and need not be the value's last axis.
    pub fn in_row(&self, value: Value, row: Dim, column: Dim, columns: Dim) -> Position {
        let shape = &self.writer.graph[value].shape;
        let flat = row * columns + column;
        let Some(cut) = (0..=shape.len()).find(|&cut| Dim::product(&shape[cut..]) == columns) else {
            return Position::flat(flat);
        };
        let divide = |a, b| self.divide(a, b);
        let parts = [index::unflatten(row, &shape[..cut], divide), index::unflatten(column, &shape[cut..], divide)];
        Position { flat, coordinates: Some(parts.concat()) }
    }

    fn coordinates(&self, node: &Node, position: &Position) -> Vec<Dim> {
        let unflatten = || index::unflatten(position.flat, &node.shape, |a, b| self.divide(a, b));
        position.coordinates.clone().unwrap_or_else(unflatten)
    }

    pub fn evaluate(&mut self, value: Value, position: &Position, condition: &Condition) -> Element {
        // A single number is safe to read anywhere, so all parts of a join share the work on it.
        if !condition.is_empty() && self.writer.graph[value].count() == Dim::ONE {
            return self.evaluate(value, &Position::flat(Dim::ZERO), &Vec::new());
        }
        let key = (value, position.flat, condition.clone());
        if let Some(known) = self.provided.get(&value).or(self.evaluated.get(&key)) {
            return known.clone();
        }
        let (graph, group) = (self.writer.graph, self.writer.group);
        let (node, is_member) = (&graph[value], group.members.binary_search(&value).is_ok());
        let result = match &node.op {
            Op::Constant(tensor) if tensor.count() == 1 => Element::exact(element(tensor)),
            _ if !is_member => self.fetch(value, position.flat, condition),
            Op::Iota => Element::exact(format!("i64({})", self.index(position.flat).0)),
            Op::Sizes(values) => self.size(node, values, position.flat),
            _ if graph.is_reshape(value) => {
                let (source, divide) = (node.inputs[0], |a, b| self.divide(a, b));
                let reshape = |at: &Vec<Dim>| index::reshape(at, &node.shape, &graph[source].shape, divide);
                let position =
                    Position { flat: position.flat, coordinates: position.coordinates.as_ref().map(reshape) };
                self.evaluate(source, &position, condition)
            }
            Op::Reindex(map) => {
                let source = node.inputs[0];
                let moves = map.iter().any(|axis| axis.steps.iter().any(|&step| step != 0));
                let at = if moves { self.coordinates(node, position) } else { Vec::new() };
                let position = Position::at(map.iter().map(|axis| axis.apply(&at)).collect(), &graph[source].shape);
                self.evaluate(source, &position, condition)
            }
            // Longer rows are provided by their schedule.
            Op::Reduce(op) if let Some(length) = short_length(graph[node.inputs[0]].columns()) => {
                let (operand, row) = (node.inputs[0], self.coordinates(node, position));
                let at = |column: usize| {
                    Position::at([&row[..row.len() - 1], &[column.into()]].concat(), &graph[operand].shape)
                };
                let total = self.combined(*op, operand, &(0..length).map(at).collect::<Vec<_>>(), condition);
                Element::computed(self.variable(node.dtype, &total), node.dtype)
            }
            Op::Concat { axis } => self.concat(node, *axis, position, condition),
            Op::Gather { axis } => self.gather(node, *axis, position, condition),
            _ if let Some(quantization) = Quantization::of(graph, group, value) => {
                let x = self.evaluate(quantization.x, position, condition).text;
                let call = self.writer.quantize(&x, quantization);
                Element::exact(self.variable(node.dtype, &call))
            }
            _ if let Some(x) = self.writer.gelu_operand(value) => {
                let x = self.evaluate(x, position, condition).text;
                Element::computed(self.variable(node.dtype, &format!("op::gelu({x})")), node.dtype)
            }
            _ => {
                let operand = |&input: &Value| match self.writer.layer_constant(&node.op, input) {
                    Some(parameter) => Element::exact(parameter),
                    None => self.evaluate(input, position, condition),
                };
                let operands: Vec<_> = node.inputs.iter().map(operand).collect();
                self.compute(value, &operands)
            }
        };
        self.evaluated.insert(key, result.clone());
        result
    }

    /// Each value that the kernel stores, with the first of these neighbouring positions and its elements there.
    pub fn evaluate_run(&mut self, positions: &[Position]) -> Vec<(Value, Dim, Vec<Element>)> {
        let group = self.writer.group;
        let run = |&stored: &Value| {
            let elements = positions.iter().map(|position| self.evaluate(stored, position, &Vec::new()));
            (stored, positions[0].flat, elements.collect())
        };
        group.stores.iter().map(run).collect()
    }

    /// An expression that combines the elements of `value` at `positions`, pair by pair.
    pub fn combined(&mut self, op: Binary, value: Value, positions: &[Position], condition: &Condition) -> String {
        let mut terms: Vec<String> = positions.iter().map(|at| self.evaluate(value, at, condition).text).collect();
        let combine = function(&Op::Binary(op));
        while terms.len() > 1 {
            let pair = |pair: &[String]| if let [a, b] = pair { format!("{combine}({a}, {b})") } else { pair.concat() };
            terms = terms.chunks(2).map(pair).collect();
        }
        terms.concat()
    }

    fn variable(&mut self, dtype: DType, expression: &str) -> String {
        self.define(Stage::Arithmetic, &computed_type(dtype), expression)
    }

    fn fetch(&mut self, value: Value, position: Dim, condition: &Condition) -> Element {
        let dtype = self.writer.graph[value].dtype;
        let kind = computed_type(dtype);
        if dtype.bits() >= 8 {
            let stored = self.load(value, position, condition);
            return Element::exact(if kind == stored_type(dtype) { stored } else { format!("{kind}({stored})") });
        }
        let per_byte = Dim::from(8 / dtype.bits());
        let at = self.divide(position, per_byte);
        let (byte, (shift, _)) =
            (self.load(value, at, condition), self.index((position - at * per_byte) * dtype.bits()));
        Element::exact(self.variable(dtype, &narrowed(dtype, &format!("{byte} >> (({shift}) & 7)"))))
    }

    fn size(&mut self, node: &Node, values: &[Dim], position: Dim) -> Element {
        let chosen = match position.as_constant() {
            Some(at) => self.writer.long(values.get(at as usize).copied().unwrap_or(Dim::ZERO)),
            None => {
                let at = self.index(position).0;
                let choice = |(i, &size): (usize, &Dim)| format!("{at} == {i} ? {} : ", self.writer.long(size));
                values.iter().enumerate().map(choice).collect::<String>() + "0"
            }
        };
        Element::exact(self.variable(node.dtype, &chosen))
    }

    fn concat(&mut self, node: &Node, axis: usize, position: &Position, condition: &Condition) -> Element {
        let (graph, mut at) = (self.writer.graph, self.coordinates(node, position));
        // Each part that may hold the element, with the test that it lies before that part's end.
        let mut candidates: Vec<(Condition, Element)> = Vec::new();
        for (number, &part) in node.inputs.iter().enumerate() {
            let (size, is_last) = (graph[part].shape[axis], number + 1 == node.inputs.len());
            let started = if number == 0 { Some(condition.clone()) } else { self.and(condition, at[axis]) };
            let unended = if is_last { Some(Vec::new()) } else { self.and(&Vec::new(), size - 1 - at[axis]) };
            if let (Some(started), Some(unended)) = (started, unended) {
                let inside = [&started[..], &unended[..]].concat();
                candidates.push((unended, self.evaluate(part, &Position::at(at.clone(), &graph[part].shape), &inside)));
            }
            at[axis] = at[axis] - size;
        }
        let last = candidates.pop().map_or_else(|| Element::exact(literal(node.dtype, 0.0)), |(_, last)| last);
        candidates.into_iter().rev().fold(last, |later, (unended, own)| {
            let test = self.test(&unended).0;
            self.choose(node.dtype, &test, &own, &later)
        })
    }

    fn choose(&mut self, dtype: DType, test: &str, yes: &Element, no: &Element) -> Element {
        let text = self.variable(dtype, &format!("{test} ? {} : {}", yes.text, no.text));
        Element { text, is_unrounded: yes.is_unrounded || no.is_unrounded, before_rounding: None }
    }

    fn gather(&mut self, node: &Node, axis: usize, position: &Position, condition: &Condition) -> Element {
        let data = &self.writer.graph[node.inputs[0]];
        let mut at = self.coordinates(node, position);
        let raw = self.evaluate(node.inputs[1], &Position::at(at.clone(), &node.shape), condition).text;
        let key = (raw, data.shape[axis], condition.clone());
        at[axis] = self.checked.get(&key).copied().unwrap_or_else(|| {
            let ((size, _), (is_used, _)) = (self.index(key.1), self.test(condition));
            let length = key.1.as_constant().map(|size| format!(", which has {size} elements")).unwrap_or_default();
            let fault = self.writer.fault(format!("{}: an index is out of range for axis {axis}{length}", node.origin));
            let check = format!("checked_index<Index>({}, {size}, {is_used}, {fault})", key.0);
            let atom = Atom::Index { id: self.fresh(), extent: key.1 };
            let name = self.define(Stage::Arithmetic, "Index", &check);
            self.atoms.insert(atom, (name, Stage::Arithmetic));
            atom.into()
        });
        self.checked.insert(key, at[axis]);
        self.evaluate(node.inputs[0], &Position::at(at, &data.shape), condition)
    }

    /// An elementwise node.
    fn compute(&mut self, value: Value, operands: &[Element]) -> Element {
        let graph = self.writer.graph;
        let (node, dtype) = (&graph[value], graph[value].dtype);
        let from = graph[node.inputs[0]].dtype;
        let text = |operand: &Element| match operand.is_unrounded && node.op.rounds_operands() {
            true => narrowed(from, &operand.text),
            false => operand.text.clone(),
        };
        let arguments = operands.iter().map(text).collect::<Vec<_>>().join(", ");
        match &node.op {
            Op::Select => self.choose(dtype, &operands[0].text, &operands[1], &operands[2]),
            Op::Cast => {
                let wide = self.variable(dtype, &converted(from, dtype, &arguments));
                Element { text: narrowed(dtype, &wide), is_unrounded: false, before_rounding: Some(wide) }
            }
            Op::Bitcast => {
                let bits = format!("bit_cast<{}>({}({arguments}))", stored_type(dtype), stored_type(from));
                Element::exact(self.variable(dtype, &format!("{}({bits})", computed_type(dtype))))
            }
            _ => {
                let call = self.writer.shortcut(value, &operands[0].text);
                let is_rounded = self.writer.lowering.quantizes_dynamically()
                    && (&node.op, dtype) == (&Op::Binary(Binary::Mul), DType::F32);
                let function = if is_rounded { "__fmul_rn".into() } else { function(&node.op) };
                let call = call.unwrap_or_else(|| format!("{function}({arguments})"));
                let call = if dtype.bits() < 8 { narrowed(dtype, &call) } else { call };
                Element::computed(self.variable(dtype, &call), dtype)
            }
        }
    }
}
