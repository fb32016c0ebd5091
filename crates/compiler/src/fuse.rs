//! Groups a graph's nodes into kernels.
//!
//! The nodes are visited last to first, so when one is placed, every kernel that reads it is known, and how. It is
//! computed inside those kernels if that wastes little, and is otherwise stored: by the first kernel that reads it, if
//! that one visits each of its elements anyway, or by a new kernel.

use sardonyx_ir::{Binary, Dim, Graph, Node, Op, Value};

use crate::costs::{free_values, is_costly, is_dequantized, is_quantized_sum, is_residual_sum};
use crate::route::{Middle, Route, reduced_lengths};
use crate::{Domain, Group, Opaque, Strided};

/// Bounds on one kernel, which keep its source short and its parameters within CUDA's limit.
const MOST_MEMBERS: usize = 160;
const MOST_STORES: usize = 8;

/// At how many different positions one thread may recompute a value, or look through a view.
const MOST_RECOMPUTED: usize = 2;
const MOST_VIEWED: usize = 16;

/// A join of more parts is stored, not tested part by part wherever it is read.
const MOST_INLINE_PARTS: usize = 4;

/// The longest last axis that one thread computes alone in [`Domain::Tiles`].
const MOST_TILE: i64 = 8;

/// How one kernel reads one value.
#[derive(Clone)]
struct Access {
    group: usize,
    /// One entry for each different chain of views on the way.
    routes: Vec<Route>,
    /// Whether a view on the way repeats its elements.
    repeated: bool,
}

#[derive(Clone, Default)]
struct Demand {
    accesses: Vec<Access>,
    is_output: bool,
    /// The first kernel that needs the value in memory.
    opaque_reader: Option<usize>,
}

/// The kernels that compute the graph, in order. Each output gets memory of its own: where it would share an input's, a
/// constant's or another output's, a copy is added to the graph.
pub fn fuse(graph: &mut Graph, opaque: impl Fn(&Graph, Value) -> Option<Opaque>) -> Vec<Group> {
    let mut demands = vec![Demand::default(); graph.nodes.len()];
    for number in 0..graph.outputs.len() {
        let output = graph.outputs[number];
        let stored = graph.storage(output);
        if graph[output].is_empty() {
            continue;
        } else if demands[stored.0].is_output || graph[stored].is_leaf() {
            graph.outputs[number] = Value(graph.nodes.len());
            graph.nodes.push(Node { op: Op::Cast, inputs: vec![output], ..graph[output].clone() });
            demands.push(Demand { is_output: true, ..Demand::default() });
        } else {
            demands[stored.0].is_output = true;
        }
    }
    let mut fuser =
        Fuser { graph, demands, groups: Vec::new(), free: free_values(graph), reduced: reduced_lengths(graph) };
    for value in graph.values().rev().filter(|&value| !graph[value].is_leaf()) {
        let demand = std::mem::take(&mut fuser.demands[value.0]);
        if demand.needs_memory() || !demand.accesses.is_empty() {
            fuser.place(value, &demand, opaque(graph, value));
        }
    }
    fuser.groups.iter_mut().for_each(|group| group.members.reverse());
    fuser.groups.reverse();
    fuser.groups
}

impl Demand {
    fn needs_memory(&self) -> bool {
        self.is_output || self.opaque_reader.is_some()
    }

    /// Whether one kernel alone reads the value, and through generated code.
    fn is_private(&self) -> bool {
        self.accesses.len() == 1 && !self.needs_memory()
    }

    /// The first kernel that reads the value in any way.
    fn first_reader(&self) -> Option<usize> {
        self.accesses.iter().map(|access| access.group).max().max(self.opaque_reader)
    }

    /// How that kernel reads it, unless it needs the value in memory.
    fn first_access(&self) -> Option<&Access> {
        self.accesses.iter().max_by_key(|access| access.group).filter(|first| Some(first.group) > self.opaque_reader)
    }
}

