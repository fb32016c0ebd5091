//! Holds the sequences of loops between segments, and takes the steps that segments ask for.

use std::sync::Arc;

use sardonyx_ir::{Dim, Result, Tensor, bail};
use sardonyx_onnx::{ListStep, Next, Source};

use super::Data;
use super::values::Register;

/// What each of the steps before `next` gives. A list that nothing else needs is changed in place.
pub(super) fn take_steps<'a>(
    next: &Next,
    symbols: &[i64],
    inputs: &mut [Register<'a>],
    outputs: &[Data],
) -> Result<Vec<Register<'a>>> {
    let at = |position: &Dim| position.eval(symbols) as usize;
    let take_step = |(number, step): (usize, &ListStep)| {
        Ok(match step {
            ListStep::Fetch { list, position } => {
                Register::Made(Data::clone(&tensors(&mut inputs[*list])?[at(position)]))
            }
            &ListStep::Describe { list, ref start, count, width } => {
                let mut table = vec![-1; count * width];
                for (row, tensor) in table.chunks_mut(width).zip(&tensors(&mut inputs[list])?[at(start)..]) {
                    row.iter_mut().zip(tensor.shape()).for_each(|(entry, &size)| *entry = size as i64);
                }
                Register::Made(Data::Host(Tensor::new(&[count, width], table)?))
            }
            ListStep::Change { list, changes } => {
                let is_needed = |list| {
                    next.inputs.contains(&Source::Input(list))
                        || next.list_steps[number + 1..].iter().any(|later| later.list() == Some(list))
                };
                let mut changed = match *list {
                    Some(list) if is_needed(list) => tensors(&mut inputs[list])?.clone(),
                    Some(list) => std::mem::take(tensors(&mut inputs[list])?),
                    None => Vec::new(),
                };
                for (position, source) in changes {
                    match source {
                        Some(source) => changed.insert(at(position), Arc::new(tensor(*source, inputs, outputs)?)),
                        None => drop(changed.remove(at(position))),
                    }
                }
                Register::List(changed)
            }
        })
    };
    next.list_steps.iter().enumerate().map(take_step).collect()
}

fn tensors<'r>(register: &'r mut Register) -> Result<&'r mut Vec<Arc<Data>>> {
    let Register::List(tensors) = register else { bail!(Internal, "a tensor is taken for a list") };
    Ok(tensors)
}

fn tensor(source: Source, inputs: &[Register], outputs: &[Data]) -> Result<Data> {
    match source {
        Source::Input(number) => {
            inputs[number].data().cloned().map_or_else(|| inputs[number].to_host().map(Data::Host), Ok)
        }
        Source::Output(number) => Ok(outputs[number].clone()),
        _ => bail!(Internal, "a list is given {source:?}"),
    }
}
