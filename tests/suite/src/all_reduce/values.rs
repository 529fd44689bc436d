//! Special values: those that a Lamport kernel could mistake for its sentinel, those that show the order of
//! a sum, and those that leave the range of the norm or the quantizer.

use anyhow::{Result, ensure};
use warpweld::{Format, bf16, f16};
use warpweld_reference::fused;

use super::call::{Call, Data, Method, Operand, TYPES, Type};
use super::script;
use super::steps::{Norm, Plain, Quant, Residual, Steps};
use crate::harness::image::Packing;
use crate::harness::{Rank, Test};
use crate::quantize::PerTensorScale;

pub fn tests() -> Vec<Test> {
    vec![
        Test::ranks("sentinel_look_alikes", &[2], sentinel_look_alikes).on_every_route(),
        Test::ranks("outputs_that_look_like_sentinels", &[2], outputs_that_look_like_sentinels)
            .on_every_route(),
        Test::threads("sums_are_in_rank_order", &[4], sums_are_in_rank_order).on_every_route(),
        Test::threads("rows_out_of_range", &[2], rows_out_of_range),
    ]
}

const PAIRS: usize = 13;
/// The length of a row. It has a pack for each lane, in which the other lanes are +0, and then one pack with
/// all lanes set.
const LANE_PATTERNS: usize = 9 * 8;

fn sign(element: Type) -> u32 {
    if element == Type::F32 { 1 << 31 } else { 1 << 15 }
}

/// Pairs of two ranks' addends: signed zeros, subnormals, NaNs, infinities and a sum that overflows.
fn pairs(element: Type) -> [[u32; 2]; PAIRS] {
    let (sign, infinity) = match element {
        Type::Bf16 => (0x8000, 0x7F80),
        Type::F16 => (0x8000, 0x7C00),
        Type::F32 => (0x8000_0000, 0x7F80_0000u32),
    };
    let least_normal = 1 << infinity.trailing_zeros();
    let quiet = least_normal / 2;
    [
        [sign | 1, 0],
        [sign, sign],
        [sign, 0],
        [sign | least_normal | quiet, least_normal],
        [infinity | quiet, 0],
        [sign | infinity | quiet, 0],
        [infinity | 1, 0],
        [sign | infinity | 1, sign],
        [sign | (sign - 1), sign | (sign - 1)],
        [infinity, 0],
        [sign | infinity, sign],
        [infinity, sign | infinity],
        [infinity - 1, infinity - 1],
    ]
}

/// The bits of an element. Each row has one of the [`pairs`], in one of its two orders.
fn look_alike(element: Type, operand: Operand, index: usize) -> u32 {
    let (row, pack, lane) = (index / LANE_PATTERNS, index % LANE_PATTERNS / 8, index % 8);
    match operand {
        Operand::Input { rank } if pack == lane || pack == 8 => {
            pairs(element)[row / 2][(row + rank) % 2]
        }
        Operand::Input { .. } => 0,
        Operand::Residual => sign(element),
        _ => sign(element) / 2,
    }
}

fn sentinel_look_alikes(rank: &Rank) -> Result<()> {
    let subnormal = fused::sum([0x80C0, 0x0080].map(|bits| [bf16::from_bits(bits)]))[0];
    ensure!(subnormal.to_bits() == 0x8040, "the reference flushes subnormals");
    let shape = [2 * PAIRS, LANE_PATTERNS];
    run_every_method(rank, shape, Data::Bits(look_alike), &[Steps::SUM, Steps::FUSED])
}

