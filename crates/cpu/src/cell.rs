//! Recurrent layers, a step at a time.

use sardonyx_ir::{Cell, Result, Tensor};

use crate::Plan;
use crate::matmul::matmul;
use crate::movement::concat;
use crate::source::Source;

/// What [`sardonyx_ir::Builder::recur`] describes. `shape` is the result's.
pub(crate) fn run_cell(cell: &Cell, inputs: Vec<Source>, shape: &[usize]) -> Result<Source> {
    let [layers, steps, batch, hidden] = [shape[1], shape[2], shape[3], shape[4]];
    let (formula, count) = (Plan::new(&cell.formula)?, layers * batch * hidden);
    let (initial, weights) = (inputs[0].to_tensor()?, inputs[1].to_tensor()?);
    let width = weights.count() / (layers * hidden);
    let operands =
        inputs.into_iter().skip(2).map(|operand| operand.into_strided(&shape[1..])).collect::<Result<Vec<_>>>()?;

    let transposed =
        Source::view(&weights, 0, &[layers, hidden, width], &[width * hidden, 1, hidden].map(|x| x as isize));

    let state = |number: usize| Source::view(&initial, (number * count) as isize, &[count], &[1]).to_tensor();
    let mut states = (0..shape[0]).map(state).collect::<Result<Vec<Tensor>>>()?;
    let mut history: Vec<Vec<Source>> = vec![Vec::new(); states.len()];
    for step in 0..steps as isize {
        let (last, all) = (states[0].clone().into(), transposed.clone());
        let products = matmul(last, &[layers, batch, hidden], all, &[layers, hidden, width])?.to_tensor()?;
        for first in (0..width as isize).step_by(hidden) {
            states.push(Source::view(&products, first, &[layers * batch, hidden], &[width as isize, 1]).to_tensor()?);
        }
        for (array, strides) in &operands {
            let (offset, strides) = (array.layout.offset + step * strides[1], [strides[0], strides[2], strides[3]]);
            states.push(Source::view(&array.data, offset, &[layers, batch, hidden], &strides).to_tensor()?);
        }
        states = formula.run(&[count as i64], &states)?;
        history.iter_mut().zip(&states).for_each(|(history, state)| history.push(state.clone().into()));
    }
    concat(history.into_iter().map(|steps| concat(steps, layers)).collect::<Result<_>>()?, 1)
}
