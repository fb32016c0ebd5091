//! Runs a model: finds or compiles the plan of each segment in turn, and carries values from one to the next.

mod ahead;
mod backend;
mod cache;
mod lists;
mod menu;
mod plan;
mod values;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use sardonyx_cuda::Gpu;
use sardonyx_ir::{Error, Graph, Result, Tensor, bail, ensure};
use sardonyx_onnx::{End, Item, Layout, Model, Next, Source};
use smallvec::SmallVec;

use self::backend::Backend;
use self::cache::{Cache, Link, Signature, Start};
use self::plan::{Choice, Plan};
pub use self::values::{Data, Destination, Supplier, Value};
use self::values::{HostCopies, Register, Registers};

/// The most causes that the refusal of a model lists.
const MOST_REFUSALS: usize = 100;

/// A list that is short in most models, and then needs no allocation.
type List<T> = SmallVec<[T; 8]>;

pub(crate) struct Engine {
    model: Model,
    backend: Backend,
    cache: Cache,
    /// How many segments have been run.
    draws: AtomicU64,
    /// Whether the kernels of later segments have been compiled ahead.
    has_foreseen: AtomicBool,
}

/// Fails for a model that can't run, with every cause that can be found.
pub(crate) fn refuse_if_unable(model: &Model) -> Result<()> {
    let refusals = model.refusals(&evaluate_alone);
    if refusals.is_empty() {
        return Ok(());
    }
    let mut causes: Vec<String> = refusals.iter().take(MOST_REFUSALS).map(Error::to_string).collect();
    causes.extend((refusals.len() > MOST_REFUSALS).then(|| format!("and {} more", refusals.len() - MOST_REFUSALS)));
    let message = match &causes[..] {
        [cause] => cause.clone(),
        _ => format!("the model can't be run, for {} reasons:\n  {}", refusals.len(), causes.join("\n  ")),
    };
    let is_valid = refusals.iter().any(|refusal| matches!(refusal, Error::Unsupported(_)));
    Err(if is_valid { Error::Unsupported(message) } else { Error::Model(message) })
}

/// The segments of a run with these inputs, as far as they can be told without running it.
#[cfg(any(test, feature = "command"))]
pub(crate) fn outline(model: &Model, inputs: &[Value]) -> Vec<Result<sardonyx_onnx::Segment>> {
    model.outline(&layouts(inputs), &evaluate_alone)
}

fn evaluate_alone(graph: &Graph) -> Result<Tensor> {
    plan::evaluate(graph, &HostCopies::of(&[]))
}

/// Whether an output goes into an input's buffer, as a decoder's cache does. Its memory is better left to that cache.
fn updates_in_place(inputs: &[Value], outputs: &[Destination]) -> bool {
    inputs.iter().flat_map(Item::tensors).any(|input| {
        let Data::Device(input) = input else { return false };
        outputs.iter().any(|output| matches!(output, Destination::Into(buffer) if buffer.address() == input.address()))
    })
}

fn first_registers<'a>(inputs: &'a [Value], draw: Register<'a>) -> Registers<'a> {
    inputs.iter().flat_map(Item::tensors).map(Register::Given).chain([draw]).collect()
}

fn layouts(inputs: &[Value]) -> Vec<Item<Layout<'_>>> {
    inputs.iter().map(|input| input.map(|data| (data.dtype(), data.shape()))).collect()
}

