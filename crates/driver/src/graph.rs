//! CUDA graphs, captured from a stream. Capture turns early launches into programmatic edges.

use std::ptr::{null, null_mut};

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUgraph, CUgraphExec, CUgraphNode, CUstreamCaptureMode};
use parking_lot::{RwLock, RwLockReadGuard};

use crate::library::call;
use crate::{Arguments, Context, Error, Geometry, Kernel, Result, Stream};

/// Held for reading by each capture.
pub(crate) static CAPTURING: RwLock<()> = RwLock::new(());

/// While this lives, work queued on the stream is recorded instead of run. Other threads are not held up.
pub struct Capture<'a> {
    stream: &'a Stream,
    /// Also keeps the capture on the thread that began it, as the driver demands.
    _capturing: RwLockReadGuard<'static, ()>,
    ended: bool,
}

/// One kernel's launch in a [`Graph`].
#[derive(Clone, Copy)]
pub struct Node(CUgraphNode);

// SAFETY: a node is only a name for part of its graph.
unsafe impl Send for Node {}

impl<'a> Capture<'a> {
    /// Starts to record.
    pub fn begin(stream: &'a Stream) -> Result<Self> {
        let _capturing = CAPTURING.read();
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the handle is live.
        unsafe { call!(stream.context.api, cuStreamBeginCapture_v2(stream.raw, mode)) }?;
        Ok(Self { stream, _capturing, ended: false })
    }

    /// The node of the kernel that was just launched.
    pub fn last_node(&self) -> Result<Node> {
        let (api, raw) = (self.stream.context.api, self.stream.raw);
        let (mut status, mut nodes, mut edges, mut count) = (0, null(), null(), 0);
        // SAFETY: the optional results are null, and `nodes` holds `count` handles until the next call on the stream.
        unsafe {
            call!(
                api,
                cuStreamGetCaptureInfo_v3(raw, &mut status, null_mut(), null_mut(), &mut nodes, &mut edges, &mut count)
            )?;
            if count == 1 {
                return Ok(Node(*nodes));
            }
        }
        Err(Error::Call { call: "cuStreamGetCaptureInfo", reason: format!("the capture ends in {count} nodes") })
    }

    /// Stops recording, and makes the graph.
    pub fn finish(mut self) -> Result<Graph> {
        let mut graph = self.end()?;
        // SAFETY: the graph is live.
        unsafe { call!(graph.context.api, cuGraphInstantiateWithFlags(&mut graph.executable, graph.nodes, 0)) }?;
        Ok(graph)
    }

    fn end(&mut self) -> Result<Graph> {
        self.ended = true;
        let (context, mut nodes) = (self.stream.context, null_mut());
        // SAFETY: this thread began the capture.
        unsafe { call!(context.api, cuStreamEndCapture(self.stream.raw, &mut nodes)) }?;
        Ok(Graph { context, nodes, executable: null_mut() })
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        // Ending frees the stream for other work even when it fails.
        if !self.ended {
            let _ = self.end();
        }
    }
}

/// Recorded work that is launched in one call.
pub struct Graph {
    context: &'static Context,
    /// Kept because its nodes name those of the executable.
    nodes: CUgraph,
    executable: CUgraphExec,
}

// SAFETY: a graph may move between threads as long as one uses it at a time.
unsafe impl Send for Graph {}

impl Graph {
    /// Queues the set-up that the first launch would otherwise wait for.
    pub fn upload(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the handles are live, and nothing runs.
        unsafe { call!(self.context.api, cuGraphUpload(self.executable, stream.raw)) }
    }

    /// # Safety
    /// What each captured call required must hold again.
    pub unsafe fn launch(&mut self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.api, cuGraphLaunch(self.executable, stream.raw)) }
    }

    /// Gives a kernel new arguments for later launches of the graph.
    ///
    /// # Safety
    /// `node` must be this graph's, and the arguments must match the kernel's parameters.
    pub unsafe fn patch(
        &mut self,
        node: Node,
        kernel: &Kernel,
        geometry: &Geometry,
        arguments: &Arguments,
    ) -> Result<()> {
        let Geometry { grid, threads, shared_bytes, .. } = *geometry;
        let parameters = CUDA_KERNEL_NODE_PARAMS {
            func: kernel.function,
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes,
            kernelParams: arguments.pointers(),
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        };
        // SAFETY: the caller's promise.
        unsafe { call!(self.context.api, cuGraphExecKernelNodeSetParams_v2(self.executable, node.0, &parameters)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: we own both handles, and the driver lets a launch in flight finish.
        self.context.release(|api| unsafe {
            if !self.executable.is_null() {
                (api.cuGraphExecDestroy)(self.executable);
            }
            (api.cuGraphDestroy)(self.nodes)
        });
    }
}
