//! [`Pending`]: a call whose result is either plain or quantized.

use candle_core::{Shape, Tensor};
use warpweld::TensorMut;
use warpweld::untyped::QuantizedTensorMut;

use crate::call::{Call, dtype_of};
use crate::error::Result;
use crate::kernels::Kernels;
use crate::quantize::{Quantized, Quantizer};

/// The plain and the quantized output of a launch, of which exactly one is given.
pub(crate) type Outputs<'c> = (Option<TensorMut<'c>>, Option<QuantizedTensorMut<'c>>);

type Launch<'a> = Box<dyn for<'c> FnOnce(&'c Call<'c>, Outputs<'c>) -> Result<()> + 'a>;

/// A call that only lacks the form of its result.
#[must_use = "nothing runs until `launch` or `quantize`"]
pub struct Pending<'a> {
    kernels: &'a Kernels,
    input: &'a Tensor,
    shape: Shape,
    launch: Launch<'a>,
}

impl<'a> Pending<'a> {
    pub(crate) fn new(
        kernels: &'a Kernels,
        input: &'a Tensor,
        shape: impl Into<Shape>,
        launch: impl for<'c> FnOnce(&'c Call<'c>, Outputs<'c>) -> Result<()> + 'a,
    ) -> Self {
        Self { kernels, input, shape: shape.into(), launch: Box::new(launch) }
    }

    /// Launches the call, and returns its result in the input's type.
    pub fn launch(self) -> Result<Tensor> {
        let Self { kernels, input, shape, launch } = self;
        // The output is lent first, but a bad type is the input's fault.
        dtype_of("input", input)?;
        let output = kernels.allocate(shape, input.dtype())?;
        kernels.lend(|call| launch(call, (Some(call.write("output", &output)?), None)))?;
        Ok(output)
    }

    /// Launches the call with a quantizer fused into it. A [`Format`](warpweld::Format) is a quantizer.
    pub fn quantize(self, quantizer: impl Into<Quantizer>) -> Result<Quantized> {
        let Self { kernels, shape, launch, .. } = self;
        let quantized = Quantized::allocate(kernels, quantizer.into(), shape)?;
        kernels.lend(|call| launch(call, (None, Some(quantized.write(call)?))))?;
        Ok(quantized)
    }
}

impl std::fmt::Debug for Pending<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Pending({:?} {:?})", self.input.dtype(), self.shape)
    }
}
