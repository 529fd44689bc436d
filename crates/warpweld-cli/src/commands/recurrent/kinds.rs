//! The kinds `scan`, `decode` and `speculate`, for any recurrent layer.

use anyhow::{Context, Result, ensure};
use warpweld::DType;
use warpweld::untyped::{Checkpoints, ScanMode, SequenceBounds};

use super::layer::{Call, Layer, Rows};
use super::operands::Operands;
use super::states::{FINAL, INITIAL, Names, States, initial_states, state_dtype};
use crate::devices::tensor::DeviceTensor;
use crate::files::Output;

const BEFORE: Names = ["pool_before", "scales_before"];
const AFTER: Names = ["pool_after", "scales_after"];
/// What only a scan reads, besides its offsets.
const SCAN_TENSORS: [&str; 3] = ["initial_states", "initial_scales", "checkpoint_lens"];

/// Reads a batch whose sequences lie one after the other, and their offsets.
fn packed<L: Layer>(operands: &Operands) -> Result<(L, Vec<i32>)> {
    let batch = operands.batch(L::VALUES, 3)?;
    Ok((L::read(operands, Rows::Packed(batch))?, operands.offsets(batch)?))
}

pub fn scan<L: Layer>(operands: &Operands) -> Result<Vec<Output>> {
    let (input, (layer, offsets)) = (operands.input, packed::<L>(operands)?);
    let [count, heads, rows, columns] = layer.states_shape(operands, offsets.len() - 1)?;
    let dtype = state_dtype(operands, INITIAL)?;
    let channels = layer.values().shape()[2];
    let states = |count| States::zeros(operands, dtype, [count, heads, rows, columns], channels);
    let initial = initial_states(operands, dtype)?;
    let mut last = states(count)?;
    let lengths = input
        .tensor("checkpoint_lens")
        .map(|_| operands.integers("checkpoint_lens"))
        .transpose()?;
    let entries = lengths.as_ref().map_or(0, Vec::len);
    ensure!(
        lengths.iter().flatten().all(|&length| count == 1 && (0..=offsets[1]).contains(&length)),
        "`checkpoint_lens` needs a single sequence, and must lie between 0 and its length"
    );
    input.refuse_unread(
        &[L::OTHER_TENSORS, &["slots", "num_accepted_tokens", BEFORE[1]]].concat(),
    )?;

    let saved_after = operands.table(&[count, entries], lengths.as_deref().unwrap_or_default())?;
    let saved_in = operands.table(&[count, entries], &Vec::from_iter(0..entries as i32))?;
    let offsets = operands.table(&[count + 1], &offsets)?;
    let mut output = operands.zeros(operands.dtype, layer.values().shape())?;
    let mut saved = states(entries)?;

    let bounds = SequenceBounds::Offsets(offsets.tensor()?);
    let mut call = Call::new(ScanMode::Prefill, bounds, output.tensor_mut()?);
    call.sequences.checkpoints =
        Some(Checkpoints { lengths: saved_after.tensor()?, slots: saved_in.tensor()? });
    (call.states.initial_states, call.scales.initial_scales) = States::lend_initial(&initial)?;
    (call.states.last_states, call.scales.last_scales) = last.lend()?;
    (call.states.checkpoint_states, call.scales.checkpoint_scales) = saved.lend()?;
    layer.launch(operands, call)?;

    let mut outputs = vec![operands.download_like(L::OUTPUT, &output, L::VALUES)?];
    outputs.extend(last.download(operands, FINAL, None)?);
    if lengths.is_some() {
        let names = ["checkpoint_states", "checkpoint_scales"];
        outputs.extend(saved.download(operands, names, None)?);
    }
    Ok(outputs)
}

/// Makes one speculative decode step, in which each sequence has several tokens and a row of slots.
pub fn speculate<L: Layer>(operands: &Operands) -> Result<Vec<Output>> {
    let (layer, offsets) = packed::<L>(operands)?;
    let mut pool = States::read(operands, state_dtype(operands, BEFORE)?, BEFORE)?;
    let (slots, counts) =
        (operands.required_as(DType::I32, "slots", 2)?, operands.integers("num_accepted_tokens")?);
    let null_slot = operands.null_slot()?;
    operands.input.refuse_unread(&[L::OTHER_TENSORS, &SCAN_TENSORS].concat())?;

    let offsets = operands.table(&[offsets.len()], &offsets)?;
    let counts = operands.table(&[counts.len()], &counts)?;
    let mut output = operands.zeros(operands.dtype, layer.values().shape())?;
    let bounds = SequenceBounds::Offsets(offsets.tensor()?);
    let mut call = Call::new(ScanMode::Decode, bounds, output.tensor_mut()?);
    call.sequences.slots = Some(slots.tensor()?);
    call.sequences.num_accepted_tokens = Some(counts.tensor()?);
    call.sequences.null_slot = null_slot;
    (call.states.state_pool, call.scales.state_scales) = pool.lend()?;
    layer.launch(operands, call)?;
    decoded::<L>(operands, &output, &pool)
}

/// Makes one call for each step. The file's activations are by step, and then by row.
pub fn decode<L: Layer>(operands: &Operands) -> Result<Vec<Output>> {
    let shape = operands.shape(L::VALUES, 4)?;
    let (steps, layer) = (shape[0], L::read(operands, Rows::Steps(shape[0]))?);
    let mut pool = States::read(operands, state_dtype(operands, BEFORE)?, BEFORE)?;
    ensure!(
        !operands.input.has_tensor("num_accepted_tokens"),
        "the input has `num_accepted_tokens`, which `decode` does not read; set the parameter `kind` to `speculate`"
    );
    let (slots, null_slot) = (operands.integers("slots")?, operands.null_slot()?);
    let real = slots.iter().filter(|&&slot| Some(slot) != null_slot);
    let mut named: Vec<_> = real.filter_map(|&slot| usize::try_from(slot).ok()).collect();
    let pool_slots = pool.elements.shape()[0];
    named.sort_unstable();
    ensure!(
        named.is_sorted_by(|a, b| a < b) && named.last() < Some(&pool_slots),
        "`slots` must differ from each other and lie below {pool_slots}, or be negative or the `null_slot`"
    );
    operands.input.refuse_unread(&[L::OTHER_TENSORS, &SCAN_TENSORS, &["cu_seqlens"]].concat())?;

    let slots = operands.table(&[slots.len()], &slots)?;
    let mut output = operands.zeros(operands.dtype, &shape)?;
    // An empty tensor may claim any number of steps, and one call checks its shapes.
    for step in 0..if shape.contains(&0) { steps.min(1) } else { steps } {
        let rows = output.tensor_mut()?.narrow(0, step..step + 1)?.reshape(&shape[1..])?;
        let mut call = Call::new(ScanMode::Decode, SequenceBounds::Equal(shape[1]), rows);
        call.step = Some(step);
        (call.sequences.slots, call.sequences.null_slot) = (Some(slots.tensor()?), null_slot);
        (call.states.state_pool, call.scales.state_scales) = pool.lend()?;
        layer.launch(operands, call).with_context(|| format!("in step {step}"))?;
    }
    decoded::<L>(operands, &output, &pool)
}

fn decoded<L: Layer>(
    operands: &Operands,
    output: &DeviceTensor,
    pool: &States,
) -> Result<Vec<Output>> {
    let mut outputs = vec![operands.download_like(L::OUTPUT, output, L::VALUES)?];
    outputs.extend(pool.download(operands, AFTER, Some(BEFORE))?);
    Ok(outputs)
}
