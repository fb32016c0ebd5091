//! Neighbouring steps as one CUDA graph, and the two ways to change its kernels.

use std::ops::Range;
use std::sync::Arc;

use sardonyx_driver::{Amendments, Capture, Context, Graph, Kernel, Node, Result, Stream};

use super::step::Step;

pub(super) struct Replay {
    /// Their positions in the program.
    pub steps: Range<usize>,
    pub graph: Graph,
    changes: Changes,
}

enum Changes {
    /// The driver patches them. There is a node for each step that is a kernel.
    ByHost(Vec<Option<Node>>),
    /// The graph's first kernel applies them.
    ByDevice { amendments: Amendments, _amend: Arc<Kernel> },
}

impl Replay {
    /// A graph that launches as quickly as can be. `all` are the program's steps, of which these must be up to date.
    pub fn plain(stream: &Stream, all: &mut [Step], steps: Range<usize>) -> Result<Self> {
        let (capture, mut nodes, mut after_kernel) = (Capture::begin(stream)?, Vec::new(), false);
        for step in &mut all[steps.clone()] {
            // SAFETY: the launch is only recorded.
            unsafe { step.launch(stream, after_kernel) }?;
            after_kernel = step.as_kernel().is_some();
            nodes.push(after_kernel.then(|| capture.last_node()).transpose()?);
        }
        Ok(Self { steps, graph: capture.finish()?, changes: Changes::ByHost(nodes) })
    }

    /// A graph of kernels alone that changes as quickly as can be.
    pub fn amendable(
        context: &'static Context,
        stream: &Stream,
        all: &mut [Step],
        steps: Range<usize>,
        amend: Arc<Kernel>,
    ) -> Result<Self> {
        let kernels: Vec<_> = all[steps.clone()].iter_mut().filter_map(Step::as_kernel).collect();
        let arguments: Vec<_> = kernels.iter().map(|(.., arguments)| &**arguments).collect();
        let mut amendments = Amendments::new(context, &arguments)?;
        let capture = Capture::begin(stream)?;
        // SAFETY: the launches are only recorded, and the replay keeps the table and `amend`.
        unsafe {
            amendments.apply(stream, &amend)?;
            for (kernel, geometry, arguments) in kernels {
                amendments.launch(stream, kernel, geometry, arguments)?;
            }
        }
        let mut graph = capture.finish()?;
        graph.upload(stream)?;
        Ok(Self { steps, graph, changes: Changes::ByDevice { amendments, _amend: amend } })
    }

    /// Makes later launches follow `step`, which is the one at this position in the program.
    ///
    /// # Safety
    /// No launch of the graph may be under way.
    pub unsafe fn follow(&mut self, position: usize, step: &mut Step) -> Result<()> {
        let Some((kernel, geometry, arguments)) = step.as_kernel() else { return Ok(()) };
        let number = position - self.steps.start;
        // SAFETY: the caller's promise, and the node is this step's.
        unsafe {
            match &mut self.changes {
                Changes::ByHost(nodes) => {
                    nodes[number].map_or(Ok(()), |node| self.graph.patch(node, kernel, geometry, arguments))?
                }
                Changes::ByDevice { amendments, .. } => amendments.amend(number, geometry, arguments),
            }
        }
        Ok(())
    }
}
