//! A compiled segment, and the test of whether it suits a run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use sardonyx_ir::{
    DType, Dim, Evaluation, Formulas, Graph, Guard, Line, Op, Result, Tensor, Worksheet, WorksheetBuilder,
};
use sardonyx_onnx::{End, Layout, Segment};

use super::backend::{Backend, Compiled};
use super::cache::Shortcut;
use super::values::HostCopies;
use super::{Destination, List};

pub(super) struct Plan {
    pub compiled: Compiled,
    /// The numbers of the inputs that it reads.
    pub reads: Vec<usize>,
    pub end: End,
    /// Where its outputs go, if another segment follows.
    pub destinations: Vec<Destination>,
    pub next: Shortcut,
    /// The cache's clock when this was last chosen.
    pub last_used: AtomicU64,
    pub guards: Vec<Guard>,
    /// The values of the symbols that it was traced for.
    pub hints: Vec<i64>,
    /// Whether it has been chosen for other values.
    has_varied: AtomicBool,
    probes: Vec<Probe>,
    /// Of what follows, in that order.
    worksheet: Worksheet,
    /// The guards after the entry's.
    later_guards: Vec<Line>,
    outputs: Vec<(DType, List<Line>)>,
    shapes: Vec<List<Line>>,
    /// Keeps its sizes valid.
    _formulas: Formulas,
}

/// A [`sardonyx_onnx::Probe`] that is ready to run.
struct Probe {
    /// How many of the plan's guards come before it.
    guards: usize,
    formula: Formula,
    expected: Option<Tensor>,
}

/// A small graph with one output, on the host.
enum Formula {
    Input(usize),
    Graph(sardonyx_cpu::Plan, Vec<usize>),
}

impl Formula {
    fn new(graph: &Graph) -> Result<Self> {
        Ok(match graph[graph.outputs[0]].op {
            Op::Input(number) => Self::Input(number),
            _ => Self::Graph(sardonyx_cpu::Plan::new(graph)?, graph.inputs()),
        })
    }

    fn evaluate(&self, symbols: &[i64], inputs: &HostCopies) -> Result<Tensor> {
        match self {
            Self::Input(number) => inputs.get(*number),
            Self::Graph(plan, reads) => Ok(plan.run(symbols, &inputs.only(reads)?)?.remove(0)),
        }
    }
}

/// Computes a value for the tracer. The result is a copy, since a plan may keep it, and inputs may be borrowed.
pub(super) fn evaluate(graph: &Graph, inputs: &HostCopies) -> Result<Tensor> {
    let tensor = Formula::new(graph)?.evaluate(&graph.sizes.hints(), inputs)?;
    Tensor::from_storage(tensor.dtype(), tensor.shape(), tensor.bytes().to_vec())
}

impl Plan {
    pub fn new(Segment { graph, probes, shapes, end }: Segment, compiled: Compiled, backend: &Backend) -> Result<Self> {
        let prepare = |probe: sardonyx_onnx::Probe| {
            Ok(Probe { guards: probe.guards, formula: Formula::new(&probe.graph)?, expected: probe.expected })
        };
        let probes: Vec<Probe> = probes.into_iter().map(prepare).collect::<Result<_>>()?;
        // Compiling has added to the guards.
        let (guards, mut builder) = (graph.sizes.guards(), WorksheetBuilder::default());
        let later_guards = guards[probes.first().map_or(guards.len(), |probe| probe.guards)..]
            .iter()
            .map(|&guard| builder.guard(guard))
            .collect();
        let mut shape = |sizes: &Vec<Dim>| sizes.iter().map(|&size| builder.dim(size)).collect();
        let outputs = graph.outputs.iter().map(|&output| (graph[output].dtype, shape(&graph[output].shape))).collect();
        let shapes = shapes.iter().map(shape).collect();
        let mut destinations = Vec::new();
        if let End::Next(next) = &end {
            destinations.resize(graph.outputs.len(), backend.own_memory());
            for &top in &next.gathered {
                let layer = &graph[graph.outputs[top]];
                destinations[top] = backend.memory_for_layer(layer.dtype, graph.sizes.hint(layer.count()) as usize);
            }
            next.read_back.iter().for_each(|&output| destinations[output] = Destination::Host);
        }
        Ok(Self {
            compiled,
            reads: graph.inputs(),
            end,
            destinations,
            next: Shortcut::default(),
            last_used: AtomicU64::default(),
            guards,
            hints: graph.sizes.hints(),
            has_varied: false.into(),
            probes,
            worksheet: builder.finish(),
            later_guards,
            outputs,
            shapes,
            _formulas: graph.sizes.formulas.clone(),
        })
    }

