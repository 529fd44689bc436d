//! Moves of plain data, sixteen bytes at a time.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use bytemuck::cast;
use warpweld_simt::global::Line;
use warpweld_simt::{arch, hint, multimem, thread};

use super::block::{Block, Step};
use super::copy::Lines;
use super::{LINES_IN_FLIGHT, Operator};

/// The most sources that a thread loads at once.
const TOGETHER: usize = 4;

#[inline(always)]
unsafe fn for_each<const COUNT: usize>(step: &Step, visit: impl FnMut(Lines<COUNT>)) {
    // SAFETY: see the module.
    Lines::for_each(unsafe { step.span() }, [step.thread(), step.threads()], visit);
}

#[inline(always)]
pub(super) unsafe fn run(step: &Step) {
    // SAFETY: see the module. A thread stores only the lines that it has loaded.
    unsafe {
        let sources = step.sources();
        // `sm_80` has no registers for the other way.
        if sources <= 2 || !arch::has_sm90() {
            return for_each::<LINES_IN_FLIGHT>(step, |lines| {
                let mut words: [u32; 4 * LINES_IN_FLIGHT] = cast(lines.load(step.address(0)));
                for source in 1..sources {
                    hint::no_unroll();
                    let (operator, _) = Operator::split(step.value());
                    operator.fold(&mut words, &[cast(lines.load(step.address(source)))]);
                }
                scatter(step, lines, cast(words));
            });
        }
        // Each round of loads queues behind the other warps' stores, so there must be few.
        for_each::<2>(step, |lines| {
            let (mut words, mut first) = ([Operator::split(step.value()).1; 8], 0);
            while first < sources {
                hint::no_unroll();
                let mut terms = [[0; 8]; TOGETHER];
                for term in 0..TOGETHER {
                    let source = first + term as u32;
                    terms[term] =
                        cast(lines.load_if(source < sources, step.address(source.min(sources))));
                }
                // Read again, so that they take no registers from the loads.
                let (operator, identity) = Operator::split(step.value());
                for term in 1..TOGETHER {
                    let is_given = first + (term as u32) < sources;
                    terms[term] = terms[term].map(|word| if is_given { word } else { identity });
                }
                operator.fold(&mut words, &terms);
                first += TOGETHER as u32;
            }
            scatter(step, lines, cast(words));
        });
    }
}

#[inline(always)]
unsafe fn scatter<const COUNT: usize>(step: &Step, lines: Lines<COUNT>, values: [Line; COUNT]) {
    for destination in step.sources()..step.sources() + step.destinations() {
        hint::no_unroll();
        // SAFETY: see the module.
        unsafe { lines.store(step.address(destination), values) };
    }
}

#[inline(always)]
pub(super) unsafe fn switch(block: &Block<'_>, step: &Step) {
    // SAFETY: see the module.
    unsafe {
        let ((operator, _), in_f32) =
            (Operator::split(step.value()), block.params.sums_in_f32 != 0);
        let (source, destination) = (step.operand(0), step.operand(1));
        for_each::<LINES_IN_FLIGHT>(step, |lines| {
            let mut values: [Line; LINES_IN_FLIGHT] = [[0; 4]; LINES_IN_FLIGHT];
            macro_rules! sum {
                ($sum:path $(, $in_f32:literal)?) => {
                    for index in 0..LINES_IN_FLIGHT {
                        if let (from, true) = lines.line(source.address, index) {
                            values[index] = $sum(from $(, $in_f32)?);
                        }
                    }
                };
            }
            match operator {
                _ if source.word == 0 => values = lines.load(source.address),
                Operator::ADD_BF16 if in_f32 => sum!(multimem::sum_bf16, true),
                Operator::ADD_BF16 => sum!(multimem::sum_bf16, false),
                Operator::ADD_F16 if in_f32 => sum!(multimem::sum_f16, true),
                Operator::ADD_F16 => sum!(multimem::sum_f16, false),
                _ => sum!(multimem::sum_f32),
            }
            if destination.word & 2 != 0 {
                thread::alias_fence();
            }
            if destination.word & 1 == 0 {
                return lines.store(destination.address, values);
            }
            for index in 0..LINES_IN_FLIGHT {
                if let (to, true) = lines.line(destination.address, index) {
                    multimem::store_line(to, values[index]);
                }
            }
        });
    }
}
