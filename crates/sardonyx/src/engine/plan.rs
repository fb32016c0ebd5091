//! A compiled segment, and the test of whether it suits a run.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::RwLock;
use sardonyx_ir::{DType, Dim, Graph, Guard, Op, Result, Tensor};
use sardonyx_onnx::{End, Layout, Segment, Source};

use super::backend::{Backend, Compiled};
use super::cache::Shortcut;
use super::values::Register;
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
    /// The guards that have turned a run away. Most never do, so these are asked first.
    failed: RwLock<Vec<Guard>>,
    /// The values of the symbols that it was traced for.
    pub hints: Vec<i64>,
    /// Whether it has been chosen for other values.
    has_varied: AtomicBool,
    probes: Vec<Probe>,
    outputs: Vec<(DType, Vec<Dim>)>,
    shapes: Vec<Vec<Dim>>,
}

/// A [`sardonyx_onnx::Probe`] that is ready to run.
struct Probe {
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

    fn evaluate(&self, symbols: &[i64], inputs: &[Register]) -> Result<Tensor> {
        match self {
            Self::Input(number) => inputs[*number].to_host(),
            Self::Graph(plan, reads) => Ok(plan.run(symbols, &on_host(reads, inputs)?)?.remove(0)),
        }
    }
}

/// Computes a value for the tracer. The result is a copy, since a plan may keep it, and inputs may be borrowed.
pub(super) fn evaluate(graph: &Graph, inputs: &[Register]) -> Result<Tensor> {
    let tensor = Formula::new(graph)?.evaluate(&graph.sizes.hints(), inputs)?;
    Tensor::from_storage(tensor.dtype(), tensor.shape(), tensor.bytes().to_vec())
}

/// The inputs with these numbers on the host, with a placeholder for the others.
pub(super) fn on_host(reads: &[usize], inputs: &[Register]) -> Result<Vec<Tensor>> {
    let mut tensors = vec![Tensor::scalar(false); inputs.len()];
    for &number in reads {
        tensors[number] = inputs[number].to_host()?;
    }
    Ok(tensors)
}

impl Plan {
    pub fn new(Segment { graph, probes, shapes, end }: Segment, compiled: Compiled, backend: &Backend) -> Result<Self> {
        let prepare = |probe: sardonyx_onnx::Probe| {
            Ok(Probe { guards: probe.guards, formula: Formula::new(&probe.graph)?, expected: probe.expected })
        };
        let probes = probes.into_iter().map(prepare).collect::<Result<_>>()?;
        let mut destinations = Vec::new();
        if let End::Next(next) = &end {
            destinations.resize(graph.outputs.len(), backend.own_memory());
            let piled = next
                .inputs
                .iter()
                .filter_map(|source| if let Source::Pile { top, .. } = source { Some(top) } else { None });
            piled.chain(&next.read_back).for_each(|&output| destinations[output] = Destination::Host);
        }
        Ok(Self {
            compiled,
            reads: graph.inputs(),
            end,
            destinations,
            next: Shortcut::default(),
            last_used: AtomicU64::default(),
            // Compiling has added to them.
            guards: graph.sizes.guards(),
            failed: RwLock::default(),
            hints: graph.sizes.hints(),
            has_varied: false.into(),
            probes,
            outputs: graph.outputs.iter().map(|&output| (graph[output].dtype, graph[output].shape.clone())).collect(),
            shapes,
        })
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

fn evaluate_shape(shape: &[Dim], symbols: &[i64]) -> Shape {
    shape.iter().map(|size| size.eval(symbols) as usize).collect()
}

impl Choice {
    /// `None` unless the plan is right for these symbols of its entry and these inputs.
    pub fn new(plan: &Arc<Plan>, symbols: &[i64], inputs: &[Register]) -> Result<Option<Self>> {
        if !plan.failed.read().iter().all(|guard| guard.holds(symbols)) {
            return Ok(None);
        }
        let entry_symbols = symbols.len();
        let hold = |guards: &[Guard], symbols: &[i64]| {
            let failed = guards.iter().find(|guard| !guard.holds(symbols));
            if let Some(&guard) = failed.filter(|_| symbols.len() == entry_symbols) {
                plan.failed.write().push(guard);
            }
            failed.is_none()
        };
        let (mut symbols, mut checked) = (symbols.to_vec(), 0);
        for probe in &plan.probes {
            if !hold(&plan.guards[checked..probe.guards], &symbols) {
                return Ok(None);
            }
            checked = probe.guards;
            let value = probe.formula.evaluate(&symbols, inputs)?;
            match &probe.expected {
                Some(expected) if expected.bytes() != value.bytes() => return Ok(None),
                Some(_) => {}
                None => symbols.extend(sardonyx_onnx::Probe::symbols(&value)),
            }
        }
        let allowed = |shape: &Vec<Dim>| Tensor::checked_count(&evaluate_shape(shape, &symbols)).is_ok();
        let suits = hold(&plan.guards[checked..], &symbols) && plan.shapes.iter().all(allowed);
        Ok(suits.then(|| Self::with_symbols(plan.clone(), symbols)))
    }

    pub fn with_symbols(plan: Arc<Plan>, symbols: Vec<i64>) -> Self {
        let shapes = plan.outputs.iter().map(|(_, shape)| evaluate_shape(shape, &symbols)).collect();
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
