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
    let (program, shared, buffers, uses, sought, in_step) = Default::default();
    let mut lowering = Lowering { graph: &graph, target, program, shared, buffers, sought, step: 0, uses, in_step };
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
    lowering.program.in_place = lowering.in_place();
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
    /// The pairs `(stored, loaded)` of one kernel in which each thread overwrites only what it has read itself.
    in_step: Vec<(BufferId, BufferId)>,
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
        faults.iter().position(|known| *known == message).map(|number| number + 1).unwrap_or_else(|| {
            faults.push(message);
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
        let pair = (self.pointer(stored).buffer, self.pointer(loaded).buffer);
        self.in_step.push(pair);
    }

    /// Whether `stored` is an output that its kernel may write over the input `loaded`.
    pub fn may_overwrite(&self, stored: BufferId, loaded: BufferId) -> bool {
        let roles = (&self.program.buffers[stored].role, &self.program.buffers[loaded].role);
        matches!(roles, (Role::Output(_), Role::Input(_))) && self.in_step.contains(&(stored, loaded))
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

    /// The outputs and inputs where nothing of the input is needed once the output is written.
    fn in_place(&self) -> Vec<(usize, usize)> {
        let used = |(id, buffer): (BufferId, &Buffer)| Some((id, buffer.role.clone(), *self.uses.get(&id)?));
        let buffers: Vec<_> = self.program.buffers.iter().enumerate().filter_map(used).collect();
        let mut pairs = Vec::new();
        for (stored, role, (written, _)) in &buffers {
            let Role::Output(output) = role else { continue };
            for (loaded, role, (_, read)) in &buffers {
                if let Role::Input(input) = role
                    && (read < written || read == written && self.in_step.contains(&(*stored, *loaded)))
                {
                    pairs.push((*output, *input));
                }
            }
        }
        pairs
    }
}
