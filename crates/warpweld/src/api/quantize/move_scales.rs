//! The builder of a copy of scales between the linear layout and another.

use std::marker::PhantomData;

use bytemuck::Pod;

use crate::api::pdl::dependent_launch_method;
use crate::device::{Device, StreamRef};
use crate::dtype::DType;
use crate::error::Result;
use crate::ops::quantize::args::{MoveScalesArgs, ScaleMove};
use crate::ops::quantize::launch::move_scales::check_scale_bytes;
use crate::ops::quantize::layout::ScaleLayout;
use crate::tensor::{TensorMut, TensorRef, View, ViewMut};

/// The builder that [`Device::interleave_scales`] and [`Device::deinterleave_scales`] return. Nothing
/// happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct MoveScales<'a, S, const N: usize> {
    device: &'a Device,
    args: MoveScalesArgs<'a>,
    element: PhantomData<&'a mut S>,
}

impl Device {
    /// Starts describing a copy of scales from the linear layout into `layout`.
    ///
    /// `linear` is contiguous, with shape `[M, C]` or a batch of those. The scales are copied bit for bit,
    /// so `S` can be any type of 1 or 4 bytes. `interleaved` has [`ScaleLayout::stored_len`] elements.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (linear, mut tiled) = (device.upload(&[1u8, 2, 3, 4])?, device.zeros::<u8>(32)?);
    /// device
    ///     .interleave_scales(linear.view([2, 2])?, tiled.view_mut([32])?, ScaleLayout::Tiles8x4)
    ///     .launch(&stream)?;
    /// assert_eq!(tiled.read(&stream)?[..8], [1, 2, 0, 0, 3, 4, 0, 0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "swizzle")]
    pub fn interleave_scales<'a, S: Pod, const N: usize>(
        &'a self,
        linear: View<'a, S, N>,
        interleaved: ViewMut<'a, S, 1>,
        layout: ScaleLayout,
    ) -> MoveScales<'a, S, N> {
        MoveScales::new(self, linear, interleaved, ScaleMove::Interleave(layout))
    }

    /// Starts describing the reverse of [`Self::interleave_scales`]. The padding is dropped.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let stream = device.stream()?;
    /// let (tiled, mut linear) = (device.upload(&Vec::from_iter(0..32u8))?, device.zeros::<u8>(4)?);
    /// device
    ///     .deinterleave_scales(tiled.view([32])?, linear.view_mut([2, 2])?, ScaleLayout::Tiles8x4)
    ///     .launch(&stream)?;
    /// assert_eq!(linear.read(&stream)?, [0, 1, 4, 5]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "unswizzle")]
    pub fn deinterleave_scales<'a, S: Pod, const N: usize>(
        &'a self,
        interleaved: View<'a, S, 1>,
        linear: ViewMut<'a, S, N>,
        layout: ScaleLayout,
    ) -> MoveScales<'a, S, N> {
        MoveScales::new(self, interleaved, linear, ScaleMove::Deinterleave(layout))
    }
}

impl<'a, S: Pod, const N: usize> MoveScales<'a, S, N> {
    fn new<const FROM: usize, const TO: usize>(
        device: &'a Device,
        from: View<'a, S, FROM>,
        to: ViewMut<'a, S, TO>,
        direction: ScaleMove,
    ) -> Self {
        // `S` need not have a `DType`, so an integer of its size stands in. `launch` refuses other sizes.
        let dtype = if size_of::<S>() == 1 { DType::U8 } else { DType::U32 };
        let (from, to) = (TensorRef::new(from.layout, dtype), TensorRef::new(to.layout, dtype));
        Self {
            device,
            args: MoveScalesArgs::new(from, TensorMut(to), direction),
            element: PhantomData,
        }
    }

    dependent_launch_method!();

    /// Checks the call and enqueues one kernel. After [`Device::prepare_format`] it neither allocates nor
    /// waits, so a CUDA graph can capture it.
    #[inline]
    pub fn launch<'s>(mut self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        check_scale_bytes(size_of::<S>())?;
        self.args.launch(self.device, stream)
    }
}
