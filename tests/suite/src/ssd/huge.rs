//! Tests tensors so large that their offsets do not fit in 32 bits.

use std::ops::Range;

use anyhow::{Error, Result, ensure};
use warpweld::{Buffer, ChunkInputs, Device, NByP, PByN, Sequences, Stream, View, ViewMut, bf16};
use warpweld_reference::compare;
use warpweld_reference::ssd::Chunk;

use super::case::Case;
use super::support::tolerance;
use super::tensor::Tensor;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};

const SIZES: [usize; 4] = [256, 64, 8, 128];
const TOKENS: usize = 140_000;
/// The number of tokens at the end that have values. The earlier tokens are zeros, which leave the
/// state at zero.
const LIVE: usize = 1200;
const RESUMED: usize = 1024;
/// An `f32` pool of these states passes 2^31 elements at slot 1024.
const SLOTS: usize = 1030;

pub fn tests() -> Vec<Test> {
    vec![Test::alone("ssd/huge", huge).only(|machine| !machine.simulated)]
}

/// Copies between strided matrices, by a convolution of width 1.
fn copy(device: &Device, stream: &Stream, from: View<bf16, 2>, to: ViewMut<bf16, 2>) -> Result<()> {
    let ones = device.upload(&vec![bf16::ONE; from.shape()[1]])?;
    device.conv1d(from, ones.view([ones.len(), 1])?, to).silu(false).launch(stream)?;
    Ok(stream.synchronize()?)
}

/// All inputs are columns of one projection: z, x, B, C and dt.
fn huge(machine: Machine) -> Result<()> {
    let (device, [heads, channels, groups, state_size]) = (machine.device(0)?, SIZES);
    let (stream, case) = (device.stream()?, Case::new::<bf16>(machine.seed, SIZES, &[LIVE]));
    let tokens = &case.tokens;
    let parts =
        [tokens.z.as_ref().unwrap_or(&tokens.x), &tokens.x, &tokens.b, &tokens.c, &tokens.dt];
    let edge = |part: usize| parts[..part].iter().map(|values| values.len() / LIVE).sum::<usize>();
    let (width, row) = (edge(parts.len()), heads * channels);
    let mut projection = device.zeros::<bf16>(TOKENS * width)?;
    for (part, values) in parts.iter().enumerate() {
        let from =
            Tensor::new(&device, [LIVE, values.len() / LIVE], Misalignment::default(), values)?;
        let to = projection.view_mut([TOKENS, width])?.narrow(0, TOKENS - LIVE..TOKENS)?;
        copy(&device, &stream, from.view()?, to.narrow(1, edge(part)..edge(part + 1))?)?;
    }
    let vector = |values: &Option<Vec<f32>>| device.upload(values.as_deref().unwrap_or_default());
    let (a, bias, d) =
        (device.upload(&case.layer.a)?, vector(&case.layer.dt_bias)?, vector(&case.layer.d)?);
    let (mut y, mut pool) =
        (device.zeros::<bf16>(TOKENS * row)?, device.zeros::<f32>(SLOTS * case.state_len())?);
    let tables = device.upload(&[SLOTS as i32 - 1, -1, 0, (TOKENS - RESUMED) as i32])?;
    let entry = |index: usize| tables.view([4])?.narrow(0, index..index + 1);

    // Returns the last `LIVE` tokens of `y`.
    let mut run = |range: Range<usize>, sequences: Sequences, decodes: bool| -> Result<Vec<f32>> {
        let part = |part: usize| {
            projection
                .view([TOKENS, width])?
                .narrow(0, range.clone())?
                .narrow(1, edge(part)..edge(part + 1))
        };
        let (by_head, by_group) =
            ([range.len(), heads, channels], [range.len(), groups, state_size]);
        let (x, b, c) =
            (part(1)?.reshape(by_head)?, part(2)?.reshape(by_group)?, part(3)?.reshape(by_group)?);
        let mut live = Tensor::blank(&device, [LIVE, row], Misalignment::default())?;
        let stale = y.view_mut([TOKENS, row])?.narrow(0, TOKENS - RESUMED..TOKENS)?;
        copy(&device, &stream, live.view()?.narrow(0, 0..RESUMED)?, stale)?;
        let output = y.view_mut([TOKENS, heads, channels])?.narrow(0, range.clone())?;
        let start = if decodes { Device::decode_step } else { Device::scan };
        start(&device, x, part(4)?, a.view([heads])?, b, c, output)
            .sequences(sequences)
            .dt_bias(bias.view([heads])?)
            .dt_softplus(true)
            .skip(d.view([heads])?)
            .gate(part(0)?.reshape(by_head)?)
            .state_pool(PByN(pool.view_mut([SLOTS, heads, channels, state_size])?))
            .launch(&stream)?;
        copy(
            &device,
            &stream,
            y.view([TOKENS, row])?.narrow(0, TOKENS - LIVE..TOKENS)?,
            live.view_mut()?,
        )?;
        live.read(&stream)
    };
    let saving =
        Sequences::equal(1).checkpoints(entry(3)?.reshape([1, 1])?, entry(0)?.reshape([1, 1])?);
    let resuming = Sequences::equal(1).slots(entry(0)?).write_slots(entry(1)?);
    let whole = run(0..TOKENS, saving, false)?;
    let decoded = run(TOKENS - RESUMED..TOKENS, resuming, true)?;
    ensure!(
        run(TOKENS - RESUMED..TOKENS, resuming, false)? == whole,
        "a resumed call differs from one pass"
    );
    for head in case.checked_heads() {
        let expected =
            case.layer.recur(tokens, 0..LIVE, head, &mut vec![0.0; channels * state_size]);
        for y in [&whole, &decoded] {
            compare::near("y", &case.of_head(y, &(0..LIVE), head), &expected, tolerance::<bf16>())
                .map_err(Error::msg)?;
        }
    }
    chunk_scan(&device, &case, projection.view([TOKENS, width])?.narrow(1, 0..edge(4))?, &mut y)
}

