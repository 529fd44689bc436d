//! The builder of the gated RMSNorm that follows the scan.

use std::marker::PhantomData;

use crate::api::pdl::dependent_launch_method;
use crate::api::quantize::QuantizedMut;
use crate::device::{Device, StreamRef};
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::mixer::args::GatedNormArgs;
use crate::tensor::{View, ViewMut};

/// A gated RMSNorm that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct GatedNorm<'a, T, const N: usize = 2> {
    device: &'a Device,
    args: GatedNormArgs<'a>,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Starts describing `gamma * u / sqrt(mean(u²) + eps)`, where `u = input * silu(z)`, computed in `f32`.
    /// `input` and `z` are `[tokens, channels]`.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (ones, mut y) = (device.upload(&[bf16::ONE; 16])?, device.zeros::<bf16>(16)?);
    /// device
    ///     .gated_norm(ones.view([1, 16])?, ones.view([1, 16])?)
    ///     .groups(2)
    ///     .rms_norm(ones.view([16])?, 1e-6)
    ///     .output(y.view_mut([1, 16])?)
    ///     .launch(&stream)?;
    /// assert_eq!(y.read(&stream)?, [bf16::ONE; 16]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "RMSNormGated")]
    #[inline]
    pub fn gated_norm<'a, T: Element>(
        &'a self,
        input: View<'a, T, 2>,
        z: View<'a, T, 2>,
    ) -> GatedNorm<'a, T> {
        let args = GatedNormArgs::new(input.into(), z.into());
        GatedNorm { device: self, args, element: PhantomData }
    }

    /// [`gated_norm`](Self::gated_norm) of each head of `[tokens, heads, d]`. The first two axes may have any
    /// strides.
    #[inline]
    pub fn gated_norm_heads<'a, T: Element>(
        &'a self,
        input: View<'a, T, 3>,
        z: View<'a, T, 3>,
    ) -> GatedNorm<'a, T, 3> {
        let args = GatedNormArgs::new(input.into(), z.into());
        GatedNorm { device: self, args, element: PhantomData }
    }
}

impl<'a, T: Element, const N: usize> GatedNorm<'a, T, N> {
    /// Gives the norm its `eps` and its weights: one for each channel of a token, or those of one group for all
    /// groups to share.
    #[inline]
    pub fn rms_norm(mut self, gamma: View<'a, T, 1>, eps: f32) -> Self {
        self.args.gamma = Some(gamma.into());
        self.args.eps = eps;
        self
    }

    /// [`rms_norm`](Self::rms_norm) with `gamma` in `f32`, whatever the type of the activations.
    #[inline]
    pub fn rms_norm_f32(mut self, gamma: View<'a, f32, 1>, eps: f32) -> Self {
        (self.args.gamma, self.args.eps) = (Some(gamma.into()), eps);
        self
    }

    /// Quantizes the result as `[tokens, channels]`, to the bytes that [`Device::quantize`] would make of the
    /// output. This needs [`rms_norm`](Self::rms_norm), and takes every format but `Fp8PerBlock`.
    #[inline]
    pub fn quantize(mut self, to: QuantizedMut<'a, 2>) -> Self {
        self.args.to = Some(to.into());
        self
    }

    /// Stores the result. This needs [`rms_norm`](Self::rms_norm).
    #[inline]
    pub fn output(mut self, output: ViewMut<'a, T, N>) -> Self {
        self.args.output = Some(output.into());
        self
    }

    /// Divides the channels into this many equal groups, and normalises each separately. A group has a
    /// multiple of 8 channels, and at most 16,384.
    #[inline]
    pub fn groups(mut self, groups: usize) -> Self {
        self.args.groups = groups;
        self
    }

    /// Whether to normalise `input` alone, and gate afterwards. By default the gate comes first.
    #[doc(alias = "norm_before_gate")]
    #[inline]
    pub fn gate_last(mut self, gates_last: bool) -> Self {
        self.args.gate_last = gates_last;
        self
    }

    /// Writes each group's sum of squares to `sums`, which is `[tokens, groups]`. Tensor-parallel ranks that
    /// share a group all-reduce these sums, and pass them to [`take_sums`](Self::take_sums) in a second call.
    #[inline]
    pub fn give_sums(mut self, sums: ViewMut<'a, f32, 2>) -> Self {
        self.args.give_sums = Some(sums.into());
        self
    }

    /// Normalises by these sums of squares in place of the call's own. `channels` is the width of a whole
    /// group, over all ranks. A sum that has left the range of `f32` makes its group NaN.
    #[inline]
    pub fn take_sums(mut self, sums: View<'a, f32, 2>, channels: usize) -> Self {
        self.args.take_sums = Some((sums.into(), channels));
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel, or four if it computes a tensor's global scale. It has the
    /// guarantees of [`Scan::launch`](crate::Scan::launch).
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
