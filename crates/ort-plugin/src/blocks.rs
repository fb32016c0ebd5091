//! The GPU memory that ONNX Runtime holds, and the host tensors that stand in for it during a run.
//!
//! ONNX Runtime uploads a run's inputs, runs the nodes and downloads the outputs, and each of the three would wait for
//! the GPU. Where one part of ours is the whole model, nothing else sees those blocks before the run ends. So an upload
//! only notes its source, the part takes and gives host tensors with a single wait, and a download copies on the host.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use sardonyx::{DeviceTensor, Result, Tensor};

struct Block {
    _memory: DeviceTensor,
    stand_in: Option<Arc<Tensor>>,
}

/// A buffer, and the tensor that stands in for it unless its block has been freed.
type HeldOutput = (DeviceTensor, Weak<Tensor>);

/// By address, which is unique among all GPUs.
static BLOCKS: Mutex<BTreeMap<u64, Block>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// While this thread runs a model that is one part: the outputs that were left on the host.
    static RUN: RefCell<Option<Vec<HeldOutput>>> = const { RefCell::new(None) };
}

/// Keeps `memory` until [`free`] is called with its address.
pub fn lend(memory: DeviceTensor) {
    BLOCKS.lock().insert(memory.address(), Block { _memory: memory, stand_in: None });
}

pub fn free(address: u64) {
    let block = BLOCKS.lock().remove(&address);
    drop(block);
}

pub fn start_run() {
    RUN.set(Some(Vec::new()));
}

/// Whether a host tensor may stand in for the memory at `address`.
pub fn can_wait(address: u64) -> bool {
    RUN.with_borrow(Option::is_some) && BLOCKS.lock().contains_key(&address)
}

/// Lets an input stand in for its upload, where [`can_wait`] allows it.
pub fn hold_input(address: u64, tensor: Tensor) {
    hold(address, Some(Arc::new(tensor)));
}

/// Lets an output stand in for its block until the run ends, where [`can_wait`] allows it.
pub fn hold_output(buffer: DeviceTensor, tensor: Tensor) {
    let (address, tensor) = (buffer.address(), Arc::new(tensor));
    RUN.with_borrow_mut(|run| run.get_or_insert_default().push((buffer, Arc::downgrade(&tensor))));
    hold(address, Some(tensor));
}

fn hold(address: u64, stand_in: Option<Arc<Tensor>>) {
    if let Some(block) = BLOCKS.lock().get_mut(&address) {
        block.stand_in = stand_in;
    }
}

pub fn stand_in(address: u64) -> Option<Arc<Tensor>> {
    BLOCKS.lock().get(&address)?.stand_in.clone()
}

/// Uploads the outputs whose blocks outlive the run: the caller wanted them on the GPU.
pub fn end_run() -> Result<()> {
    for (buffer, tensor) in RUN.take().into_iter().flatten() {
        if let Some(tensor) = tensor.upgrade() {
            hold(buffer.address(), None);
            buffer.write(&tensor)?;
        }
    }
    Ok(())
}
