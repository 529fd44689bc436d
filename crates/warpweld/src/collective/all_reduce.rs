//! All-reduce, fused with a residual, RMSNorm and FP8.

use bytemuck::Zeroable;
use warpweld_kernels::collective::{AllReduceParams, Shards};

use super::settings::{WorkspaceLayout, message_bytes};
use super::{check, plan};
use crate::epilogue::{Epilogue, epilogue_methods};
use crate::{Element, Error, Group, QuantizedMut, Result, StreamRef, View, ViewMut};

/// How ranks exchange their addends. Every choice gives the same bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Algorithm {
    /// The one-shot up to the group's [limit](crate::GroupOptions::one_shot_limit), the two-shot above.
    #[default]
    Auto,
    /// Each rank pushes its addend to every other, and sums all rows. One exchange: for decode.
    LamportOneShot,
    /// Each rank sums a shard of the tokens, and pushes the sums. Fewest bytes: for prefill.
    TwoShot,
}

/// A call that is being described. Nothing happens before [`launch`](Self::launch).
///
/// ```text
/// s = the sum of every rank's input      in f32, in rank order, rounded once
/// z = s + residual                       or s
/// y = z / rms(z) * gamma + beta          or z
/// codes, scales = quantize(y)
/// ```
///
/// Matrices are `[tokens, hidden]`, with any row stride. Every rank has, and gets, the whole residual.
/// Through raw views, `output` or `residual_out` may be the very same view as `input` or the
/// residual. Nothing else may overlap.
#[must_use = "nothing happens before `launch`"]
#[derive(Debug)]
pub struct AllReduce<'a, T> {
    pub(super) group: &'a mut Group,
    pub(super) input: View<'a, T, 2>,
    pub(super) epilogue: Epilogue<2>,
    pub(super) quantized: Option<QuantizedMut<'a, 2>>,
    algorithm: Algorithm,
    dependent: bool,
}

impl Group {
    /// Starts describing a sum of every rank's `input`, which is `[tokens, hidden]`.
    ///
    /// ```
    /// # use warpweld::*;
    /// # let device = Simulator::new(0)?.device();
    /// # let bootstrap = ThreadBootstrap::create(1)?.remove(0);
    /// # let mut group = Group::new(&device, &bootstrap, &GroupOptions::new::<bf16>(2, 64))?;
    /// # let stream = device.stream()?;
    /// # let (x, gamma) = (device.upload(&[bf16::ONE; 128])?, device.upload(&[bf16::ONE; 64])?);
    /// # let (mut residual, mut q) = (device.zeros::<bf16>(128)?, device.zeros::<E4m3>(128)?);
    /// # let mut scales = device.zeros::<DecodeScale>(2)?;
    /// group
    ///     .all_reduce(x.view([2, 64])?)
    ///     .add_residual(residual.view_mut([2, 64])?)
    ///     .rms_norm(gamma.view([64])?, 1e-6)
    ///     .quantize(QuantizedMut::fp8_per_token(q.view_mut([2, 64])?, scales.view_mut([2])?))
    ///     .launch(&stream)?;
    /// group.synchronize(&stream)?;
    /// # assert_eq!(scales.read(&stream)?, [DecodeScale(1.0 / 448.0); 2]);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// All operands have the input's element type:
    ///
    /// ```compile_fail,E0308
    /// # use warpweld::*;
    /// fn call(group: &mut Group, x: View<'_, bf16, 2>, y: ViewMut<'_, f16, 2>) {
    ///     group.all_reduce(x).output(y);
    /// }
    /// ```
    pub fn all_reduce<'a, T: Element>(&'a mut self, input: View<'a, T, 2>) -> AllReduce<'a, T> {
        AllReduce {
            group: self,
            input,
            epilogue: Epilogue::default(),
            quantized: None,
            algorithm: Algorithm::Auto,
            dependent: true,
        }
    }

    /// The algorithm that [`Algorithm::Auto`] stands for with an input of this shape.
    pub fn auto_algorithm<T: Element>(&self, [tokens, hidden]: [usize; 2]) -> Algorithm {
        let limit = self.collectives().map_or(0, |collectives| collectives.layout.one_shot);
        if message_bytes(T::TYPE, tokens, hidden) <= limit {
            Algorithm::LamportOneShot
        } else {
            Algorithm::TwoShot
        }
    }
}

impl<'a, T: Element> AllReduce<'a, T> {
    epilogue_methods!(2);

    /// Stores `y`, rounded to `T` first, quantized. This can be had together with [`Self::output`].
    /// The format is [`QuantizedMut::fp8`] or [`QuantizedMut::fp8_per_token`], with no options.
    pub fn quantize(self, to: QuantizedMut<'a, 2>) -> Self {
        Self { quantized: Some(to), ..self }
    }

    /// Chooses the algorithm. All ranks must choose alike.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Whether the kernel may start while the one before it finishes (programmatic dependent
    /// launch, from `sm_90`). It reads nothing until then, so this is safe, and on by default.
    pub fn dependent_launch(self, dependent: bool) -> Self {
        Self { dependent, ..self }
    }

    /// Checks the call and enqueues one kernel. It neither allocates nor waits, so it can be
    /// captured in a graph. When the kernel has finished, the input may be overwritten.
    pub fn launch<'s>(self, stream: impl Into<StreamRef<'s>>) -> Result<()> {
        let stream = stream.into();
        self.group.check()?;
        let raw_stream = stream.on(&self.group.device)?;
        if self.group.collectives()?.stream.is_some_and(|last| last != raw_stream) {
            return Err(Error::SecondStream);
        }
        let algorithm = match self.algorithm {
            Algorithm::Auto => self.group.auto_algorithm::<T>(self.input.shape()),
            chosen => chosen,
        };
        let Some((input, mut rows)) = check::operands(&self)? else { return Ok(()) };
        let (world, group) = (self.group.size(), self.group.collectives_mut()?);
        let areas = areas::<T>(&group.layout, algorithm, self.input.shape())?;
        let mut plan = plan::choose(T::TYPE, algorithm, world, &rows, &group.budget);
        plan.geometry.dependent = self.dependent;
        rows.shape.team_shift = plan.team.ilog2();
        let shards = match algorithm {
            Algorithm::TwoShot => Shards::new(&rows.shape, group.link.world),
            _ => Zeroable::zeroed(),
        };
        let params = AllReduceParams { link: group.link, input, rows, areas, shards };
        // SAFETY: every operand has been checked against the shape, the areas hold the message, and
        // the plan suits the kernel and is resident at once.
        unsafe { group.device.launch(stream, plan.kernel, plan.geometry, &params) }?;
        group.stream = Some(raw_stream);
        Ok(())
    }
}

/// The algorithm's areas of the workspace, if they hold the message.
fn areas<T: Element>(
    layout: &WorkspaceLayout,
    algorithm: Algorithm,
    [tokens, hidden]: [usize; 2],
) -> Result<[u64; 2]> {
    let bytes = message_bytes(T::TYPE, tokens, hidden);
    let too_small = |capacity, remedy| Err(Error::WorkspaceTooSmall { bytes, capacity, remedy });
    if bytes > layout.message {
        let element = T::TYPE.name();
        too_small(layout.message, format!("`GroupOptions::new::<{element}>({tokens}, {hidden})`"))
    } else if algorithm == Algorithm::TwoShot {
        Ok(layout.two_shot)
    } else if bytes > layout.one_shot {
        too_small(layout.one_shot, format!("`one_shot_limit({bytes})`"))
    } else {
        Ok(layout.slots)
    }
}
