//! The all-reduce at decode sizes, with ranks as streams, beside FlashInfer.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use warpweld::{Device, Group, GroupOptions, QuantizedMut, Stream, ThreadBootstrap, bf16};

use crate::flashinfer::{self, FlashInfer, Workspace};
use crate::operands::{self, EPS, Expected, Operands, Tolerance};
use crate::report::Row;
use crate::timing::microseconds_per_call;

const HIDDEN: usize = 8192;
const CALLS: usize = 200;
/// Ranks and tokens. Beyond these, FlashInfer's grids no longer fit one GPU together.
const DECODE: [(usize, usize); 8] =
    [(2, 1), (2, 8), (2, 32), (4, 1), (4, 8), (4, 16), (8, 1), (8, 8)];

#[derive(Clone, Copy)]
pub struct Case {
    /// Whether a residual, RMSNorm and static FP8 follow the sum.
    pub fused: bool,
    pub ranks: usize,
    pub tokens: usize,
    pub hidden: usize,
}

pub fn cases() -> impl Iterator<Item = Case> {
    [true, false].into_iter().flat_map(|fused| {
        let case = move |(ranks, tokens)| Case { fused, ranks, tokens, hidden: HIDDEN };
        DECODE.into_iter().map(case)
    })
}

impl Case {
    pub fn family(self) -> &'static str {
        if self.fused { "fused" } else { "all-reduce" }
    }

    /// What all ranks together must read and write of their own tensors.
    fn least_bytes(self) -> usize {
        let per_element =
            if self.fused { 3 * size_of::<bf16>() + 1 } else { 2 * size_of::<bf16>() };
        self.ranks * self.tokens * self.hidden * per_element
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ranks, {} x {} bf16", self.ranks, self.tokens, self.hidden)
    }
}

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

    /// The better of its two points for letting the next kernel start.
    fn flashinfer(&mut self, device: &Device, peer: &FlashInfer) -> Result<f64> {
        let (case, mut fastest) = (self.case, f64::MAX);
        for trigger_at_end in [true, false] {
            let workspace = Workspace::new(device, case)?;
            // SAFETY: both were made for the case, and the streams are idle before they are dropped.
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
