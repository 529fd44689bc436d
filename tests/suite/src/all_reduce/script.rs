//! Runs calls on a device, and holds all their memory to the reference.

use anyhow::{Context, Result};
use warpweld::{
    DecodeScale, Element, EncodeScale, Group, QuantizedMut, Stream, View, ViewMut, bf16, f16,
};

use super::ALGORITHMS;
use super::call::{Call, EPS, Fp8, Places, Residual, Steps, Type};
use crate::harness::Rank;
use crate::harness::image::{Image, Packing, Place, Uploaded};

/// Calls whose operands are on the device. They share no tensor, so all can be checked at the end.
pub struct Script<'a> {
    rank: &'a Rank<'a>,
    calls: Vec<(Call, Places)>,
    packing: Packing,
    memory: Uploaded,
}

/// Runs calls back to back in a new group, and checks them.
pub fn run(rank: &Rank, calls: &[Call], packing: Packing) -> Result<()> {
    Script::new(rank, calls, packing)?.run(&mut rank.group(largest_message(calls))?)
}

pub fn largest_message(calls: &[Call]) -> usize {
    calls.iter().map(Call::message_bytes).max().unwrap_or(0)
}

/// Checks that a group can do a call of 1,024 bytes by each algorithm.
pub fn works(rank: &Rank, group: &mut Group) -> Result<()> {
    let calls = ALGORITHMS.map(|algorithm| Call::new(Type::F32, [4, 64], algorithm, Steps::FUSED));
    Script::new(rank, &calls, Packing::Guarded)?.run(group)
}

fn lay_out(rank: &Rank, calls: &[Call], packing: Packing) -> (Image, Vec<(Call, Places)>) {
    let (mut image, ranks) = (Image::new(packing), (rank.index, rank.world));
    let place = |(number, call): (usize, &Call)| {
        let label = format!("call {number}, {call:?}");
        let places = match call.element {
            Type::Bf16 => call.place::<bf16>(&mut image, &label, ranks),
            Type::F16 => call.place::<f16>(&mut image, &label, ranks),
            Type::F32 => call.place::<f32>(&mut image, &label, ranks),
        };
        (*call, places)
    };
    let calls = calls.iter().enumerate().map(place).collect();
    (image, calls)
}

impl<'a> Script<'a> {
    /// All ranks call this together.
    pub fn new(rank: &'a Rank, calls: &[Call], packing: Packing) -> Result<Self> {
        let (image, calls) = lay_out(rank, calls, packing);
        let memory = image.upload(&rank.device)?;
        rank.meet().map(|()| Self { rank, calls, packing, memory })
    }

    /// Gives the same calls other data, at the same addresses. All ranks call this together.
    pub fn refill(&mut self, calls: &[Call]) -> Result<()> {
        let (image, _) = lay_out(self.rank, calls, self.packing);
        self.memory.replace(&self.rank.stream, image)?;
        self.rank.meet()
    }

    pub fn run(&self, group: &mut Group) -> Result<()> {
        (0..self.calls.len()).try_for_each(|call| self.launch(call, group, &self.rank.stream))?;
        self.check(group)
    }

    pub fn check(&self, group: &mut Group) -> Result<()> {
        let finished = group.synchronize(&self.rank.stream);
        // After a timeout, the first wrong byte shows which call stalled.
        let compared = self.memory.check(&self.rank.stream);
        match (finished, compared) {
            (Err(error), Err(wrong)) => Err(anyhow::Error::from(error).context(wrong)),
            (finished, compared) => finished.map_err(Into::into).and(compared),
        }
    }

    pub fn launch(&self, number: usize, group: &mut Group, stream: &Stream) -> Result<()> {
        let (call, places) = &self.calls[number];
        // SAFETY: the places were made for this call, and dropping the memory waits for the device.
        let launched = unsafe {
            match call.element {
                Type::Bf16 => self.launch_as::<bf16>(call, places, group, stream),
                Type::F16 => self.launch_as::<f16>(call, places, group, stream),
                Type::F32 => self.launch_as::<f32>(call, places, group, stream),
            }
        };
        launched.with_context(|| format!("call {number}, {call:?}"))
    }

    /// # Safety
    /// The places hold this call's tensors, of type `T`.
    unsafe fn launch_as<T: Element>(
        &self,
        call: &Call,
        places: &Places,
        group: &mut Group,
        stream: &Stream,
    ) -> Result<()> {
        let (shape @ [tokens, hidden], memory) = (call.shape, &self.memory);
        // SAFETY: the caller's duty.
        unsafe {
            macro_rules! matrix {
                ($view:ident, $place:expr) => {
                    $view::from_raw_strided(memory.address($place)?, shape, [$place.stride, 1])
                };
            }
            let weights =
                |place: Place| memory.address(place).map(|at| View::from_raw(at, [hidden]));
            let mut built = group.all_reduce::<T>(matrix!(View, places.input));
            match places.residual {
                Some(place) if call.steps.residual == Residual::InPlace => {
                    built = built.add_residual(matrix!(ViewMut, place));
                }
                Some(place) => built = built.add_residual_from(matrix!(View, place)),
                None => {}
            }
            if let Some(place) = places.residual_out {
                built = built.residual_out(matrix!(ViewMut, place));
            }
            if let Some(place) = places.gamma {
                built = built.rms_norm(weights(place)?, EPS);
            }
            if let Some(place) = places.beta {
                built = built.beta(weights(place)?);
            }
            if let Some(place) = places.output {
                built = built.output(matrix!(ViewMut, place));
            }
            if let Some((codes, scale)) = places.codes.zip(places.scale) {
                let address = memory.address(scale)?;
                let codes = matrix!(ViewMut, codes);
                let to = match call.steps.fp8 {
                    Fp8::Encode(_) => {
                        QuantizedMut::fp8(codes, View::<EncodeScale, 1>::from_raw(address, [1]))
                    }
                    Fp8::Decode(_) => {
                        QuantizedMut::fp8(codes, View::<DecodeScale, 1>::from_raw(address, [1]))
                    }
                    _ => QuantizedMut::fp8_per_token(codes, ViewMut::from_raw(address, [tokens])),
                };
                built = built.quantize(to);
            }
            Ok(built.algorithm(call.algorithm).dependent_launch(call.dependent).launch(stream)?)
        }
    }
}