impl Access {
    /// Whether a thread of the kernel could compute and store the value.
    fn is_in_step(&self) -> bool {
        matches!(self.routes[..], [Route::InStep | Route::Across(_)])
    }
}

/// Groups are numbered as they are made, so a higher number runs earlier.
struct Fuser<'a> {
    graph: &'a Graph,
    demands: Vec<Demand>,
    groups: Vec<Group>,
    free: Vec<bool>,
    reduced: Vec<Option<Dim>>,
}

impl Fuser<'_> {
    fn place(&mut self, value: Value, demand: &Demand, opaque: Option<Opaque>) {
        if opaque.is_none() && !demand.needs_memory() && self.is_worth_inlining(value, &demand.accesses) {
            return demand.accesses.iter().for_each(|access| self.add_member(value, access));
        }
        if let Some(first) = demand.first_access().filter(|first| self.takes_scalar(first, value)) {
            self.groups[first.group].scalars.extend((!demand.is_private()).then_some(value));
            return self.add_member(value, first);
        }
        let host = demand.first_access().filter(|first| self.host(first, value, demand, opaque.as_ref()));
        let (group, route) = match host {
            Some(host) => (host.group, host.routes[0]),
            None => (self.other_group(value, demand, opaque.is_some()), Route::InStep),
        };
        if host.is_none() || !demand.is_private() {
            self.groups[group].stores.push(value);
        }
        match opaque {
            None => self.add_member(value, &Access { group, routes: vec![route], repeated: false }),
            Some(opaque) => self.add_anchor(value, group, opaque),
        }
    }

    /// What a kernel for `value` alone would range over.
    fn own_domain(&self, value: Value) -> Domain {
        let node = &self.graph[value];
        match node.op {
            Op::Reduce(_) => {
                Domain::Rows { rows: node.count(), columns: self.graph[node.inputs[0]].columns(), inner: Dim::ONE }
            }
            _ => Domain::Elements(node.count()),
        }
    }

    /// Makes the first kernel that reads `value` compute it, if it can and should.
    fn host(&mut self, first: &Access, value: Value, demand: &Demand, opaque: Option<&Opaque>) -> bool {
        // A product hides the load of a residual behind its main loop, and then stores the sum in place of its result.
        let is_norm = matches!(self.groups[first.group].domain, Domain::Rows { .. });
        if is_norm && !demand.is_private() && is_residual_sum(self.graph, value) {
            return false;
        }
        match first.routes[..] {
            [Route::InStep] => self.adopt(first.group, value, opaque),
            [Route::Across(middle)] => opaque.is_none() && self.adopt_across(first.group, value, middle),
            _ => false,
        }
    }

    /// The group for a value that none of its readers computes: the next kernel if that can take it on, or a new one.
    fn other_group(&mut self, value: Value, demand: &Demand, is_anchor: bool) -> usize {
        let reader = demand.first_reader();
        let next = self.groups.len().checked_sub(1).filter(|&next| !is_anchor && Some(next) > reader);
        next.filter(|&next| self.join(next, value, reader.is_none())).unwrap_or_else(|| {
            let (stores, scalars, members) = Default::default();
            self.groups.push(Group { domain: self.own_domain(value), anchor: None, stores, scalars, members });
            self.groups.len() - 1
        })
    }

    fn is_worth_inlining(&self, value: Value, accesses: &[Access]) -> bool {
        let node = &self.graph[value];
        let routes = accesses.iter().map(|access| access.routes.len()).max().unwrap_or(0);
        let has_room = accesses.iter().all(|access| self.groups[access.group].members.len() < MOST_MEMBERS);
        let is_repeated = accesses.iter().any(|access| access.repeated && !access.is_in_step());
        let is_centred = || Strided::of(self.graph, node.inputs[1]).repeats(&node.shape);
        let operand_type = || self.graph[node.inputs[0]].dtype;
        match &node.op {
            // A reshape has no memory of its own to be stored in.
            _ if self.graph.is_reshape(value) => true,
            _ if !has_room => false,
            _ if self.free[value.0] => true,
            Op::Reduce(_) => false,
            Op::Reindex(_) => routes <= MOST_VIEWED,
            Op::Concat { .. } => {
                routes <= MOST_VIEWED && accesses.len() <= MOST_RECOMPUTED && node.inputs.len() <= MOST_INLINE_PARTS
            }
            Op::Cast if node.dtype.bits() >= operand_type().bits() => routes <= MOST_VIEWED,
            _ if is_dequantized(self.graph, value) => routes <= MOST_VIEWED,
            _ if is_quantized_sum(self.graph, value) => false,
            Op::Cast if operand_type().is_float() && node.dtype.bits() <= 8 && is_repeated => false,
            // A value less its mean is cheaper to compute again than to store.
            Op::Binary(Binary::Sub) if accesses.len() == MOST_RECOMPUTED && is_centred() => routes == 1,
            op => accesses.len() == 1 && routes <= MOST_RECOMPUTED && !(is_repeated && is_costly(op)),
        }
    }

    /// Whether `value` is one number that each thread of a larger group should work out, which saves it a launch.
    fn takes_scalar(&self, access: &Access, value: Value) -> bool {
        let (host, node) = (&self.groups[access.group], &self.graph[value]);
        let is_map = host.anchor.is_none() && matches!(host.domain, Domain::Elements(count) if count != Dim::ONE);
        let is_scalar = node.op.is_elementwise() && node.count() == Dim::ONE;
        is_map && is_scalar && access.routes.len() <= MOST_VIEWED && self.is_open(access.group, value)
    }

    /// Whether a group can take another member that it stores or that changes its kind.
    fn is_open(&self, group: usize, value: Value) -> bool {
        let group = &self.groups[group];
        // Threads must store whole bytes, which only the plain elementwise kernel sees to.
        let whole_bytes = group.stores.iter().chain([&value]).all(|&stored| self.graph[stored].dtype.bits() >= 8);
        whole_bytes && group.members.len() < MOST_MEMBERS && group.stores.len() + group.scalars.len() < MOST_STORES
    }

    /// Makes a group that reads `value` in step compute it too, if their domains agree.
    fn adopt(&mut self, group: usize, value: Value, opaque: Option<&Opaque>) -> bool {
        let (sizes, host, domain) = (&self.graph.sizes, &self.groups[group], self.own_domain(value));
        let spans =
            |count: Dim, rows: Dim, columns: Dim| sizes.equal(count, rows * columns) || sizes.equal(count, rows);
        let merged = match (host.domain, domain, opaque) {
            _ if !self.is_open(group, value) || crate::stacked_axis(self.graph, value).is_some() => None,
            _ if is_quantized_sum(self.graph, value) && (host.anchor.is_some() || host.domain != domain) => None,
            // Scalars are worked out apart, without the results of a reduction or a tuned kernel.
            _ if !host.scalars.is_empty() && (opaque.is_some() || !matches!(domain, Domain::Elements(_))) => None,
            (Domain::Elements(a), Domain::Elements(b), _) => {
                let allowed = opaque.is_none_or(|opaque| opaque.takes_epilogue && host.anchor.is_none());
                (allowed && sizes.equal(a, b)).then_some(host.domain)
            }
            (Domain::Rows { rows, columns, inner }, Domain::Elements(count), None) => {
                let fits = if inner == Dim::ONE { spans(count, rows, columns) } else { count == rows * columns };
                fits.then_some(host.domain)
            }
            (Domain::Elements(count), Domain::Rows { rows, columns, .. }, None) if host.anchor.is_none() => {
                spans(count, rows, columns).then_some(domain)
            }
            (Domain::Rows { rows: a, columns: b, inner: Dim::ONE }, Domain::Rows { rows, columns, .. }, None) => {
                sizes.same_shape(&[a, b], &[rows, columns]).then_some(domain)
            }
            _ => None,
        };
        merged.inspect(|&merged| self.groups[group].domain = merged).is_some()
    }

    /// The same for a value that the group reads broadcast along a middle axis.
    fn adopt_across(&mut self, group: usize, value: Value, Middle { columns, inner }: Middle) -> bool {
        let (host, rows) = (&self.groups[group], self.graph[value].count());
        let merged = Domain::Rows { rows, columns, inner };
        let fits = match self.own_domain(value) {
            _ if host.anchor.is_some() || !self.is_open(group, value) => false,
            Domain::Rows { columns: own, .. } => {
                own == columns && [merged, Domain::Elements(rows * columns)].contains(&host.domain)
            }
            _ => host.domain == merged,
        };
        if fits {
            self.groups[group].domain = merged;
        }
        fits
    }

    /// Makes a group that doesn't read `value` compute it alongside: twin reductions share their loads, and a short
    /// state that is written by the thread that read it can be updated in place.
    fn join(&mut self, group: usize, value: Value, is_unread: bool) -> bool {
        let (host, domain) = (&self.groups[group], self.own_domain(value));
        let tiles = |value: Value| {
            let (last, outer) = self.graph[value].shape.split_last()?;
            (last.as_constant()? <= MOST_TILE).then(|| Dim::product(outer))
        };
        let is_final = || host.stores.iter().all(|stored| self.graph.outputs.contains(stored));
        let merged = match (host.domain, domain) {
            _ if host.anchor.is_some() || !self.is_open(group, value) => None,
            (Domain::Rows { .. }, Domain::Rows { .. }) => (host.domain == domain).then_some(domain),
            (Domain::Elements(_) | Domain::Tiles(_), Domain::Elements(_)) if is_unread || is_final() => tiles(value)
                .filter(|&count| host.stores.iter().all(|&stored| tiles(stored) == Some(count)))
                .map(Domain::Tiles),
            _ => None,
        };
        merged.inspect(|&merged| self.groups[group].domain = merged).is_some()
    }

    /// Computes `value` in a group, and passes the way that it is read on to its operands.
    fn add_member(&mut self, value: Value, access: &Access) {
        let (graph, node) = (self.graph, &self.graph[value]);
        self.groups[access.group].members.push(value);
        for (number, &input) in node.inputs.iter().enumerate() {
            let repeats = match &node.op {
                Op::Reindex(map) => {
                    let wide = node.shape.iter().filter(|&&size| size != Dim::ONE).count();
                    wide > map.iter().filter(|source| source.steps.iter().any(|&step| step != 0)).count()
                }
                Op::Gather { .. } => number == 0,
                _ => false,
            };
            let reduced = self.reduced[input.0];
            let onward = |so_far: &Route| so_far.onward(graph, value, number, reduced);
            self.note_access(input, access.group, access.routes.iter().map(onward), access.repeated || repeats);
        }
    }

    /// Gives a group its tuned kernel, and passes what that needs on to its operands.
    fn add_anchor(&mut self, value: Value, group: usize, opaque: Opaque) {
        self.groups[group].anchor = Some(value);
        self.groups[group].members.push(value);
        for read in opaque.reads {
            let reader = &mut self.demands[self.graph.storage(read).0].opaque_reader;
            *reader = Some(group).max(*reader);
        }
        for (number, operand) in opaque.computes.into_iter().enumerate() {
            self.note_access(operand, group, [Route::InStep.astray((value, number))].into_iter(), false);
        }
    }

    fn note_access(&mut self, value: Value, group: usize, routes: impl Iterator<Item = Route>, repeated: bool) {
        let accesses = &mut self.demands[value.0].accesses;
        let at = accesses.iter().rposition(|known| known.group == group).unwrap_or_else(|| {
            accesses.push(Access { group, routes: Vec::new(), repeated: false });
            accesses.len() - 1
        });
        let known = &mut accesses[at];
        known.repeated |= repeated;
        known.routes.extend(routes);
        known.routes.sort_unstable();
        known.routes.dedup();
    }
}
