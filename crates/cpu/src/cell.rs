//! Recurrent layers, a step at a time.

use sardonyx_ir::{Cell, Result, Tensor};

use crate::Plan;
use crate::matmul::matmul;
use crate::movement::concat;
use crate::source::Source;

/// What [`sardonyx_ir::Builder::recur`] describes. `shape` is the result's.
pub(crate) fn run_cell(cell: &Cell, inputs: Vec<Source>, shape: &[usize]) -> Result<Source> {
    let [steps, batch, layers, hidden] = [shape[1], shape[2], shape[3], shape[4]];
    let (formula, count) = (Plan::new(&cell.formula)?, batch * hidden);
    let (initial, weights) = (inputs[0].to_tensor()?, inputs[1].to_tensor()?);
    let pitch = hidden.next_multiple_of(Cell::ROW_MULTIPLE);
    let width = weights.count() / (layers * pitch);
    let operands =
        inputs.into_iter().skip(2).map(|operand| operand.into_strided(&shape[1..])).collect::<Result<Vec<_>>>()?;

    let mut histories: Vec<Vec<Source>> = vec![Vec::new(); shape[0]];
    for (layer, &is_backwards) in cell.backwards.iter().enumerate() {
        let transposed =
            Source::view(&weights, (layer * width * pitch) as isize, &[hidden, width], &[1, pitch as isize]);
        let state = |number: usize| {
            Source::view(&initial, ((number * layers + layer) * count) as isize, &[count], &[1]).to_tensor()
        };
        let mut states = (0..shape[0]).map(state).collect::<Result<Vec<Tensor>>>()?;
        let mut taken: Vec<Vec<Tensor>> = vec![Vec::new(); steps];
        for step in (0..steps).map(|step| if is_backwards { steps - 1 - step } else { step }) {
            let (last, all) = (states[0].clone().into(), transposed.clone());
            let products = matmul(last, &[batch, hidden], all, &[hidden, width])?.to_tensor()?;
            for first in (0..width as isize).step_by(hidden) {
                states.push(Source::view(&products, first, &[batch, hidden], &[width as isize, 1]).to_tensor()?);
            }
            for (array, strides) in &operands {
                let offset = array.layout.offset + step as isize * strides[0] + layer as isize * strides[2];
                states
                    .push(Source::view(&array.data, offset, &[batch, hidden], &[strides[1], strides[3]]).to_tensor()?);
            }
            states = formula.run(&[count as i64], &states)?;
            taken[step].clone_from(&states);
        }
        for (number, history) in histories.iter_mut().enumerate() {
            history.push(concat(taken.iter().map(|states| states[number].clone().into()).collect(), 1)?);
        }
    }
    concat(histories.into_iter().map(|layers| concat(layers, steps * batch)).collect::<Result<_>>()?, 1)
}
