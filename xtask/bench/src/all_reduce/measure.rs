//! Checks and times one case of the all-reduce, ours and FlashInfer's.

use std::time::Duration;

use anyhow::{Context, Result};
use warpweld::{Device, Group, GroupOptions, QuantizedMut, Stream, ThreadBootstrap, bf16};

use super::case::Case;
use super::flashinfer::{self, FlashInfer, Workspace};
use super::operands::{self, EPS, Expected, Operands, Tolerance};
use crate::report::Row;
use crate::timing::microseconds_per_call;

const CALLS: usize = 200;
pub fn measure(
    device: &Device,
    case: Case,
    peer: Option<&FlashInfer>,
    bandwidth: f64,
) -> Result<Row> {
    let streams = (0..case.ranks).map(|_| device.stream()).collect::<Result<_, _>>()?;
    let (operands, expected) = operands::create(device, case)?;
    let mut bench = Bench { case, streams, operands, expected };
    let ours_us = bench.ours(device)?;
    let peer_us =
        peer.map(|peer| bench.flashinfer(device, peer)).transpose().context("the peer")?;
    let row =
        Row::new(case.family(), case.to_string(), ours_us, case.least_bytes() as f64 / bandwidth);
    Ok(Row { peer: peer_us.map(|us| (flashinfer::NAME.into(), us)), ..row })
}

struct Bench {
    case: Case,
    streams: Vec<Stream>,
    operands: Vec<Operands>,
    expected: Expected,
}

impl Bench {
    fn ours(&mut self, device: &Device) -> Result<f64> {
        let Case { fused, ranks, tokens, hidden } = self.case;
        let options = GroupOptions::new::<bf16>(tokens, hidden).timeout(Duration::from_secs(5));
        let groups = ThreadBootstrap::run(ranks, |rank| Group::new(device, &rank, &options))?;
        let mut groups = groups.into_iter().collect::<Result<Vec<_>, _>>()?;
        let shape = [tokens, hidden];
        let us = self.check_and_time(Tolerance::Exact, |rank, operands, stream| {
            let Operands { input, residual, gamma, scale, sum, codes } = operands;
            let call = groups[rank].all_reduce(input.view(shape)?);
            let call = if fused {
                call.add_residual_from(residual.view(shape)?)
                    .residual_out(sum.view_mut(shape)?)
                    .rms_norm(gamma.view([hidden])?, EPS)
                    .quantize(QuantizedMut::fp8(codes.view_mut(shape)?, scale.view([1])?))
            } else {
                call.output(sum.view_mut(shape)?)
            };
            Ok(call.launch(stream)?)
        });
        groups.iter().try_for_each(Group::check)?;
        us
    }

    /// Times FlashInfer with its PDL trigger at either of its two points, and returns the faster.
    fn flashinfer(&mut self, device: &Device, peer: &FlashInfer) -> Result<f64> {
        let (case, mut fastest) = (self.case, f64::MAX);
        for trigger_at_end in [true, false] {
            let workspace = Workspace::new(device, case)?;
            // SAFETY: the workspace and the operands were made for this case, and the streams are idle
            // before either is dropped.
            let launch = |rank, operands: &mut Operands, stream: &Stream| unsafe {
                peer.launch(case, (&workspace, rank), operands, trigger_at_end, stream)
            };
            fastest = fastest.min(self.check_and_time(Tolerance::OneStep, launch)?);
        }
        Ok(fastest)
    }

    /// Checks one call, times many, and checks the last of those.
    fn check_and_time(
        &mut self,
        tolerance: Tolerance,
        mut launch: impl FnMut(usize, &mut Operands, &Stream) -> Result<()>,
    ) -> Result<f64> {
        let Self { case, streams, operands, expected } = self;
        let check = |operands: &mut [Operands]| {
            let mut ranks = operands.iter_mut().zip(&*streams);
            ranks.try_for_each(|(operands, stream)| operands.check(stream, expected, tolerance))
        };
        (0..case.ranks).try_for_each(|rank| launch(rank, &mut operands[rank], &streams[rank]))?;
        check(operands)?;
        let enqueue = |rank| launch(rank, &mut operands[rank], &streams[rank]);
        // SAFETY: the operands and whatever `launch` holds outlive this call.
        let us = unsafe { microseconds_per_call(streams, CALLS, enqueue) }?;
        check(operands).map(|()| us)
    }
}
