//! The gated RMSNorm after the scan.

use std::marker::PhantomData;

use warpweld_kernels::batch::Divisor;
use warpweld_kernels::element::PACK;
use warpweld_kernels::mamba2::gated_norm::{GatedNormParams, PACKS, SHARED_BYTES};
use warpweld_simt::warp::WARP_SIZE;

use super::kernels;
use super::tensors::{Tensors, count};
use crate::device::{LaunchConfig, Uses};
use crate::ops::check::{Access, Checker};
use crate::tensor::Layout;
use crate::{Device, Error, Half, Result, StreamRef, View, ViewMut};

/// What the largest block holds.
const WIDEST_GROUP: usize = 1024 * PACKS * PACK;

/// A gated RMSNorm that is being described. Nothing happens before [`launch`](Self::launch).
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct GatedNorm<'a, T> {
    device: &'a Device,
    input: Layout<2>,
    z: Layout<2>,
    groups: usize,
    gates_last: bool,
    norm: Option<(Layout<1>, f32)>,
    output: Option<Layout<2>>,
    sums_out: Option<Layout<2>>,
    sums_in: Option<(Layout<2>, usize)>,
    dependent: bool,
    element: PhantomData<&'a mut [T]>,
}

impl Device {
    /// Starts describing `gamma * u / sqrt(mean(u²) + eps)`, where `u = input * silu(z)`, in `f32`.
    /// Both are `[tokens, channels]`.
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
    pub fn gated_norm<'a, T: Half>(
        &'a self,
        input: View<'a, T, 2>,
        z: View<'a, T, 2>,
    ) -> GatedNorm<'a, T> {
        GatedNorm {
            device: self,
            input: input.layout,
            z: z.layout,
            groups: 1,
            gates_last: false,
            norm: None,
            output: None,
            sums_out: None,
            sums_in: None,
            dependent: true,
            element: PhantomData,
        }
    }
}

impl<'a, T: Half> GatedNorm<'a, T> {
    /// Gives the norm a weight for each channel.
    pub fn rms_norm(self, gamma: View<'a, T, 1>, eps: f32) -> Self {
        Self { norm: Some((gamma.layout, eps)), ..self }
    }

    /// Stores the result, which needs [`rms_norm`](Self::rms_norm).
    pub fn output(self, output: ViewMut<'a, T, 2>) -> Self {
        Self { output: Some(output.layout), ..self }
    }

    /// Takes the mean over each of this many equal runs of channels. A run is a multiple of 8, and at
    /// most 16,384.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Whether to normalise `input` alone, and gate afterwards. By default the gate comes first.
    pub fn gate_last(self, gates_last: bool) -> Self {
        Self { gates_last, ..self }
    }

    /// Writes each group's sum of squares, `[tokens, groups]`. Ranks that share a group all-reduce
    /// these, and pass them to a second call's [`take_sums`](Self::take_sums).
    pub fn give_sums(self, sums: ViewMut<'a, f32, 2>) -> Self {
        Self { sums_out: Some(sums.layout), ..self }
    }

    /// Normalises by these sums, each of `channels` squares, in place of its own. A sum that
    /// has left the range of `f32` makes its group NaN.
    pub fn take_sums(self, sums: View<'a, f32, 2>, channels: usize) -> Self {
        Self { sums_in: Some((sums.layout, channels)), ..self }
    }

    /// As [`AllReduce::dependent_launch`](crate::AllReduce::dependent_launch).
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues one kernel, as [`Scan::launch`](crate::Scan::launch) does.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let uses = &Uses::new(self.device);
        let (stream, tensors) = (uses.on(stream.into())?, Tensors(uses));
        let (width, by_group) = (self.group_width()?, [self.input.shape[0], self.groups]);
        let mut checker = Checker::new(uses, self.input.shape);
        let params = GatedNormParams {
            input: checker.matrix::<T>("input", Some(self.input), Access::Read)?,
            gate: checker.matrix::<T>("z", Some(self.z), Access::Read)?,
            weight: checker.weights::<T>("gamma", self.norm.map(|it| it.0))?,
            output: checker.matrix::<T>("output", self.output, Access::Write)?,
            sums_out: tensors.dense("give_sums", self.sums_out, by_group)?,
            sums_in: tensors.dense("take_sums", self.sums_in.map(|it| it.0), by_group)?,
            groups: Divisor::new(count("input", "channels", self.input.shape[1])? / width as u32),
            packs: (width / PACK) as u32,
            aligned: (checker.walked().whole_packs > 0).into(),
            gates_last: self.gates_last.into(),
            squares: self.sums_in.map_or(width, |it| it.1) as f32,
            eps: self.norm.map_or(0.0, |it| it.1),
        };
        let blocks = count("input", "blocks", by_group[0].saturating_mul(self.groups))?;
        if blocks == 0 {
            return Ok(());
        }
        let threads = params.packs.div_ceil(PACKS as u32).next_multiple_of(WARP_SIZE);
        let config = LaunchConfig {
            blocks,
            threads,
            cluster: 1,
            shared_bytes: SHARED_BYTES,
            dependent: self.dependent,
        };
        // SAFETY: every operand has been checked, and each group has a block that covers it.
        unsafe { self.device.launch(stream, kernels::gated_norm::<T>(), config, &params) }
    }

    /// Checks the numbers that the call was given.
    fn group_width(&self) -> Result<usize> {
        let (channels, groups) = (self.input.shape[1], self.groups);
        let width = channels.checked_div(groups).filter(|width| width * groups == channels);
        let width =
            width.filter(|width| (PACK..=WIDEST_GROUP).contains(width) && width % PACK == 0);
        let (argument, problem) = match (width, self.norm, self.sums_in) {
            (None, ..) => {
                let runs = format!("runs that are a multiple of {PACK}, up to {WIDEST_GROUP}");
                (
                    "groups",
                    format!("is {groups}, which does not divide {channels} channels into {runs}"),
                )
            }
            _ if self.output.is_none() && self.sums_out.is_none() => {
                ("output", "is missing, and so is `give_sums`".into())
            }
            (_, norm, _) if norm.is_some() != self.output.is_some() => {
                ("output", "and `rms_norm` need each other".into())
            }
            (_, Some((_, eps)), _) if !(eps.is_finite() && eps >= 0.0) => {
                ("eps", format!("is {eps}, but must be finite and not negative"))
            }
            (Some(width), _, Some((_, squares))) if squares < width => (
                "take_sums",
                format!("are of {squares} channels, but a group has {width} here alone"),
            ),
            (Some(width), ..) => return Ok(width),
        };
        Err(Error::argument(argument, problem))
    }
}
