//! Moves scales between the linear layout and the others.

use std::marker::PhantomData;

use bytemuck::Pod;
use warpweld_kernels::quant::kernels::MoveScalesParams;
use warpweld_kernels::relayout_scales;

use super::layout::ScaleStorage;
use super::shape::batched;
use super::{ScaleLayout, heuristics, old_check};
use crate::device::Uses;
use crate::ops::check::Checker;
use crate::tensor::Layout;
use crate::{Device, Error, Result, StreamRef, View, ViewMut};

const THREADS: u32 = 256;

/// A call that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct MoveScales<'a, S, const N: usize> {
    device: &'a Device,
    linear: Layout<N>,
    interleaved: Layout<1>,
    layout: ScaleLayout,
    from_linear: bool,
    dependent: bool,
    borrow: PhantomData<&'a mut [S]>,
}

impl Device {
    /// Starts describing a copy of contiguous scales, `[M, C]` or a batch of those, into a layout.
    /// Their bits are not looked at. `interleaved` has [`ScaleLayout::stored_len`] elements.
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
    pub fn interleave_scales<'a, S: Pod, const N: usize>(
        &'a self,
        linear: View<'a, S, N>,
        interleaved: ViewMut<'a, S, 1>,
        layout: ScaleLayout,
    ) -> MoveScales<'a, S, N> {
        MoveScales::new(self, linear.layout, interleaved.layout, layout, true)
    }

    /// The reverse of [`Self::interleave_scales`], which drops the padding.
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
    pub fn deinterleave_scales<'a, S: Pod, const N: usize>(
        &'a self,
        interleaved: View<'a, S, 1>,
        linear: ViewMut<'a, S, N>,
        layout: ScaleLayout,
    ) -> MoveScales<'a, S, N> {
        MoveScales::new(self, linear.layout, interleaved.layout, layout, false)
    }
}

impl<'a, S: Pod, const N: usize> MoveScales<'a, S, N> {
    fn new(
        device: &'a Device,
        linear: Layout<N>,
        interleaved: Layout<1>,
        layout: ScaleLayout,
        from_linear: bool,
    ) -> Self {
        Self {
            device,
            linear,
            interleaved,
            layout,
            from_linear,
            dependent: true,
            borrow: PhantomData,
        }
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues one kernel, as [`Quantize::launch`](crate::Quantize::launch) does.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let (device, stream, scale_bytes) = (self.device, stream.into(), size_of::<S>());
        let uses = &Uses::new(device);
        let stream = uses.on(stream)?;
        if ![1, 4].contains(&scale_bytes) {
            let problem = format!("has elements of {scale_bytes} bytes, but scales have 1 or 4");
            return Err(Error::argument("linear", problem));
        }
        let (checker, extent) =
            (Checker::new(uses, self.linear.shape), batched(&self.linear.shape));
        let batch = old_check::batch(self.device, &checker, None)?;
        let flat = self.linear.flat("linear")?;
        let scales = |layout| ScaleStorage {
            layout,
            extent,
            scale_bytes,
            data_rows: extent[1],
            block_rows: 1,
        };
        let (linear, interleaved) = (scales(ScaleLayout::Linear), scales(self.layout));
        checker.tensor("linear", &flat, [linear.len()?], scale_bytes)?;
        checker.tensor("interleaved", &self.interleaved, [interleaved.len()?], scale_bytes)?;
        let grids = (
            linear.grid("linear", flat.address)?,
            interleaved.grid("interleaved", self.interleaved.address)?,
        );
        if flat.is_empty() {
            return Ok(());
        }
        let ((from, to), mut padding) = match self.from_linear {
            true => (grids, interleaved.padding(false)),
            false => ((grids.1, grids.0), linear.padding(false)),
        };
        let quads = checker.rows() as u32 * padding.row_quads.value();
        let mut config = heuristics::grid(quads.div_ceil(THREADS), THREADS);
        config.dependent = self.dependent;
        heuristics::append_padding(&mut config, &mut padding);
        let params = MoveScalesParams { from, to, batch, padding, quads, unused: 0 };
        // SAFETY: both views have been checked against the shape, and the grid covers it.
        unsafe { device.launch(stream, &relayout_scales, config, &params) }
    }
}
