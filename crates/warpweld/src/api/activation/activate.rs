//! The builder of an activation, which can end in a quantizer.

use std::marker::PhantomData;

use crate::api::pdl::dependent_launch_method;
use crate::api::quantize::QuantizedMut;
use crate::device::{Device, StreamRef};
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::activation::args::{ActivationArgs, prepare_activation};
use crate::ops::activation::kind::Activation;
use crate::ops::quantize::format::Format;
use crate::tensor::{View, ViewMut};

/// The builder that [`Device::activation`] returns. Nothing happens before [`launch`](Self::launch).
///
/// The last axis is a row, and axes before the last two are a batch. The outputs have the input's shape,
/// but half its columns if the input holds both the gate and the up projection.
///
/// An input's rows have any one stride, and its entries any other, so `[tokens, heads, d]` may lie inside a
/// qkv row. Outputs with one axis fewer, `[tokens, heads * d]`, receive each token's heads as one row.
///
/// With views made from raw pointers, `output` may be exactly the same memory as the gate, the up projection
/// or an ungated input, unless those are interleaved. No other tensors may overlap.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Activate<'a, T, const N: usize> {
    device: &'a Device,
    args: ActivationArgs<'a>,
    element: PhantomData<&'a T>,
}

impl Device {
    /// Starts describing an activation of `input`. It needs [`output`](Activate::output),
    /// [`quantize`](Activate::quantize) or both.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let gate_up = device.upload(&[0.0, 20.0, 5.0, 3.0].map(bf16::from_f32))?;
    /// let mut y = device.zeros::<bf16>(2)?;
    ///
    /// device
    ///     .activation(Activation::SwiGlu, gate_up.view([1, 4])?)
    ///     .output(y.view_mut([1, 2])?)
    ///     .launch(&stream)?;
    ///
    /// assert_eq!(y.read(&stream)?, [0.0, 60.0].map(bf16::from_f32));
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn activation<'a, T: Element, const N: usize>(
        &'a self,
        activation: Activation,
        input: View<'a, T, N>,
    ) -> Activate<'a, T, N> {
        let args = ActivationArgs::new(activation, input.into());
        Activate { device: self, args, element: PhantomData }
    }

    /// Loads every kernel that takes an activation of `T` to this format, or with `None` to a plain output
    /// alone. [`Device::prepare_format`] says why.
    #[doc(alias = "warmup")]
    pub fn prepare_activation<T: Element>(&self, format: Option<Format>) -> Result<()> {
        prepare_activation(self, T::DTYPE, format)
    }
}

impl<'a, T: Element, const N: usize> Activate<'a, T, N> {
    /// Gives a gated activation's up projection, or the values that a gate lets through, as a tensor of its
    /// own. The input is then only the gate, and has the same shape.
    #[inline]
    pub fn up(mut self, up: View<'a, T, N>) -> Self {
        self.args.up = Some(up.into());
        self
    }

    /// First multiplies the gate by a positive number, and rounds it, as Falcon-H1 does.
    #[inline]
    pub fn gate_factor(mut self, factor: f32) -> Self {
        self.args.gate_factor = Some(factor);
        self
    }

    /// First adds a vector to each row, and rounds, as GPT-2 does. It is for activations with no gate.
    #[inline]
    pub fn bias(mut self, bias: View<'a, T, 1>) -> Self {
        self.args.bias = Some(bias.into());
        self
    }

    /// Stores the result as it is.
    #[inline]
    pub fn output<const M: usize>(mut self, output: ViewMut<'a, T, M>) -> Self {
        self.args.output = Some(output.into());
        self
    }

    /// Stores the result quantized, with the bytes that [`Device::quantize`] would make of it.
    #[inline]
    pub fn quantize<const M: usize>(mut self, to: QuantizedMut<'a, M>) -> Self {
        self.args.to = Some(to.into());
        self
    }

    /// Gives the number of valid rows in each entry of the outputs' batch, as in
    /// [`Quantize::row_counts`](crate::Quantize::row_counts).
    #[doc(alias = "masked_m")]
    #[inline]
    pub fn row_counts(mut self, counts: View<'a, i32, 1>) -> Self {
        self.args.row_counts = Some(counts.into());
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel, or four if it measures the input for a global scale. After
    /// [`Device::prepare_activation`] it neither allocates nor waits, so a CUDA graph can capture it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
