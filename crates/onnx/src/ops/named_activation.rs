//! Activation functions that an attribute names, as recurrent and fused operators have them.

use sardonyx_ir::{Expr, Result, bail};

use super::activation::{elu, hard_sigmoid, leaky_relu, softplus, softsign, thresholded_relu};

type Function = for<'g> fn(Expr<'g>, f64, f64) -> Expr<'g>;

/// Each function's name, the defaults of the parameters that it takes, and its formula.
const FUNCTIONS: &[(&str, &[f32], Function)] = &[
    ("Affine", &[1.0, 0.0], |x, alpha, beta| x * alpha + beta),
    ("Clip", &[f32::MIN, f32::MAX], |x, least, most| x.max(least).min(most)),
    ("Elu", &[1.0], |x, alpha, _| elu(x, alpha)),
    ("HardSigmoid", &[0.2, 0.5], hard_sigmoid),
    ("LeakyRelu", &[0.01], |x, alpha, _| leaky_relu(x, alpha)),
    ("Relu", &[], |x, _, _| x.max(0.0)),
    ("ScaledTanh", &[1.0, 1.0], |x, alpha, beta| (x * beta).tanh() * alpha),
    ("Sigmoid", &[], |x, _, _| x.sigmoid()),
    ("Softplus", &[], |x, _, _| softplus(x)),
    ("Softsign", &[], |x, _, _| softsign(x)),
    ("Tanh", &[], |x, _, _| x.tanh()),
    ("ThresholdedRelu", &[1.0], |x, alpha, _| thresholded_relu(x, alpha)),
];

/// A function with its parameters.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Activation {
    /// The line of [`FUNCTIONS`].
    function: usize,
    parameters: [f64; 2],
}

impl Activation {
    /// The function with this name, in any case. `given` is asked for its alpha (0) and beta (1), if it has them.
    pub fn with(name: &str, given: &mut dyn FnMut(usize) -> Option<f64>) -> Result<Self> {
        let Some(function) = FUNCTIONS.iter().position(|line| line.0.eq_ignore_ascii_case(name)) else {
            bail!(Unsupported, "the activation {name:?} is not supported")
        };
        let defaults = FUNCTIONS[function].1;
        let parameters = [0, 1].map(|i| defaults.get(i).map_or(0.0, |&default| given(i).unwrap_or(default.into())));
        Ok(Self { function, parameters })
    }

    /// The function with this name, which takes its parameters in order.
    pub fn named(name: &str, parameters: &mut dyn Iterator<Item = f64>) -> Result<Self> {
        Self::with(name, &mut |_| parameters.next())
    }

    pub fn apply(self, x: Expr) -> Expr {
        (FUNCTIONS[self.function].2)(x.widen(), self.parameters[0], self.parameters[1]).cast(x.dtype())
    }
}
