//! Checks pipelines size by size, where [`induction`](super::induction) does not apply.
//!
//! Every boundary of a slice or a share is a linear function of the chunk size. Two boundaries can
//! cross, and a pipeline can gain a round, only where the chunk size is `g * a / b`. Here `g`
//! divides all units, and `b` is at most the longest range times a common multiple of the share
//! counts. These fractions form a Farey sequence.
//!
//! One size between two neighbouring fractions represents all sizes between them. It also
//! represents the upper fraction, at which some segments are empty and nothing else differs.

use super::back_to_back::CallHistory;
use super::budget::{Budget, too_large};
use super::one_size::check_size;
use super::sizes::{Size, gcd, share_counts};
use super::verdict::SizeLimit;
use crate::error::{Error, ErrorKind, Result};
use crate::limits::MAX_CHECK_WORK;
use crate::program::{Action, BufferType, CHUNK_ALIGNMENT, Collective, Pipeline, Program};

/// A repaired plan is checked again, so one pass must not use up the whole budget.
const WORK_OF_A_PASS: u64 = MAX_CHECK_WORK / 4;
/// A fault within this many rounds refuses the plan, because such a plan fails as soon as it
/// pipelines at all.
const FIRST_ROUNDS: u64 = 5;
/// This bound keeps the size of the longest range within 64 bits.
const LONGEST_CHUNK: u64 = 1 << 43;

/// The parameters that determine the sizes at which a plan's pipelines change. All lengths are
/// chunk sizes, in bytes.
pub(super) struct Rounds<'a> {
    program: &'a Program,
    /// Up to this chunk size, every pipeline covers its ranges in one round.
    one_round: u64,
    /// The greatest common divisor of all units.
    divisor: u64,
    longest_range: u64,
}

impl<'a> Rounds<'a> {
    /// Returns `None` if no message that the plan takes needs a second round.
    pub fn of(program: &'a Program) -> Option<Self> {
        let mut rounds = Self { program, one_round: u64::MAX, divisor: 0, longest_range: 1 };
        for step in program.steps() {
            let Action::Pipeline(Pipeline { unit, chunks, steps }) = &step.action else { continue };
            let range =
                steps.iter().map(|step| step.action.extent().chunks).fold(*chunks, u32::max);
            rounds.one_round = rounds.one_round.min(unit / u64::from(range));
            rounds.divisor = gcd(rounds.divisor, *unit);
            rounds.longest_range = rounds.longest_range.max(range.into());
        }
        (rounds.message(rounds.one_round) < *program.sizes.end() && rounds.divisor > 0)
            .then_some(rounds)
    }

    fn chunks_in_message(&self) -> u64 {
        let is_gather = self.program.collective == Collective::AllGather;
        self.program.chunks[if is_gather { BufferType::Output } else { BufferType::Input } as usize]
            .into()
    }

    /// Returns the largest message whose padded chunks are no longer than `chunk_bytes`.
    fn message(&self, chunk_bytes: u64) -> u64 {
        (chunk_bytes / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT).saturating_mul(self.chunks_in_message())
    }

    /// Checks ever larger sizes, and records them in `calls`. Returns the limit, or `None` if the
    /// plan's largest size was reached.
    pub fn sweep(
        &self,
        is_conservative: bool,
        calls: &mut CallHistory,
        budget: &mut Budget,
    ) -> Result<Option<SizeLimit>> {
        let (least, most) = self.program.sizes.clone().into_inner();
        let mut proved = self.one_round.max(least.saturating_sub(1) / self.chunks_in_message());
        let last_work = budget.spent() + WORK_OF_A_PASS;
        let mut gaps = self.gaps(proved, is_conservative);
        let fault = loop {
            if self.message(proved) >= most || !calls.are_buffers_safe() {
                return Ok(None);
            }
            let Some((size, upper)) = gaps.next().filter(|_| budget.spent() < last_work) else {
                break too_large("work");
            };
            match check_size(self.program, size, calls, budget) {
                Ok(()) => proved = proved.max(upper),
                Err(fault) => break fault,
            }
        };
        let (message, is_fault) = (self.message(proved), fault.kind() != ErrorKind::TooLarge);
        if message < least.max(1) || (is_fault && proved / FIRST_ROUNDS < self.one_round) {
            let text = format_args!("{fault}, in messages over {message} bytes");
            return Err(if is_fault { Error::new(fault.kind(), text) } else { fault });
        }
        Ok(Some(SizeLimit { bytes: message, fault: is_fault.then_some(fault) }))
    }

    /// Iterates over the gaps between fractions from about `start` on. Yields a size inside each
    /// gap, and the gap's upper end.
    fn gaps(&self, start: u64, is_conservative: bool) -> impl Iterator<Item = (Size, u64)> {
        let multiple = |all: u64, count: u64| (all / gcd(all, count)).checked_mul(count);
        let shares = share_counts(self.program).into_iter().try_fold(1, multiple);
        let (divisor, whole) = (self.divisor, start / self.divisor);
        let order = shares.and_then(|shares| shares.checked_mul(self.longest_range));
        let first = order.and_then(|order| {
            Some([(whole, 1), (whole.checked_mul(order)?.checked_add(1)?, order)])
        });
        let next = move |&[(a, b), (c, d)]: &[(u64, u64); 2]| {
            let step = order?.checked_add(b)? / d;
            Some([(c, d), (step.checked_mul(c)? - a, step * d - b)])
        };
        std::iter::successors(first, next).map_while(move |[(a, b), (c, d)]| {
            // At the mediant, in this scale, every boundary falls on a multiple of 16 bytes.
            let bytes = |count: u64| count.checked_mul(shares?)?.checked_mul(CHUNK_ALIGNMENT);
            let chunk_bytes = bytes(a.checked_add(c)?).filter(|&bytes| bytes <= LONGEST_CHUNK)?;
            let unit_scale = Some((divisor, bytes(b.checked_add(d)?)?));
            let upper = u128::from(divisor) * u128::from(c) / u128::from(d);
            let size = Size { chunk_bytes, is_conservative, unit_scale };
            Some((size, upper.try_into().unwrap_or(u64::MAX)))
        })
    }
}
