//! From a graph to a [`Program`]: optimizes, fuses, and gives each group its kernel and each stored value its buffer.

use rustc_hash::FxHashMap;
use sardonyx_compiler::{Domain, Folder, Group, Strided, fuse, optimize};
use sardonyx_ir::{Dim, Graph, Op, Result, Value};

use crate::codegen::{Shared, Writer, elementwise, rows};
use crate::families;
use crate::program::{Argument, Buffer, BufferId, Kernel, Pointer, Program, Role, Target, Work};

/// The program that computes `graph` on `target`. It holds while the graph's guards do, to which this adds.
pub fn lower(graph: &Graph, target: Target, folder: &Folder) -> Result<Program> {
    let _collecting = graph.sizes.formulas.collect();
    let mut graph = optimize(graph, folder, target.is_hopper())?;
    let groups = fuse(&mut graph, families::opaque);
    let (program, shared, buffers, uses, sought, fault_codes) = Default::default();
    let mut lowering = Lowering { graph: &graph, target, program, shared, buffers, sought, step: 0, uses, fault_codes };
    for (number, &output) in graph.outputs.iter().enumerate() {
        let buffer = lowering.add_buffer(Role::Output(number), graph[output].bytes());
        lowering.place(graph.storage(output), Pointer { buffer, offset: Dim::ZERO });
    }
    families::extreme::prepare(&mut lowering, &groups);
    for group in &groups {
        lowering.step = lowering.program.launches.len();
        match group.anchor {
            Some(anchor) => families::lower(&mut lowering, group, anchor)?,
            None => lowering.generate(group),
        }
    }
    lowering.note_steps();
    Ok(Program { formulas: graph.sizes.formulas.clone(), ..lowering.program })
}

/// A program under construction.
pub(crate) struct Lowering<'g> {
    pub graph: &'g Graph,
    pub target: Target,
    pub program: Program,
    pub sought: families::extreme::Sought,
    /// The latest launch that another kernel may join.
    pub shared: Shared,
    buffers: FxHashMap<Value, Pointer>,
    /// The number of the current group's first launch, and that of the first and last group that uses each buffer.
    step: usize,
    uses: FxHashMap<BufferId, (usize, usize)>,
    fault_codes: FxHashMap<String, usize>,
}

impl Lowering<'_> {
    fn add_buffer(&mut self, role: Role, bytes: Dim) -> BufferId {
        self.program.buffers.push(Buffer { role, bytes });
        self.program.buffers.len() - 1
    }

    /// New memory for a family's own use.
    pub fn scratch(&mut self, bytes: Dim) -> Pointer {
        Pointer { buffer: self.add_buffer(Role::Scratch, bytes), offset: Dim::ZERO }
    }

    /// Whether any kernel finds the range of a tensor. Quantizing by it amplifies a last digit, so all kernels then round
    /// each step as the model spells it: no product is fused with a sum, and GELU goes through the error function.
    pub fn quantizes_dynamically(&self) -> bool {
        !self.sought.is_empty()
    }

    /// Puts `value` in memory that is not its own.
    pub fn place(&mut self, value: Value, pointer: Pointer) {
        self.buffers.insert(value, pointer);
    }

    /// The memory of `value`.
    pub fn pointer(&mut self, value: Value) -> Pointer {
        let value = self.graph.storage(value);
        let pointer = self.buffers.get(&value).copied().unwrap_or_else(|| {
            let role = match &self.graph[value].op {
                Op::Input(number) => Role::Input(*number),
                Op::Constant(tensor) => Role::Weight(tensor.clone()),
                _ => Role::Scratch,
            };
            Pointer { buffer: self.add_buffer(role, self.graph[value].bytes()), offset: Dim::ZERO }
        });
        self.place(value, pointer);
        self.uses.entry(pointer.buffer).or_insert((self.step, self.step)).1 = self.step;
        pointer
    }

    /// The address of a view's first element.
    pub fn start(&mut self, view: &Strided) -> Pointer {
        let base = self.pointer(view.base);
        Pointer { offset: base.offset + (view.offset * self.graph[view.base].dtype.bits()).div_floor(8), ..base }
    }

    /// The code with which a kernel reports `message`.
    pub fn fault(&mut self, message: String) -> usize {
        let faults = &mut self.program.faults;
        *self.fault_codes.entry(message).or_insert_with_key(|message| {
            faults.push(message.clone());
            faults.len()
        })
    }

    fn generate(&mut self, group: &Group) {
        let writer = Writer::new(self, group);
        match group.domain {
            Domain::Elements(count) => elementwise(writer, count, false),
            Domain::Tiles(count) => elementwise(writer, count, true),
            Domain::Rows { rows: count, columns, inner } => rows(writer, count, columns, inner),
        }
    }

    /// Notes that in the current kernel each thread overwrites only those elements of `loaded` that it has read itself,
    /// if `stored` shares its memory.
    pub fn allow_in_place(&mut self, stored: Value, loaded: Value) {
        let (stored, loaded) = (self.pointer(stored).buffer, self.pointer(loaded).buffer);
        let pair = self.ports(stored, loaded);
        self.program.in_place.in_step.extend(pair);
    }

    /// Whether `stored` is an output that its kernel may write over the input `loaded`.
    pub fn may_overwrite(&self, stored: BufferId, loaded: BufferId) -> bool {
        self.ports(stored, loaded).is_some_and(|pair| self.program.in_place.in_step.contains(&pair))
    }

    /// Their numbers, if the buffers are an output and an input.
    fn ports(&self, stored: BufferId, loaded: BufferId) -> Option<(usize, usize)> {
        match (&self.program.buffers[stored].role, &self.program.buffers[loaded].role) {
            (&Role::Output(output), &Role::Input(input)) => Some((output, input)),
            _ => None,
        }
    }

    /// Replaces the last two launches, each a group's only one, by a kernel that does the work of both at once.
    pub fn merge_launches(&mut self, kernel: Kernel) {
        let (Some(second), Some(first)) = (self.program.launches.pop(), self.program.launches.last_mut()) else {
            unreachable!("there are two launches to merge")
        };
        let further: Vec<_> = second.origins.into_iter().filter(|origin| !first.origins.contains(origin)).collect();
        first.origins.extend(further);
        self.step -= 1;
        for argument in &kernel.arguments {
            if let Argument::Pointer(pointer) = argument {
                self.uses.entry(pointer.buffer).and_modify(|span| *span = (self.step.min(span.0), self.step));
            }
        }
        first.work = Work::Kernel(kernel);
    }

    fn note_steps(&mut self) {
        for (&id, &(first, last)) in &self.uses {
            match self.program.buffers[id].role {
                Role::Output(number) => self.program.in_place.first_writes.insert(number, first),
                Role::Input(number) => self.program.in_place.last_reads.insert(number, last),
                Role::Weight(_) | Role::Scratch => continue,
            };
        }
    }
}
