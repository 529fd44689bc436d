//! The buffers that all cases share, and the check of a few tokens of a call.

use anyhow::{Error, Result};
use warpweld::{Buffer, Device, EncodeScale, Stream, bf16};
use warpweld_reference::casts::Code;
use warpweld_reference::{compare, sample};

use super::case::Case;
use super::expected;
use crate::formats::{self, MULTIPLIER};
use crate::peer_library::address;

pub const EPS: f32 = 1e-6;
/// The inputs repeat after this many elements. It is prime, so that no two nearby rows are alike.
const PERIOD: usize = 131_071;

struct Set {
    x: Buffer<bf16>,
    residual: Buffer<bf16>,
    y: Buffer<bf16>,
    codes: Buffer<u8>,
    scales: Buffer<u8>,
}

/// The addresses that one call works on. Each buffer is large enough for every case.
#[derive(Clone, Copy)]
pub struct Addresses {
    pub x: u64,
    pub residual: u64,
    pub y: u64,
    pub codes: u64,
    pub scales: u64,
    pub gamma: u64,
    pub beta: u64,
    pub global_scale: u64,
}

pub struct Operands {
    pattern: Vec<bf16>,
    /// Weights of 1 or -1, so that a norm in place leaves values that are fit for the next call. The
    /// second vector holds them as Gemma does.
    signs: [Vec<bf16>; 2],
    sets: Vec<Set>,
    gammas: [Buffer<bf16>; 2],
    beta: Buffer<bf16>,
    global_scale: Buffer<EncodeScale>,
}

impl Operands {
    pub fn new(device: &Device, cases: &[Case]) -> Result<Self> {
        let most = |size: fn(&Case) -> usize| cases.iter().map(size).max().unwrap_or_default();
        let inputs = most(|case| case.shape[0] * case.stride());
        let outputs = most(|case| case.matrix()[0].next_multiple_of(128) * case.matrix()[1]);
        let pattern = sample::activations::<bf16>(1, PERIOD);
        let values = pattern.repeat(inputs.max(outputs) / PERIOD + 2);
        let set = |_| {
            Ok(Set {
                x: device.upload(&values[..inputs])?,
                residual: device.upload(&values[PERIOD / 2..][..outputs])?,
                y: device.upload(&values[..outputs])?,
                codes: device.zeros(outputs)?,
                scales: device.zeros(outputs / 8)?,
            })
        };
        let signs = [bf16::ZERO, bf16::ONE]
            .map(|bias| Vec::from_iter(pattern.iter().rev().map(|value| value.signum() - bias)));
        Ok(Self {
            sets: (0..most(|case| case.buffers())).map(set).collect::<Result<_>>()?,
            gammas: [device.upload(&signs[0])?, device.upload(&signs[1])?],
            beta: device.upload(&pattern)?,
            global_scale: device.upload(&[EncodeScale(MULTIPLIER)])?,
            pattern,
            signs,
        })
    }

    /// The addresses of a case's call with this number.
    pub fn addresses(&self, case: Case, call: usize) -> Addresses {
        let Set { x, residual, y, codes, scales } = &self.sets[call % case.buffers()];
        Addresses {
            x: address(x),
            residual: address(residual),
            y: address(if case.is_in_place() { x } else { y }),
            codes: address(codes),
            scales: address(scales),
            gamma: address(&self.gammas[usize::from(case.is_gemma())]),
            beta: address(&self.beta),
            global_scale: address(&self.global_scale),
        }
    }

    /// Gives a few tokens known inputs, runs `launch`, and bounds the relative error of their outputs.
    pub fn check(
        &mut self,
        case: Case,
        stream: &Stream,
        tolerance: f64,
        launch: impl FnOnce(Addresses) -> Result<()>,
    ) -> Result<()> {
        let ([tokens, heads, width], stride) = (case.shape, case.stride());
        let (sampled, len) = ([0, tokens * 3 / 5, tokens - 1], heads * width);
        let (x, residual) = (&self.pattern[1..][..stride], &self.pattern[PERIOD - len..]);
        let set = &mut self.sets[0];
        for token in sampled {
            set.x.write_at(stream, token * stride, x)?;
            set.residual.write_at(stream, token * len, residual)?;
            // This is also the input of FlashInfer's kernels that work in place.
            set.y.write_at(stream, token * len, &x[..len])?;
        }
        if let Some(format) = case.format {
            let bytes = format.codes_shape([len])?[0];
            for token in sampled {
                set.codes.write_at(stream, token * bytes, &vec![0; bytes])?;
            }
        }
        launch(self.addresses(case, 0))?;

        let gamma = &self.signs[usize::from(case.is_gemma())][..width];
        let y = expected::token(case, [x, residual, gamma, &self.pattern[..width]]);
        let mut y = Vec::from_iter(y.into_iter().map(bf16::to_f32));
        if let Some((recipe, _)) = case.format.map(formats::recipe) {
            let (codes, scales) = recipe.quantize(&y, [heads, width]);
            y = recipe.dequantize((&codes, &scales), [heads, width], 1.0 / MULTIPLIER);
        }
        let y = Vec::from_iter(y.into_iter().map(f64::from));
        for token in sampled {
            let found = self.sets[0].output(case, token, stream)?;
            compare::near(&format!("token {token}"), &found, &y, tolerance).map_err(Error::msg)?;
        }
        Ok(())
    }
}

impl Set {
    /// Reads a token's output, and decodes it if it is quantized.
    fn output(&self, case: Case, token: usize, stream: &Stream) -> Result<Vec<f32>> {
        let ([_, heads, width], len) = (case.shape, case.shape[1] * case.shape[2]);
        let Some((recipe, scale_bytes)) = case.format.map(formats::recipe) else {
            let (y, stride) =
                if case.is_in_place() { (&self.x, case.stride()) } else { (&self.y, len) };
            let y = y.read_range(stream, token * stride..token * stride + len)?;
            return Ok(y.into_iter().map(bf16::to_f32).collect());
        };
        let bytes = if recipe.code() == Code::E2m1 { len / 2 } else { len };
        let codes = self.codes.read_range(stream, token * bytes..(token + 1) * bytes)?;
        let (layout, all) = (formats::layout(case.layout()), recipe.scales_shape(case.matrix()));
        let offsets = Vec::from_iter((0..heads * all[1]).map(|at| {
            layout.locate([token * heads + at / all[1], at % all[1]], all).0 * scale_bytes
        }));
        let (first, end) = (offsets[0], offsets[offsets.len() - 1] + scale_bytes);
        let stored = self.scales.read_range(stream, first..end)?;
        let bits = |offset: &usize| {
            let bytes = stored[offset - first..][..scale_bytes].iter().rev();
            bytes.fold(0, |bits, &byte| bits << 8 | u32::from(byte))
        };
        let (codes, scales) =
            (recipe.code().unpack(&codes), Vec::from_iter(offsets.iter().map(bits)));
        Ok(recipe.dequantize((&codes, &scales), [heads, width], 1.0 / MULTIPLIER))
    }
}
