//! The builder of a MoE finalize on one GPU.

use std::marker::PhantomData;

use super::experts::Experts;
use crate::api::epilogue::epilogue_methods;
use crate::api::pdl::dependent_launch_method;
use crate::api::quantize::QuantizedMut;
use crate::device::{Device, StreamRef};
use crate::dtype::Element;
use crate::error::Result;
use crate::ops::moe::args::MoeFinalizeArgs;

/// The builder that [`Device::moe_finalize`] returns. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct MoeFinalize<'a, T> {
    device: &'a Device,
    args: MoeFinalizeArgs<'a>,
    element: PhantomData<&'a T>,
}

impl Device {
    /// Starts describing the sum of each token's [`Experts`], which goes on to the epilogue and the quantizer.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let outputs = device.upload(&[1.0f32, 2.0, 10.0, 20.0])?;
    /// let (indices, weights) = (device.upload(&[1, -1, 0])?, device.upload(&[0.5f32, 9.0, 2.0])?);
    /// let mut y = device.zeros::<f32>(2)?;
    ///
    /// let experts = Experts::new(outputs.view([2, 2])?, indices.view([1, 3])?).weights(weights.view([1, 3])?);
    /// device.moe_finalize(experts).output(y.view_mut([1, 2])?).launch(&stream)?;
    /// assert_eq!(y.read(&stream)?, [7.0, 14.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn moe_finalize<'a, T: Element>(&'a self, experts: Experts<'a, T>) -> MoeFinalize<'a, T> {
        MoeFinalize { device: self, args: MoeFinalizeArgs::new(experts.args), element: PhantomData }
    }

    /// Loads every kernel of [`Self::moe_finalize`] for `T`, and allocates the host memory in which they
    /// report a bad index. Without this, a call does so when it first needs to, which a graph cannot capture.
    pub fn prepare_moe_finalize<T: Element>(&self) -> Result<()> {
        MoeFinalizeArgs::prepare(self, T::DTYPE)
    }
}

impl<'a, T: Element> MoeFinalize<'a, T> {
    epilogue_methods!(2);

    /// Rounds `y` to `T`, quantizes it, and stores the same bytes as [`Device::quantize`] would. It can be
    /// combined with [`Self::output`].
    #[inline]
    pub fn quantize(mut self, to: QuantizedMut<'a, 2>) -> Self {
        self.args.quantized = Some(to.into());
        self
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel, or four if it computes a global scale. After [`Device::prepare_moe_finalize`] it neither allocates
    /// nor waits, so a CUDA graph can capture it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        self.args.launch(self.device, stream)
    }
}