/// If the earlier stages' results are all zero, the chunk scan gives just the gated `D x`.
fn chunk_scan(
    device: &Device,
    case: &Case,
    zxbc: View<bf16, 2>,
    y: &mut Buffer<bf16>,
) -> Result<()> {
    const CHUNK: usize = 128;
    let ([heads, channels, groups, state_size], slots) = (SIZES, TOKENS.div_ceil(CHUNK));
    let (stream, row, by_head) = (device.stream()?, heads * channels, [TOKENS, heads, channels]);
    let (halves, floats) =
        (device.zeros::<bf16>(slots * case.state_len())?, device.zeros(slots * heads * CHUNK)?);
    let cb = halves.view([halves.len()])?.narrow(0, 0..slots * groups * CHUNK * CHUNK)?;
    let (os, steps) =
        (halves.view([slots, heads, state_size, channels])?, floats.view([slots, heads, CHUNK])?);
    let chunks =
        ChunkInputs::new(NByP(os), steps, steps, cb.reshape([slots, groups, CHUNK, CHUNK])?);
    let (length, d) = (
        device.upload(&[TOKENS as i32])?,
        device.upload(case.layer.d.as_deref().unwrap_or_default())?,
    );
    let c = zxbc.narrow(1, 2 * row + groups * state_size..2 * (row + groups * state_size))?;
    let (x, c) =
        (zxbc.narrow(1, row..2 * row)?.reshape(by_head)?, c.reshape([TOKENS, groups, state_size])?);
    device
        .chunk_scan(x, c, chunks, length.view([1])?, y.view_mut(by_head)?)
        .skip(d.view([heads])?)
        .gate(zxbc.narrow(1, 0..row)?.reshape(by_head)?)
        .launch(&stream)?;

    let mut last = Tensor::blank(device, [1, row], Misalignment::default())?;
    copy(device, &stream, y.view([TOKENS, row])?.narrow(0, TOKENS - 1..TOKENS)?, last.view_mut()?)?;
    let zeros =
        Chunk { os: vec![0.0; state_size * channels], dc: vec![0.0], da: vec![0.0], cb: vec![0.0] };
    let expected = case.layer.scan_chunk(&case.tokens, LIVE - 1..LIVE, heads - 1, &zeros);
    compare::near("y", &last.read(&stream)?[row - channels..], &expected, tolerance::<bf16>())
        .map_err(Error::msg)
}
