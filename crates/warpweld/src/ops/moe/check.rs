//! Checks the experts' outputs and their routing, and turns them into the operands of a kernel.

use bytemuck::Zeroable;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::moe::{Entries, Experts, Table};
use warpweld_simt::global::DevPtr;

use super::args::{ExpertsArgs, SharedGate};
use super::bad_index::bad_index_record;
use crate::device::{Device, Uses};
use crate::dtype::{DType, ElementType};
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::{TensorRef, product};

/// Kernels number tokens, choices and rows in 31 bits.
const MAX_COUNT: usize = i32::MAX as usize;

/// Experts that have passed their checks.
pub(crate) struct CheckedExperts<'a> {
    pub element: ElementType,
    /// The shape of their sum.
    pub shape: [usize; 2],
    pub experts: Experts,
    pub shared: Matrix,
    /// Checks the call's other matrices against that shape.
    pub operands: Operands<'a>,
    /// The packs of a row that the experts' outputs can move with vector accesses. `operands` does not know.
    pub whole_packs: u32,
}

impl ExpertsArgs<'_> {
    pub(crate) fn check<'a>(&self, device: &Device, uses: &'a Uses) -> Result<CheckedExperts<'a>> {
        let dtype = self.outputs.dtype();
        let element = ElementType::of("outputs", dtype)?;
        let [tokens, top_k, rows, hidden] = self.extent()?;
        self.check_options()?;
        let mut routed = Operands::new(uses, "outputs", self.outputs.shape())?;
        let outputs = routed.matrix("outputs", Some(&self.outputs), dtype, Access::Read)?;
        let mut operands = Operands::new(uses, "outputs", &[tokens, hidden])?;
        let shared = operands.matrix("shared", self.shared.as_ref(), dtype, Access::Read)?;

        let gate = self
            .shared_gate
            .as_ref()
            .map(|(SharedGate::Factors(gate) | SharedGate::Logits(gate))| gate);
        let (indices, index_type) =
            table(uses, "indices", self.indices.as_ref(), &[tokens, top_k])?;
        let (weights, weight_type) =
            floats(uses, "weights", self.weights.as_ref(), &[tokens, top_k])?;
        let (gate, gate_type) = floats(uses, "shared_gate", gate, &[tokens])?;
        let too_far = |_| {
            Error::layout("outputs", "has rows that are 4 GiB or more apart; make it contiguous")
        };
        let experts = Experts {
            outputs: outputs.base,
            row_bytes: outputs.row_bytes.try_into().map_err(too_far)?,
            rows: rows as u32,
            top_k: top_k as u32,
            first_token: 0,
            indices,
            weights,
            gate,
            index_type,
            weight_type,
            gate_type,
            factor: self.factor,
            gate_has_logits: matches!(self.shared_gate, Some(SharedGate::Logits(_))).into(),
            padding: 0,
            bad_index: if self.indices.is_some() {
                bad_index_record(device)?
            } else {
                DevPtr::NULL
            },
        };
        Ok(CheckedExperts {
            element,
            shape: [tokens, hidden],
            experts,
            shared,
            operands,
            whole_packs: routed.kernel_shape().whole_packs,
        })
    }

    /// The numbers of tokens, of choices for each, of rows in the outputs, and of columns.
    fn extent(&self) -> Result<[usize; 4]> {
        let (extent, routing) = match (&self.indices, self.outputs.shape()) {
            (Some(indices), &[rows, hidden]) => {
                let [tokens, top_k] = indices.layout::<2>("indices", DType::I32)?.shape;
                ([tokens, top_k, rows, hidden], "indices")
            }
            (None, &[tokens, top_k, hidden]) => {
                ([tokens, top_k, product(&[tokens, top_k]), hidden], "outputs")
            }
            (_, shape) => {
                let problem = format!(
                    "has shape {shape:?}, but must be [rows, hidden] with `indices`, and otherwise \
                     [tokens, top_k, hidden]"
                );
                return Err(Error::argument("outputs", problem));
            }
        };
        let names = [
            (routing, "tokens"),
            (routing, "choices"),
            ("outputs", "rows"),
            ("outputs", "columns"),
        ];
        match extent.into_iter().zip(names).find(|&(count, _)| count > MAX_COUNT) {
            Some((count, (name, what))) => Err(Error::argument(
                name,
                format!("has {count} {what}; the most is {MAX_COUNT}, so split it"),
            )),
            None => Ok(extent),
        }
    }

    fn check_options(&self) -> Result<()> {
        if !self.factor.is_finite() {
            return Err(Error::argument(
                "factor",
                format!("is {}, but must be finite", self.factor),
            ));
        }
        if self.shared_gate.is_some() && self.shared.is_none() {
            return Err(Error::argument(
                "shared_gate",
                "is given without `shared`; give both or neither",
            ));
        }
        Ok(())
    }
}

/// Checks a table whose entries may have any float type.
fn floats(
    uses: &Uses,
    name: &'static str,
    tensor: Option<&TensorRef<'_>>,
    shape: &[usize],
) -> Result<(Table, Entries)> {
    tensor.map(|tensor| ElementType::of(name, tensor.dtype())).transpose()?;
    table(uses, name, tensor, shape)
}

/// Checks a table of one or two axes, which may have any strides. Its type has been checked.
fn table(
    uses: &Uses,
    name: &'static str,
    tensor: Option<&TensorRef<'_>>,
    shape: &[usize],
) -> Result<(Table, Entries)> {
    let Some(tensor) = tensor else { return Ok(Zeroable::zeroed()) };
    let (layout, bytes) = (tensor.padded_layout(), tensor.dtype().bytes());
    uses.add(name, layout.owner)?;
    if tensor.shape() != shape {
        return Err(Error::shape(name, tensor.shape(), shape));
    }
    let address = layout.address;
    if !layout.is_empty() && (address == 0 || !address.is_multiple_of(bytes as u64)) {
        let problem = format!("starts at {address:#x}, which is null or not a multiple of {bytes}");
        return Err(Error::layout(name, problem));
    }
    if layout.end(bytes).is_none_or(|end| end - address > u32::MAX.into()) {
        let problem = format!(
            "has strides {:?}, which span 4 GiB or more; make it contiguous",
            tensor.strides()
        );
        return Err(Error::layout(name, problem));
    }
    // Only the stride of an axis that is never stepped along can be cut short here.
    let stride_of = |axis: usize| layout.strides[axis].wrapping_mul(bytes) as u32;
    let entries = match tensor.dtype() {
        DType::Bf16 => Entries::BF16,
        DType::F16 => Entries::F16,
        _ => Entries::WORDS,
    };
    Ok((
        Table { base: DevPtr::new(address), token_bytes: stride_of(0), choice_bytes: stride_of(1) },
        entries,
    ))
}
