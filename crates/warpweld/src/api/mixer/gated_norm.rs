//! The builder of the gated RMSNorm that follows the scan.

use std::marker::PhantomData;

use crate::device::{Device, StreamRef};
use crate::dtype::Half;
use crate::error::Result;
use crate::ops::mixer::args::GatedNormArgs;
use crate::tensor::{View, ViewMut};

/// A gated RMSNorm that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct GatedNorm<'a, T> {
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
    pub fn gated_norm<'a, T: Half>(
        &'a self,
        input: View<'a, T, 2>,
        z: View<'a, T, 2>,
    ) -> GatedNorm<'a, T> {
        let args = GatedNormArgs::new(input.into(), z.into());
        GatedNorm { device: self, args, element: PhantomData }
    }
}

impl<'a, T: Half> GatedNorm<'a, T> {
    /// Gives the norm its `eps`, and one weight for each channel.
    #[inline]
    pub fn rms_norm(mut self, gamma: View<'a, T, 1>, eps: f32) -> Self {
        self.args.gamma = Some(gamma.into());
        self.args.eps = eps;
        self
    }

    /// Stores the result. This needs [`rms_norm`](Self::rms_norm).
    #[inline]
    pub fn output(mut self, output: ViewMut<'a, T, 2>) -> Self {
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

    /// Whether to use programmatic dependent launch (PDL), as is the default. See
    /// [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    #[doc(alias = "pdl")]
    #[inline]
    pub fn dependent_launch(mut self, dependent: bool) -> Self {
        self.args.dependent_launch = dependent;
        self
    }

    /// Checks the call and enqueues one kernel, with the guarantees of [`Scan::launch`](crate::Scan::launch).
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
