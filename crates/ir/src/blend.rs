//! The sums or maxima of an image's weighted pixels over the bins of regions, whose numbers of taps may differ widely.

use crate::{Binary, Expr, Op};

impl<'g> Expr<'g> {
    /// From the image `[rows, columns, channels]`, the `Add` or `Max` of each bin: `[regions, bin rows, bin columns,
    /// channels]`. Each axis has int64 indices, which must be in range, and their weights, both `[regions, bins, taps]`.
    /// A tap with a negative weight is absent. A pixel's term is it times both its weights, or 0 if their product is.
    pub fn blend(self, op: Binary, [rows, row_weights]: [Self; 2], [columns, column_weights]: [Self; 2]) -> Self {
        let shape = [rows.dim(0), rows.dim(1), columns.dim(1), self.dim(2)];
        self.builder.add(
            Op::Blend(op),
            &[self, rows, row_weights, columns, column_weights],
            row_weights.dtype(),
            &shape,
        )
    }
}

pub(crate) fn decompose(op: Binary, [image, rows, row_weights, columns, column_weights]: [Expr; 5]) -> Expr {
    // Values are laid out as [region, bin row, bin column, row tap, column tap, channel].
    let [rows, row_weights] = [rows, row_weights].map(|x| x.unsqueeze(2).unsqueeze(4));
    let [columns, column_weights] = [columns, column_weights].map(|x| x.unsqueeze(1).unsqueeze(3));
    let pixels = image.reshape(&[image.dim(0) * image.dim(1), image.dim(2)]).take(0, rows * image.dim(1) + columns);
    let is_absent = (row_weights.less(0.0) | column_weights.less(0.0)).unsqueeze(5);
    let weights = (row_weights * column_weights).unsqueeze(5);
    let terms = (!weights.equal(0.0)).select(pixels.cast(weights.dtype()) * weights, 0.0);
    (!is_absent).select(terms, op.identity()).reduce(op, &[3, 4]).squeeze(4).squeeze(3)
}
