//! One case's tensors on every rank, and what its outputs should be.

use anyhow::{Error, Result};
use warpweld::{Buffer, DecodeScale, Device, E4m3, Stream, bf16};
use warpweld_reference::{Storage, compare, fp8, fused, sample};

use super::case::Case;

pub const EPS: f32 = 1e-6;
const DECODE_SCALE: f32 = 0.05;

pub struct Operands {
    pub input: Buffer<bf16>,
    pub residual: Buffer<bf16>,
    pub gamma: Buffer<bf16>,
    pub scale: Buffer<DecodeScale>,
    /// The sum, plus the residual if the case is fused.
    pub sum: Buffer<bf16>,
    pub codes: Buffer<E4m3>,
}

pub struct Expected {
    sum: Vec<bf16>,
    codes: Option<Vec<u8>>,
}

/// How far from the reference an implementation may be.
#[derive(Clone, Copy, PartialEq)]
pub enum Tolerance {
    Exact,
    /// One unit in the last place, for a peer, which rounds at other points.
    OneStep,
}

pub fn create(device: &Device, case: Case) -> Result<(Vec<Operands>, Expected)> {
    let len = case.tokens * case.hidden;
    let inputs: Vec<Vec<bf16>> =
        (0..case.ranks as u64).map(|rank| sample::activations(rank, len)).collect();
    let (residual, gamma) = (sample::activations(100, len), sample::activations(101, case.hidden));
    let mut expected = Expected { sum: fused::sum(&inputs), codes: None };
    if case.fused {
        expected.sum = fused::add_residual(&expected.sum, &residual);
        let y = fused::rms_norm(&expected.sum, &gamma, None, EPS);
        expected.codes = Some(fp8::quantize(&y, 1.0 / DECODE_SCALE));
    }
    let upload = |input: &Vec<bf16>| {
        Ok(Operands {
            input: device.upload(input)?,
            residual: device.upload(&residual)?,
            gamma: device.upload(&gamma)?,
            scale: device.upload(&[DecodeScale(DECODE_SCALE)])?,
            sum: device.zeros(len)?,
            codes: device.zeros(len)?,
        })
    };
    Ok((inputs.iter().map(upload).collect::<Result<_>>()?, expected))
}

impl Operands {
    /// Checks the outputs, and then overwrites them, so that the next check needs new ones.
    pub fn check(&mut self, stream: &Stream, expected: &Expected, by: Tolerance) -> Result<()> {
        let steps = u32::from(by == Tolerance::OneStep);
        let sum = self.sum.read(stream)?;
        let near = |a: &bf16, b: &bf16| a.bits().abs_diff(b.bits()) <= steps;
        compare::all("sum", &sum, &expected.sum, near).map_err(Error::msg)?;
        if let Some(codes) = &expected.codes {
            let near = |a: &E4m3, b: &u8| u32::from(a.0.abs_diff(*b)) <= steps;
            compare::all("codes", &self.codes.read(stream)?, codes, near).map_err(Error::msg)?;
        }
        self.sum.write(stream, &vec![bf16::NAN; sum.len()])?;
        Ok(self.codes.write(stream, &vec![E4m3(0x7F); sum.len()])?)
    }
}
