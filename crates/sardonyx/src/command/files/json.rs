//! Tensors as JSON: a number or nested lists, or an object with one of those for each name.

use sardonyx_ir::{bail, ensure};
use serde_json::Value;

use super::Expected;
use crate::{DType, Error, Result, Tensor};

pub(super) fn read(bytes: &[u8], expected: Expected) -> Result<Vec<(Option<String>, Tensor)>> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let document = serde_json::from_str(&text).map_err(|error| {
        let hint = if text.contains("NaN") || text.contains("Infinity") { "; NaN and Infinity need .npy" } else { "" };
        let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
        let near: String = line.chars().skip(error.column().saturating_sub(10)).take(30).collect();
        Error::Input(format!("not valid JSON: {error}, near {near:?}{hint}"))
    })?;
    let Value::Object(members) = document else { return Ok(vec![(None, tensor(&document, expected(None))?)]) };
    let named = members.into_iter().map(|(name, value)| {
        let tensor = tensor(&value, expected(Some(&name))).map_err(|error| error.at(format_args!("{name:?}")))?;
        Ok((Some(name), tensor))
    });
    named.collect()
}

fn tensor(value: &Value, expected: Option<DType>) -> Result<Tensor> {
    let firsts = std::iter::successors(value.as_array(), |list| list.first()?.as_array());
    let shape: Vec<_> = firsts.map(Vec::len).collect();
    let mut leaves = Vec::new();
    flatten(value, &shape, &mut Vec::new(), &mut leaves)?;
    let dtype = expected.unwrap_or(DType::F64);
    let unfit = |leaf: &Value| Error::Input(format!("{leaf} is no {dtype} value"));
    let Some((least, most)) = dtype.integer_range() else {
        let floats = leaves.iter().map(|leaf| leaf.as_f64().ok_or_else(|| unfit(leaf))).collect::<Result<Vec<_>>>()?;
        let tensor = crate::unpacked::from_floats(dtype, &shape, &floats)?;
        let overflow = tensor.floats().iter().position(|x| !x.is_finite());
        return overflow.map_or(Ok(tensor), |at| Err(unfit(leaves[at])));
    };
    let integers = leaves.iter().map(|leaf| match integer(leaf) {
        Some(value) if (least..=most).contains(&value) => Ok(value as i64),
        _ => Err(unfit(leaf)),
    });
    Tensor::from_integers(dtype, &shape, &integers.collect::<Result<Vec<_>>>()?)
}

/// Some writers spell whole numbers as `3.0` or `1e3`. Those count where a float holds them exactly.
fn integer(leaf: &Value) -> Option<i128> {
    let whole = || leaf.as_f64().filter(|x| x.fract() == 0.0 && x.abs() < 2f64.powi(53)).map(|x| x as i128);
    leaf.as_bool().map(i128::from).or_else(|| leaf.as_number()?.as_i128()).or_else(whole)
}

fn flatten<'a>(value: &'a Value, shape: &[usize], at: &mut Vec<usize>, leaves: &mut Vec<&'a Value>) -> Result<()> {
    match (value, shape) {
        (Value::Array(items), [size, inner @ ..]) => {
            ensure!(
                items.len() == *size,
                Input,
                "the list at {at:?} has {} items, but the first has {size}",
                items.len()
            );
            for (index, item) in items.iter().enumerate() {
                at.push(index);
                flatten(item, inner, at, leaves)?;
                at.pop();
            }
        }
        (Value::Number(_) | Value::Bool(_), []) => leaves.push(value),
        (_, []) => bail!(Input, "expected a number at {at:?}, not {:.30}", value.to_string()),
        _ => bail!(Input, "expected a list at {at:?}, not {:.30}", value.to_string()),
    }
    Ok(())
}