    /// The guards that come before any probe, and so concern only the symbols of its entry.
    pub fn entry_guards(&self) -> &[Guard] {
        &self.guards[..self.guards.len() - self.later_guards.len()]
    }

    /// Whether the inputs' values have no say in which runs it suits.
    pub fn depends_only_on_sizes(&self) -> bool {
        self.probes.is_empty()
    }

    pub fn kernel_sources(&self) -> Vec<Arc<str>> {
        let Compiled::Gpu(executable) = &self.compiled else { return Vec::new() };
        executable.program().kernels().map(|kernel| kernel.source.clone()).collect()
    }

    /// Readies it for sizes that it has not run yet. That only saves time, so a failure is left for a run to report.
    pub fn rehearse(&self) {
        if let Compiled::Gpu(executable) = &self.compiled {
            let _ = executable.rehearse(&self.hints);
        }
    }

    fn shape(&self, sizes: &[Line], evaluation: &mut Evaluation, symbols: &[i64]) -> Shape {
        sizes.iter().map(|&size| self.worksheet.value(size, evaluation, symbols) as usize).collect()
    }

    /// Whether two plans of one entry serve the same runs.
    pub fn repeats(&self, other: &Self) -> bool {
        self.guards == other.guards && self.depends_only_on_sizes() && other.depends_only_on_sizes()
    }
}

/// A plan with the values of its symbols for one run.
pub(super) struct Choice {
    pub plan: Arc<Plan>,
    pub symbols: Vec<i64>,
    shapes: Vec<Shape>,
}

type Shape = List<usize>;

impl Choice {
    /// `None` unless the plan, whose [entry guards](Plan::entry_guards) hold, is right for these symbols and inputs.
    pub fn new(plan: &Arc<Plan>, symbols: &[i64], inputs: &HostCopies) -> Result<Option<Self>> {
        let (mut symbols, mut evaluation) = (symbols.to_vec(), Evaluation::default());
        let (mut guards, mut checked) = (plan.later_guards.iter(), plan.entry_guards().len());
        let mut hold_up_to = |end: usize, symbols: &[i64]| {
            let mut next = guards.by_ref().take(end - std::mem::replace(&mut checked, end));
            next.all(|&guard| plan.worksheet.value(guard, &mut evaluation, symbols) == 1)
        };
        for probe in &plan.probes {
            if !hold_up_to(probe.guards, &symbols) {
                return Ok(None);
            }
            let value = probe.formula.evaluate(&symbols, inputs)?;
            match &probe.expected {
                Some(expected) if expected.bytes() != value.bytes() => return Ok(None),
                Some(_) => {}
                None => symbols.extend(sardonyx_onnx::Probe::symbols(&value)),
            }
        }
        if !hold_up_to(plan.guards.len(), &symbols) {
            return Ok(None);
        }
        let allowed = |shape: &List<Line>| Tensor::checked_count(&plan.shape(shape, &mut evaluation, &symbols)).is_ok();
        Ok(plan.shapes.iter().all(allowed).then(|| Self::with_symbols(plan.clone(), symbols, evaluation)))
    }

    /// The plan with the symbols that it was traced for.
    pub fn as_traced(plan: Arc<Plan>) -> Self {
        let symbols = plan.hints.clone();
        Self::with_symbols(plan, symbols, Evaluation::default())
    }

    fn with_symbols(plan: Arc<Plan>, symbols: Vec<i64>, mut evaluation: Evaluation) -> Self {
        let shapes = plan.outputs.iter().map(|(_, shape)| plan.shape(shape, &mut evaluation, &symbols)).collect();
        Self { plan, symbols, shapes }
    }

    /// Whether these are the first symbols to be asked about that its plan was not traced for.
    pub fn is_first_to_vary(&self) -> bool {
        let Plan { has_varied, hints, .. } = &*self.plan;
        !has_varied.load(Ordering::Relaxed) && self.symbols != *hints && !has_varied.swap(true, Ordering::Relaxed)
    }

    pub fn output(&self, number: usize) -> Layout<'_> {
        (self.plan.outputs[number].0, &self.shapes[number])
    }
}