impl Engine {
    pub fn new(model: Model, gpu: Option<Gpu>, options: &crate::Options) -> Self {
        let draws = AtomicU64::new(if model.is_seeded() { 0 } else { RandomState::new().hash_one(()) });
        Self { model, backend: Backend::new(gpu, options), cache: Cache::default(), draws, has_foreseen: false.into() }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Runs the model with a value for each input and a destination for each output. `cancelled` is asked between
    /// segments.
    ///
    /// Only the last segment writes to the caller's buffers, so they may be those of inputs.
    pub fn run(&self, inputs: &[Value], outputs: &[Destination], cancelled: &dyn Fn() -> bool) -> Result<Vec<Value>> {
        let mut registers = first_registers(inputs, self.draw());
        let start = self.start(inputs, outputs, &registers)?;
        let mut chosen;
        let mut choice = match &start.choice {
            Some(choice) => choice,
            None => {
                chosen = self.choose(start.link(), &start.symbols, &registers)?;
                &chosen
            }
        };
        if matches!(choice.plan.end, End::Next(_)) {
            self.compile_multiples(start.link(), start.symbols.len(), choice, &registers);
        }
        loop {
            let next = match &choice.plan.end {
                End::Return(results) => return self.finish(choice, results, &mut registers, outputs),
                End::Next(next) => next,
            };
            registers = self.advance(choice, next, registers)?;
            ensure!(!cancelled(), Cancelled, "the run was cancelled");
            let symbols: List<i64> = next.symbols.iter().map(|dim| dim.eval(&choice.symbols)).collect();
            let link = Link::new(&next.entry, &choice.plan.next);
            let following = self.choose(link, &symbols, &registers)?;
            self.compile_multiples(link, symbols.len(), &following, &registers);
            chosen = following;
            choice = &chosen;
        }
    }

    /// Compiles the plan with which such a run would start.
    #[cfg(feature = "generate")]
    pub fn prepare(&self, inputs: &[Value], outputs: &[Destination]) -> Result<()> {
        self.start(inputs, outputs, &first_registers(inputs, Register::Draw(0))).map(drop)
    }

    fn draw<'a>(&self) -> Register<'a> {
        Register::Draw(self.draws.fetch_add(1, Ordering::Relaxed))
    }

    /// What inputs of these types and sizes lead to. They are checked only when they are new.
    fn start(&self, inputs: &[Value], outputs: &[Destination], registers: &Registers) -> Result<Arc<Start>> {
        let signature = Signature::new(inputs, outputs);
        if let Some(start) = self.cache.recall(&signature) {
            return Ok(start);
        }
        let is_in_place = updates_in_place(inputs, outputs);
        if is_in_place {
            self.backend.save_memory();
        }
        let wanted = outputs.iter().map(|output| !matches!(output, Destination::Skip)).collect();
        let (entry, symbols) = self.model.enter(&layouts(inputs), wanted)?;
        let mut start = Start { signature, entry, stage: Default::default(), symbols, choice: None };
        start.choice = Some(self.choose(start.link(), &start.symbols, registers)?)
            .filter(|choice| choice.plan.depends_only_on_sizes());
        if start.choice.as_ref().is_some_and(|choice| matches!(choice.plan.end, End::Return(_)))
            && self.backend.compiles_kernels()
            && let Some(varying) = self.cache.widen(start.link(), &start.symbols)
            && !is_in_place
        {
            self.compile_around(start.link(), &start.symbols, &varying);
        }
        Ok(self.cache.remember(start))
    }

    /// The plan that suits these symbols and inputs, which is compiled if there is none yet.
    fn choose(&self, link: Link, symbols: &[i64], inputs: &Registers) -> Result<Choice> {
        let (menu, inputs) = (self.cache.menu(link), &HostCopies::of(inputs));
        for plan in menu.candidates(symbols) {
            if let Some(choice) = Choice::new(plan, symbols, inputs)? {
                self.cache.touch(plan);
                return Ok(choice);
            }
        }
        let segment = self.model.trace(link.entry, symbols, &|graph| plan::evaluate(graph, inputs))?;
        tracing::debug!(nodes = segment.graph.nodes.len(), ?symbols, "compiling a plan");
        let compiled = self.backend.compile(&segment.graph, &|| self.foresee(&segment))?;
        let plan = Arc::new(Plan::new(segment, compiled, &self.backend)?);
        self.cache.insert(link.entry, plan.clone());
        // A third plan means that sizes vary widely, so others near these will follow.
        if menu.plans.len() >= 2 && !symbols.is_empty() {
            plan.rehearse();
        }
        Ok(Choice::as_traced(plan))
    }

    /// Runs a segment that is not the last, and gives the next one's inputs.
    fn advance<'a>(&self, choice: &Choice, next: &Next, mut inputs: Registers<'a>) -> Result<Registers<'a>> {
        self.backend.bring_near(&choice.plan, &mut inputs)?;
        let destinations: List<&Destination> = choice.plan.destinations.iter().collect();
        let outputs = self.backend.run(choice, &mut inputs, &destinations)?;
        let mut stepped = lists::take_steps(next, &choice.symbols, &mut inputs, &outputs)?;
        let take = |register: &mut Register<'a>| std::mem::replace(register, Register::Pile(Vec::new()));
        let hand_over = |source: &Source| match *source {
            Source::Input(number) => Ok(take(&mut inputs[number])),
            Source::Output(number) => Ok(Register::Made(outputs[number].clone())),
            Source::Pile { below, top } => Register::pile(below.map(|below| take(&mut inputs[below])), &outputs[top]),
            Source::ListStep(number) => Ok(take(&mut stepped[number])),
        };
        next.inputs.iter().map(hand_over).chain([Ok(self.draw())]).collect()
    }

    /// Runs the last segment, and gives the model's outputs.
    fn finish(
        &self,
        choice: &Choice,
        results: &[Item<usize>],
        inputs: &mut Registers,
        outputs: &[Destination],
    ) -> Result<Vec<Value>> {
        let supply = |(position, (result, destination)): (usize, (&Item<usize>, &Destination))| {
            let Destination::Supplied(supplier) = destination else { return Ok(destination.clone()) };
            let name = &self.model.outputs[position].name;
            let Item::Tensor(number) = result else {
                bail!(Input, "output {name:?} is no tensor, so it has no buffer")
            };
            let (dtype, shape) = choice.output(*number);
            let chosen = supplier.0(position, dtype, shape)?;
            let is_place = !matches!(chosen, Destination::Skip | Destination::Supplied(_));
            ensure!(is_place, Input, "the supplier of output {name:?} chose {chosen:?}, which is no place");
            Ok(chosen)
        };
        let supplied: Vec<_>;
        let outputs = if outputs.iter().any(|destination| matches!(destination, Destination::Supplied(_))) {
            supplied = results.iter().zip(outputs).enumerate().map(supply).collect::<Result<_>>()?;
            &supplied
        } else {
            outputs
        };
        let mut destinations = List::new();
        for ((result, destination), port) in results.iter().zip(outputs).zip(&self.model.outputs) {
            if let Destination::Into(buffer) = destination {
                let name = &port.name;
                let Item::Tensor(number) = result else {
                    bail!(Input, "output {name:?} is no tensor, so it can't go into a buffer")
                };
                let (dtype, shape) = choice.output(*number);
                let fits = (dtype, shape) == (buffer.dtype(), buffer.shape());
                ensure!(fits, Input, "output {name:?} is {dtype}{shape:?}, but the buffer bound to it is {buffer:?}");
            }
            destinations.extend(result.tensors().iter().map(|_| destination));
        }
        let mut made = self.backend.run(choice, inputs, &destinations)?.into_iter();
        let mut next = |_: &usize| made.next().ok_or_else(|| Error::Internal("a segment lacks an output".into()));
        results.iter().map(|result| result.try_map(&mut next)).collect()
    }
}
