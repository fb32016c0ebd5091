//! Traces a model into graphs.

use sardonyx_ir::{Builder, Dim, Expr, Result, Tensor, bail};

pub(crate) struct Reader<'g> {
    pub builder: &'g Builder,
}

impl<'g> Reader<'g> {
    pub fn dims(&self, x: Expr<'g>) -> Result<Vec<Dim>> {
        let Some(dims) = x.as_dims() else { bail!(Unsupported, "the value is computed at run time") };
        Ok(dims)
    }

    pub fn tensor(&self, _: Expr<'g>) -> Result<Tensor> {
        bail!(Unsupported, "the value is computed at run time")
    }

    pub fn settle(&self, _: &mut [Expr<'g>]) -> Result<()> {
        bail!(Unsupported, "the value is computed at run time")
    }
}
