//! Ranks that disagree on a step of the epilogue, or on the kind of input.

use anyhow::{Context, Result, ensure};
use warpweld::Algorithm::{LamportOneShot, LamportTwoShot, OneShot, TwoShot};
use warpweld::internals::read_unchecked;
use warpweld::{Experts, bf16};

use super::rig::{Kind, is_out_of_step};
use crate::harness::Rank;

const SHAPE: [usize; 2] = [4, 64];
const LEN: usize = SHAPE[0] * SHAPE[1];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Difference {
    Bias,
    Scale,
    LayerNorm,
    /// The other ranks have a residual of `f32`, and this one has no further step at all.
    NarrowResidual,
    Experts,
}

/// Rank 1 differs. Every rank gets the error, and NaN in all of `y` and of its residual.
pub fn other_epilogues(rank: &Rank) -> Result<()> {
    use Difference::{Bias, LayerNorm, NarrowResidual, Scale};
    let (device, stream) = (&rank.device, &rank.stream);
    let (x, gamma) = (device.upload(&[bf16::ONE; LEN])?, device.upload(&[bf16::ONE; SHAPE[1]])?);
    let (x, gamma) = (x.view(SHAPE)?, gamma.view([SHAPE[1]])?);
    let kinds = [LamportOneShot, LamportTwoShot, OneShot, TwoShot].map(Kind::Sum);
    for kind in kinds.into_iter().chain([Kind::Deferred]) {
        for difference in [Bias, Scale, LayerNorm, NarrowResidual, Difference::Experts] {
            let (mut y, mut narrow) = (device.zeros::<bf16>(LEN)?, device.zeros::<bf16>(LEN)?);
            let mut wide = device.zeros::<f32>(LEN)?;
            let mut group = rank.group_with(&rank.routed(Rank::options(2 * LEN)))?;
            let own = (rank.index == 1).then_some(difference);
            macro_rules! launch {
                ($builder:expr) => {{
                    let call = $builder.rms_norm(gamma, 1e-6).output(y.view_mut(SHAPE)?);
                    let call = match own {
                        Some(NarrowResidual) => call.add_residual(narrow.view_mut(SHAPE)?),
                        _ => call.add_residual_f32(wide.view_mut(SHAPE)?).scale(0.5),
                    };
                    let call = match own {
                        Some(Bias) => call.bias(gamma),
                        Some(Scale) => call.scale(0.25),
                        Some(LayerNorm) => call.layer_norm(gamma, 1e-6),
                        _ => call,
                    };
                    match kind {
                        Kind::Sum(algorithm) => call.algorithm(algorithm).launch(stream),
                        _ => call.launch_deferred(stream).and_then(|deferred| deferred.finish()),
                    }
                }};
            }
            let launched = if own == Some(Difference::Experts) {
                launch!(
                    group.all_reduce_moe(Experts::by_token(x.reshape([SHAPE[0], 1, SHAPE[1]])?))
                )
            } else {
                launch!(group.all_reduce(x))
            };
            let outcome = launched.and(group.synchronize(stream));
            rank.host_barrier()?;
            let all_nan = |buffer| {
                anyhow::Ok(read_unchecked::<bf16>(buffer, stream)?.iter().all(|y| y.is_nan()))
            };
            let z_is_nan = match own {
                Some(NarrowResidual) => all_nan(&narrow)?,
                _ => read_unchecked(&wide, stream)?.iter().all(|z| z.is_nan()),
            };
            let shown = z_is_nan && all_nan(&y)?;
            drop(group);
            rank.host_barrier()?;
            ensure!(
                outcome.as_ref().is_err_and(is_out_of_step),
                "{kind:?}, {difference:?}: {outcome:?}"
            );
            shown
                .then_some(())
                .with_context(|| format!("{kind:?}, {difference:?} left numbers"))?;
        }
    }
    Ok(())
}