/// Zeros times weights with every pattern of signs give every pattern of signed zeros.
fn outputs_that_look_like_sentinels(rank: &Rank) -> Result<()> {
    let data = Data::Bits(|element, operand, index| match operand {
        Operand::Gamma => {
            sign(element) / 2 + sign(element) * ((index / 8) >> (index % 8) & 1) as u32
        }
        _ => 0,
    });
    let fixed = Quant::new(Format::Fp8).scaled(PerTensorScale::Encode(1.0));
    let codes = |quant| Steps {
        residual: Residual::Off,
        plain: Plain::Off,
        quant: Some(quant),
        ..Steps::FUSED
    };
    let wide = Steps { plain: Plain::Apart, ..codes(Quant::PER_TOKEN) };
    let steps = [codes(fixed), codes(Quant::swizzled_nvfp4()), wide];
    run_every_method(rank, [2, 8 * 256], data, &steps)
}

/// Six rows of ones, which have in turn: NaN throughout, one NaN, one infinity, one sum that overflows, one
/// square that overflows, and no special value.
fn rows_out_of_range(rank: &Rank) -> Result<()> {
    const HIDDEN: usize = 2048;
    let data = Data::Bits(|element, operand, index| {
        let (bits, largest): (fn(f32) -> u32, f32) = match element {
            Type::Bf16 => (|x| bf16::from_f32(x).to_bits().into(), bf16::MAX.into()),
            Type::F16 => (|x| f16::from_f32(x).to_bits().into(), f16::MAX.into()),
            Type::F32 => (f32::to_bits, f32::MAX),
        };
        bits(match (operand, index / HIDDEN, index % HIDDEN) {
            (Operand::Input { rank: 1 }, 0, _) | (Operand::Input { rank: 0 }, 1, 9) => f32::NAN,
            (Operand::Input { rank: 1 }, 2, 1500) => f32::NEG_INFINITY,
            (Operand::Input { .. }, 3, 700) => largest,
            (Operand::Input { rank: 0 }, 4, 2047) => largest / 2.0,
            _ => 1.0,
        })
    });
    let mut calls = Vec::new();
    let mut types = TYPES.into_iter().cycle();
    for quant in Quant::ALL {
        for method in Method::SUMS.into_iter().filter(|method| method.takes(Steps::FUSED)) {
            let norm = if calls.len() % 4 == 3 { Norm::Off } else { Norm::Gamma };
            let steps = Steps { norm, quant: Some(quant), ..Steps::FUSED };
            calls.extend(
                types.next().map(|it| Call::new(it, [6, HIDDEN], method, steps).with(data)),
            );
        }
    }
    script::run(rank, &calls, Packing::Guarded)
}

fn run_every_method(rank: &Rank, shape: [usize; 2], data: Data, steps: &[Steps]) -> Result<()> {
    let mut calls = Vec::new();
    for element in TYPES {
        for method in Method::SUMS.into_iter().chain([Method::ReduceScatter, Method::AllGather]) {
            for &steps in steps.iter().filter(|&&steps| method.takes(steps)) {
                let call = Call::new(element, shape, method, steps).with(data);
                calls.push(call.symmetric(calls.len() % 2 == 1));
            }
        }
    }
    script::run(rank, &calls, Packing::Guarded)
}

/// In `f32`, these addends sum to 0 from left to right, but not in every order.
fn sums_are_in_rank_order(rank: &Rank) -> Result<()> {
    const ADDENDS: [f32; 4] = [16_777_216.0, 1.0, 1.0, -16_777_216.0];
    ensure!(fused::sum(ADDENDS.map(|x| [bf16::from_f32(x)])) == [bf16::ZERO]);
    let data = Data::Bits(|_, operand, _| match operand {
        Operand::Input { rank } => bf16::from_f32(ADDENDS[rank]).to_bits().into(),
        _ => 0,
    });
    let mut calls = Vec::new();
    for shape in [[1, 1], [1, 512], [2, 512], [3, 65], [4, 512], [5, 512], [33, 256]] {
        for method in Method::SUMS.into_iter().chain([Method::ReduceScatter]) {
            let call = Call::new(Type::Bf16, shape, method, Steps::SUM).with(data);
            calls.extend([call, call.symmetric(true)]);
        }
    }
    script::run(rank, &calls, Packing::Guarded)
}
