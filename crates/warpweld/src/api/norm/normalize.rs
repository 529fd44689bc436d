//! The builder that runs the epilogue on one GPU, with or without a quantizer.

use std::marker::PhantomData;

use crate::api::epilogue::epilogue_methods;
use crate::api::pdl::dependent_launch_method;
use crate::api::quantize::QuantizedMut;
use crate::device::{Device, StreamRef};
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::norm::args::NormArgs;
use crate::ops::norm::prepare::prepare_norm;
use crate::tensor::{TensorMut, View, ViewMut};

/// The builder that [`Device::norm`] returns. Nothing happens before [`launch`](Self::launch).
///
/// It has the steps of an all-reduce's epilogue, and gives the same bits. The last axis is a row, and
/// axes before the last two are a batch. The input and `output` may have one stride for their rows and
/// another for their entries, as `[tokens, heads, d]` has inside a qkv row. In every other tensor, all
/// rows are equally far apart.
///
/// With views made from raw pointers, `output` or `residual_out` may be exactly the same memory as the
/// input or the residual. No other tensors may overlap.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct Normalize<'a, T, const N: usize> {
    device: &'a Device,
    args: NormArgs<'a>,
    element: PhantomData<&'a T>,
}

impl Device {
    /// Starts describing a norm of each row of `input`, or any other steps of the epilogue.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (x, gamma) = (device.upload(&[4.0f32, -4.0])?, device.upload(&[1.0f32, 3.0])?);
    /// let mut y = device.zeros::<f32>(2)?;
    ///
    /// let norm = device.norm(x.view([1, 2])?).rms_norm(gamma.view([2])?, 0.0);
    /// norm.output(y.view_mut([1, 2])?).launch(&stream)?;
    ///
    /// assert_eq!(y.read(&stream)?, [1.0, -3.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    #[doc(alias = "rmsnorm", alias = "layernorm", alias = "fused_add_rmsnorm")]
    pub fn norm<'a, T: Element, const N: usize>(
        &'a self,
        input: View<'a, T, N>,
    ) -> Normalize<'a, T, N> {
        Normalize { device: self, args: NormArgs::new(input.into()), element: PhantomData }
    }

    /// Like [`Self::norm`], with `data` as both the input and the output.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// // Each of 2 tokens has 2 heads of q, and then k and v, all of 2 elements.
    /// let (mut qkv, gamma) = (device.upload(&[4.0f32; 16])?, device.upload(&[1.0f32, 3.0])?);
    /// let q = qkv.view_mut([2, 4, 2])?.narrow(1, 0..2)?;
    ///
    /// device.norm_in_place(q).rms_norm(gamma.view([2])?, 0.0).launch(&stream)?;
    ///
    /// assert_eq!(qkv.read(&stream)?[8..], [1.0, 3.0, 1.0, 3.0, 4.0, 4.0, 4.0, 4.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    #[doc(alias = "qk_norm")]
    pub fn norm_in_place<'a, T: Element, const N: usize>(
        &'a self,
        data: ViewMut<'a, T, N>,
    ) -> Normalize<'a, T, N> {
        // The input is named, so that it stays `data` even if the caller replaces the output.
        let data = TensorMut::from(data);
        let args = NormArgs::with_defaults(Some(data.0), Some(data));
        Normalize { device: self, args, element: PhantomData }
    }

    /// Loads every kernel that a norm of `T`s with no quantizer can take. [`Self::prepare_format`] does
    /// that for a norm with a quantizer, and says why.
    #[doc(alias = "warmup")]
    pub fn prepare_norm<T: Element>(&self) -> Result<()> {
        prepare_norm(self, T::DTYPE)
    }
}

impl<'a, T: Element, const N: usize> Normalize<'a, T, N> {
    epilogue_methods!(N);

    /// Stores `y` quantized, with the bytes that [`Device::quantize`] would make of `output`.
    #[inline]
    pub fn quantize(mut self, to: QuantizedMut<'a, N>) -> Self {
        self.args.quantized = Some(to.into());
        self
    }

    /// Gives the number of valid rows in each entry of the batch, as in
    /// [`Quantize::row_counts`](crate::Quantize::row_counts).
    #[inline]
    pub fn row_counts(mut self, counts: View<'a, i32, 1>) -> Self {
        self.args.row_counts = Some(counts.into());
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel, or four if it computes a global scale. After
    /// [`Device::prepare_norm`] or [`Device::prepare_format`] it neither allocates nor waits, so a CUDA
    /// graph can capture it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
