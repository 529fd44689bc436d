//! Uploads and downloads the states of the recurrence, with their scales if they have 8 bits.

use anyhow::{Result, bail};
use warpweld::{DType, TensorMut, TensorRef};

use super::operands::{Operands, lend};
use crate::devices::tensor::DeviceTensor;
use crate::files::{Output, Value};

/// The names in a file of some states, and of their scales.
pub type Names = [&'static str; 2];

pub const INITIAL: Names = ["initial_states", "initial_scales"];
pub const FINAL: Names = ["final_states", "final_scales"];
const SCALED: [DType; 2] = [DType::I8, DType::E4m3];

/// States of `[slots, heads, rows, columns]`. With 8 bits, each of a head's output channels has a scale.
pub struct States {
    pub elements: DeviceTensor,
    pub scales: Option<DeviceTensor>,
}

/// The type in which a call keeps its states: the parameter `state_dtype`, or else the type of given
/// states that have scales, or else `f32`.
pub fn state_dtype(operands: &Operands, [states, scales]: Names) -> Result<DType> {
    let input = operands.input;
    let named = input.parameter("state_dtype", "a string", Value::text)?;
    Ok(match named.as_deref() {
        None if input.tensor(scales).is_some() => input.required(states)?.compute_dtype(&SCALED)?,
        None | Some("f32" | "float32") => DType::F32,
        Some("bf16" | "bfloat16") => DType::Bf16,
        Some("f16" | "float16") => DType::F16,
        Some("i8" | "int8") => DType::I8,
        Some("e4m3" | "float8_e4m3fn") => DType::E4m3,
        Some(other) => {
            bail!("`state_dtype` is `{other}`, not `f32`, `bf16`, `f16`, `i8` or `e4m3`")
        }
    })
}

/// The states that prompts start from, if the file has any.
pub fn initial_states(operands: &Operands, dtype: DType) -> Result<Option<States>> {
    let has_some = INITIAL.iter().any(|name| operands.input.tensor(name).is_some());
    has_some.then(|| States::read(operands, dtype, INITIAL)).transpose()
}

impl States {
    /// Uploads states as `dtype`. Scales beside states of another type are left for the call to refuse.
    pub fn read(operands: &Operands, dtype: DType, [states, scales]: Names) -> Result<Self> {
        let elements = match dtype {
            DType::F32 => operands.widened(states, 4)?,
            _ => operands.required_as(dtype, states, 4)?,
        };
        let scales = match SCALED.contains(&dtype) {
            true => Some(operands.widened(scales, 3)?),
            false => operands.optional_widened(scales, 3)?,
        };
        Ok(Self { elements, scales })
    }

    pub fn zeros(
        operands: &Operands,
        dtype: DType,
        shape @ [slots, heads, ..]: [usize; 4],
        channels: usize,
    ) -> Result<Self> {
        let scales =
            SCALED.contains(&dtype).then(|| operands.zeros(DType::F32, &[slots, heads, channels]));
        Ok(Self { elements: operands.zeros(dtype, &shape)?, scales: scales.transpose()? })
    }

    /// Lends any states and their scales to a call that reads them.
    pub fn lend_initial(
        states: &Option<Self>,
    ) -> Result<(Option<TensorRef<'_>>, Option<TensorRef<'_>>)> {
        let Some(Self { elements, scales }) = states else { return Ok((None, None)) };
        Ok((Some(elements.tensor()?), lend(scales)?))
    }

    /// Lends the states and their scales to a call that writes them.
    pub fn lend(&mut self) -> Result<(Option<TensorMut<'_>>, Option<TensorMut<'_>>)> {
        let scales = self.scales.as_mut().map(DeviceTensor::tensor_mut).transpose()?;
        Ok((Some(self.elements.tensor_mut()?), scales))
    }

    /// Downloads the states and their scales, in the shapes of the inputs `like` if there are any.
    pub fn download(
        &self,
        operands: &Operands,
        names: Names,
        like: Option<Names>,
    ) -> Result<Vec<Output>> {
        let tensors = [&self.elements].into_iter().chain(&self.scales);
        let download = |(at, tensor): (usize, &DeviceTensor)| match like {
            Some(like) => operands.download_like(names[at], tensor, like[at]),
            None => tensor.download(names[at], &operands.stream),
        };
        tensors.enumerate().map(download).collect()
    }
}
