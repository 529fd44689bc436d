//! The layouts in which a matrix of scales is stored.

/// A scale layout. `docs/quantization.md` has the formulas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Layout {
    Linear,
    Tiles128x4,
    Tiles8x4,
    ColumnMajor,
    ColumnMajorUnpadded,
    Packed,
}

impl Layout {
    /// Returns the offset of scale `[m, c]`, and the number of elements that the padded matrix
    /// takes.
    pub fn locate(self, [m, c]: [usize; 2], [rows, columns]: [usize; 2]) -> (usize, usize) {
        let (tiles, p) = (columns.div_ceil(4), rows.next_multiple_of(4));
        match self {
            Self::Linear => (m * columns + c, rows * columns),
            Self::Tiles128x4 => (
                (m / 128 * tiles + c / 4) * 512 + m % 32 * 16 + m % 128 / 32 * 4 + c % 4,
                rows.next_multiple_of(128) * tiles * 4,
            ),
            Self::Tiles8x4 => (
                (m / 8 * tiles + c / 4) * 32 + m % 8 * 4 + c % 4,
                rows.next_multiple_of(8) * tiles * 4,
            ),
            Self::ColumnMajor => (c * p + m, columns * p),
            Self::ColumnMajorUnpadded => (c * rows + m, columns * rows),
            Self::Packed => ((c / 4 * p + m) * 4 + c % 4, tiles * p * 4),
        }
    }

    /// Stores a batch of row-major matrices of this shape, with zeros for padding.
    pub fn arrange<S: Copy + Default>(
        self,
        linear: &[S],
        shape @ [rows, columns]: [usize; 2],
    ) -> Vec<S> {
        let mut stored = Vec::new();
        for matrix in linear.chunks((rows * columns).max(1)) {
            let start = stored.len();
            stored.resize(start + self.locate([0, 0], shape).1, S::default());
            for (index, &scale) in matrix.iter().enumerate() {
                stored[start + self.locate([index / columns, index % columns], shape).0] = scale;
            }
        }
        stored
    }
}

#[cfg(test)]
mod tests {
    use super::Layout::*;

    #[test]
    fn a_worked_example_has_the_documented_offsets() {
        let offsets =
            [Linear, Tiles128x4, Tiles8x4].map(|layout| layout.locate([161, 5], [200, 6]).0);
        assert_eq!(offsets, [971, 1557, 1317]);
    }
}
