//! Moves of plain data, sixteen bytes at a time.
//!
//! # Safety
//! Everything here needs what [`interpret`](super::interpret) does.

use bytemuck::cast;
use warpweld_simt::global::Line;
use warpweld_simt::{hint, multimem, thread};

use super::block::{Block, Step};
use super::copy::Lines;
use super::{LINES_IN_FLIGHT, Operator};

type Words = [u32; 4 * LINES_IN_FLIGHT];

#[cfg_attr(gpu, inline(always))]
unsafe fn for_each(step: &Step, visit: impl FnMut(Lines)) {
    // SAFETY: see the module.
    Lines::for_each(unsafe { step.span() }, [step.thread(), step.threads()], visit);
}

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn run(step: &Step) {
    // SAFETY: see the module. A thread stores only the lines that it has loaded.
    unsafe {
        let ((operator, _), sources) = (Operator::split(step.value()), step.sources());
        for_each(step, |lines| {
            let mut words: Words = cast(lines.load(step.address(0)));
            for source in 1..sources {
                hint::no_unroll();
                operator.fold(&mut words, &[cast(lines.load(step.address(source)))]);
            }
            for destination in sources..sources + step.destinations() {
                hint::no_unroll();
                lines.store(step.address(destination), cast(words));
            }
        });
    }
}

#[cfg_attr(gpu, inline(always))]
pub(super) unsafe fn switch(block: &Block<'_>, step: &Step) {
    // SAFETY: see the module.
    unsafe {
        let ((operator, _), in_f32) =
            (Operator::split(step.value()), block.params.sums_in_f32 != 0);
        let (source, destination) = (step.operand(0), step.operand(1));
        for_each(step, |lines| {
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
