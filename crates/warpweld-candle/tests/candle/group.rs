//! The collectives, on two ranks as threads.

use candle_core::{DType, IndexOp, Tensor, Var};
use warpweld::untyped::AllReduceArgs;
use warpweld::{Bootstrap, GroupOptions, Simulator, ThreadBootstrap};
use warpweld_candle::{Epilogue, Error, Group, Result};

use crate::rig::{EPS, Rig, alone, assert_near, assert_refused, host, normalised, values};

const SHAPE: (usize, usize) = (3, 64);

struct Rank<'a> {
    rig: Rig,
    /// This rank's addend, and the sum of both ranks'.
    partial: Tensor,
    sum: Tensor,
    bootstrap: &'a ThreadBootstrap,
}

impl Rank<'_> {
    /// The ranks may share a GPU, so neither may allocate or load a kernel while the other waits for it.
    fn together<T>(&self, collective: impl FnOnce() -> Result<T>) -> Result<T> {
        self.bootstrap.all_gather(&[0]).expect("the other rank has failed");
        let result =
            collective().and_then(|result| self.rig.kernels.synchronize().map(|()| result));
        self.bootstrap.all_gather(&[0]).expect("the other rank has failed");
        result
    }
}

fn on_two_ranks(body: impl Fn(&Rank<'_>, &mut Group) -> Result<()> + Sync) -> Result<()> {
    let (_alone, simulator) = (alone(), Simulator::new(0)?);
    let outcomes = ThreadBootstrap::run(2, |bootstrap| {
        let rig = Rig::on(&simulator, DType::F32)?;
        let both = rig.random((2, SHAPE.0, SHAPE.1))?;
        let sum = host(&both)?.sum(0)?;
        let mut group =
            Group::new(&rig.kernels, &bootstrap, &GroupOptions::new::<f32>(SHAPE.0, SHAPE.1))?;
        body(&Rank { rig, partial: both.i(group.rank())?, sum, bootstrap: &bootstrap }, &mut group)
    })?;
    outcomes.into_iter().collect()
}

#[test]
fn all_reduce_fuses_the_residual_and_the_norm() -> Result<()> {
    on_two_ranks(|rank @ Rank { rig, partial, sum, .. }, group| {
        let (residual, gamma) = (rig.random(SHAPE)?, rig.random(SHAPE.1)?);
        let total = (sum + host(&residual)?)?;
        let epilogue = Epilogue::rms_norm(&gamma, EPS).add_residual(&residual);
        let y = rank.together(|| group.all_reduce(partial, epilogue).launch())?;
        assert_near(&residual, &total, 0.0)?;
        rig.check(&y, &normalised(&total)?.broadcast_mul(&host(&gamma)?)?)
    })
}

#[test]
fn reduce_scatter_and_all_gather_make_the_sum() -> Result<()> {
    on_two_ranks(|rank @ Rank { partial, sum, .. }, group| {
        let shard = rank.together(|| group.reduce_scatter(partial))?;
        let whole = rank.together(|| group.all_gather(&shard, SHAPE.0))?;
        assert_near(&shard, &sum.i(group.shard(SHAPE.0))?, 0.0)?;
        assert_near(&whole, sum, 0.0)
    })
}

#[test]
fn an_untyped_call_sums_in_place() -> Result<()> {
    on_two_ranks(|rank @ Rank { partial, sum, .. }, group| {
        // SAFETY: the tensor is used only on the call's group and stream.
        rank.together(|| unsafe {
            group.call(|call, mut next| {
                let mut args = AllReduceArgs::in_place(call.write("partial", partial)?);
                Ok(args.launch(next.group(), call.stream())?)
            })
        })?;
        assert_near(partial, sum, 0.0)
    })
}

#[test]
fn a_refused_call_counts_unless_it_is_retried() -> Result<()> {
    on_two_ranks(|rank @ Rank { partial, sum, .. }, group| {
        let trained = Var::from_vec(values(partial)?, SHAPE, partial.device())?;
        let mut after_a_refusal = |retries: bool| {
            if group.rank() == 0 {
                assert_refused(
                    group.all_reduce(&trained, Epilogue::default()).launch(),
                    "gradient",
                );
                if retries {
                    group.retry();
                }
            }
            rank.together(|| group.all_reduce(partial, Epilogue::default()).launch())
        };
        assert_near(&after_a_refusal(true)?, sum, 0.0)?;
        let outcome = after_a_refusal(false);
        let is_reported =
            matches!(outcome, Err(Error::Warpweld(warpweld::Error::OutOfStep { .. })));
        assert!(is_reported, "{outcome:?}");
        Ok(())
    })
}
