//! The parameters that all fused kernels share: the shape, the epilogue and the sink's outputs.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::global::DevPtr;

use super::epilogue::Epilogue;
use super::epilogue::steps::{Basic, StepSet, Steps};
use super::reduce::Reducer;
use super::shape::Shape;
use super::sink::Sink;
use crate::element::Element;
use crate::matrix::Matrix;
use crate::quant::{Quantized, TensorScales};

/// Everything that happens to a row after the transport.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RowParams {
    /// The shape of every matrix, and the size of a row group.
    pub shape: Shape,
    /// The steps that make `y`.
    pub epilogue: Epilogue,
    /// The matrix that receives `y`, if it is given.
    pub output: Matrix,
    /// The tensor that receives `y` quantized, if it is given.
    pub quantized: Quantized,
}

impl RowParams {
    /// Whether a row needs a value that depends on all of its elements.
    #[inline]
    pub fn reduces(&self) -> bool {
        self.epilogue.normalises() || self.quantized.needs_amax()
    }

    /// Sets up the row groups' reductions. It reads no device memory, so it may come before the wait for
    /// the previous kernel.
    ///
    /// # Safety
    /// Every thread of a row group calls this once, and passes the result to a schedule. If the rows
    /// need reductions, a row group is one cluster, and each CTA has [`shared_bytes`](super::shared_bytes).
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn reducer_for<E: StepSet>(&self) -> Reducer {
        let epilogue = &self.epilogue;
        let normalises = epilogue.has::<E>(Steps::NORM) | epilogue.has::<E>(Steps::SANDWICH);
        // SAFETY: the whole group is here, and is a cluster with shared memory whenever it reduces.
        unsafe { Reducer::new(&self.shape, normalises || self.quantized.needs_amax()) }
    }

    /// [`Self::reducer_for`] in a kernel that has no steps beyond the basic ones.
    ///
    /// # Safety
    /// The conditions of [`Self::reducer_for`] hold.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) unsafe fn reducer(&self) -> Reducer {
        // SAFETY: the caller's conditions are the same.
        unsafe { self.reducer_for::<Basic>() }
    }

    /// The sink, given the scales that [`Quantized::load_scales`] has loaded.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn sink<T: Element>(&self, scales: TensorScales) -> Sink<'_> {
        Sink::new::<T>(&self.output, &self.quantized, scales)
    }

    /// The same parameters with constants in place of the epilogue and the quantizer, so that the compiler
    /// drops their code.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn as_plain(&self) -> Self {
        Self { shape: self.shape, output: self.output, ..Zeroable::zeroed() }
    }

    /// The same parameters with constants in place of the clamp and the row sums, so that the compiler
    /// drops their code.
    #[cfg_attr(gpu, inline(always))]
    pub(crate) fn without_clamp_or_sums(&self) -> Self {
        let quantized = Quantized { clamp: DevPtr::NULL, sums: DevPtr::NULL, ..self.quantized };
        Self { quantized, ..*self }
    }
}

/// The methods for the host, which thereby needs no list of the operands.
impl RowParams {
    /// Whether the values are quantized.
    #[inline]
    pub fn stores_codes(&self) -> bool {
        self.quantized.codes.is_given()
    }

    /// Whether the input is stored as it is, to `output`, and nothing else happens.
    #[inline]
    pub fn is_plain(&self) -> bool {
        self.epilogue.steps() == Steps::NONE && !self.stores_codes()
    }

    /// Whether nothing happens but quantizing, with no clamp and no row sums.
    #[inline]
    pub fn only_quantizes(&self) -> bool {
        self.epilogue.steps() == Steps::NONE && !self.output.is_given() && !self.quantized.limits()
    }

    /// Whether a row needs a sum, which takes shared memory in proportion to the row's length.
    #[inline]
    pub fn sums_rows(&self) -> bool {
        self.epilogue.normalises() || self.quantized.sums_rows()
    }

    /// Whether a row can be cut into parts that are launched separately.
    #[inline]
    pub fn can_split_rows(&self) -> bool {
        !(self.epilogue.normalises() || self.stores_codes())
    }

    /// `y` and `z`, which have the input's shape. Each may be missing, and `z` may be
    /// [wider](Epilogue::z_bytes).
    #[inline]
    pub fn outputs(&self) -> [Matrix; 2] {
        [self.output, self.epilogue.residual_out]
    }

    /// The same work on `count` rows from `first` on.
    #[inline]
    pub fn on_rows(&self, first: u32, count: u32) -> Self {
        Self {
            shape: Shape { rows: count, ..self.shape },
            epilogue: self.epilogue.shifted(first, 0),
            output: self.output.shifted(first, 0),
            quantized: self.quantized.starting_at_row(first),
        }
    }

    /// The same work on the part of each row that starts `bytes` along, and has this `shape`. It needs
    /// [`Self::can_split_rows`].
    #[inline]
    pub fn on_columns(&self, bytes: usize, shape: Shape) -> Self {
        let (epilogue, output) = (self.epilogue.shifted(0, bytes), self.output.shifted(0, bytes));
        Self { shape, epilogue, output, quantized: self.quantized }
    }

    /// The same work, but storing nothing except the largest finite magnitude of `y`, to which it raises
    /// the quantized tensor's scale.
    #[inline]
    pub fn measuring(&self) -> Self {
        let (epilogue, output) = (self.epilogue.without_outputs(), Matrix::zeroed());
        Self { shape: self.shape, epilogue, output, quantized: self.quantized.measuring() }
    }
}
