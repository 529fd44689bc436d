//! Tests of resumed sequences, checkpoints and slots.

use anyhow::{Context, Error, Result, ensure};
use warpweld::{Device, PByN, SCAN_CHUNK_TOKENS, Sequences, bf16, f16};
use warpweld_reference::compare;

use super::call::{Call, Options, Tables, checked, checked_with};
use super::case::{Case, Results, Sequence};
use super::support::{Half, device};
use super::tensor::Tensor;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/chunked_prefill", chunked_prefill),
        Test::on_each_target("ssd/aligned_cuts", |machine| {
            aligned_cuts::<bf16>(machine)?;
            aligned_cuts::<f16>(machine)
        }),
        Test::on_each_target("ssd/prefix_caching", prefix_caching),
        Test::on_each_target("ssd/short_pieces", short_pieces),
        Test::on_each_target("ssd/speculation", speculation),
        Test::on_each_target("ssd/batch_mates", batch_mates),
    ]
}

fn sizes(machine: Machine) -> [usize; 4] {
    machine.scale([1, 16, 1, 16], [24, 64, 2, 128])
}

/// Runs the tokens of `whole` in several calls, each of which starts from the pool that the
/// previous call left. The joined results must be near those of the reference's single pass.
fn in_pieces<T: Half>(
    device: &Device,
    whole: &Case,
    batches: &[Vec<Sequence>],
    decodes: bool,
    options: Options<T>,
) -> Result<Results> {
    let row = whole.layer.heads * whole.layer.channels;
    let mut joined =
        Results { y: vec![f32::NAN; whole.token_count() * row], pool: whole.pool.clone() };
    for batch in batches {
        let piece = Case { pool: joined.pool, decodes, ..whole.select(batch) };
        let Results { y, pool } = checked_with::<T, f32>(device, &piece, options)?;
        for (to, from) in batch.iter().zip(&piece.sequences) {
            joined.y[to.tokens.start * row..to.tokens.end * row]
                .copy_from_slice(&y[from.tokens.start * row..from.tokens.end * row]);
        }
        joined.pool = pool;
    }
    whole.check::<T, f32>(&joined).map(|()| joined)
}

/// Cuts each sequence after its number of tokens in `at`. Returns the pieces before the cuts, and
/// those after.
fn cut(case: &Case, at: &[usize]) -> [Vec<Sequence>; 2] {
    [false, true].map(|later| {
        let piece = |(whole, &at): (&Sequence, &usize)| {
            let (start, end) = (whole.tokens.start, whole.tokens.end);
            // Each checkpoint goes to the piece that it lies in, and is skipped in the other piece.
            let moved = whole.checkpoints.iter().map(|&[length, slot]| match later {
                true => [length - at as i32, slot],
                false => [if length <= at as i32 { length } else { -1 }, slot],
            });
            let tokens = if later { start + at..end } else { start..start + at };
            Sequence { tokens, checkpoints: moved.collect(), ..whole.clone() }
        };
        case.sequences.iter().zip(at).map(piece).collect()
    })
}

fn chunked_prefill(machine: Machine) -> Result<()> {
    let mut case = Case::new::<bf16>(machine.seed, sizes(machine), &[300; 3]);
    case.layer.a.fill(-0.01);
    in_pieces::<bf16>(&device(machine)?, &case, &cut(&case, &[1, 150, 299]), false, |call| call)
        .map(drop)
}

/// Chunked prefill gives the bits of one call, if each cut lies a multiple of 64 tokens after the
/// sequence's start or its last checkpoint, and no call splits the sequence.
fn aligned_cuts<T: Half>(machine: Machine) -> Result<()> {
    const CHUNK: usize = SCAN_CHUNK_TOKENS;
    let device = device(machine)?;
    let compare = |case: &Case, at: &[usize], options: Options<T>| {
        let pieces = in_pieces::<T>(&device, case, &cut(case, at), false, options)?;
        let whole = checked_with::<T, f32>(&device, case, options)?;
        pieces.same_as(&whole).with_context(|| format!("cuts at {at:?}"))
    };
    // The state decays slowly, so that an error in it would reach the last token.
    let slow = |lengths: &[usize]| {
        let mut case = Case::new::<T>(machine.seed, sizes(machine), lengths).with_slots(4);
        case.layer.a.fill(-0.01);
        case
    };
    let mut short = slow(&[300; 3]);
    short.sequences[2].checkpoints = vec![[75, 3]];
    compare(&short, &[CHUNK, 4 * CHUNK, 75 + 2 * CHUNK], |call| call)?;
    compare(&slow(&[2100]), &[17 * CHUNK], |call| call.split(false))
}

fn prefix_caching(machine: Machine) -> Result<()> {
    let (device, lengths) = (device(machine)?, [384, 640, 896]);
    let mut case = Case::new::<bf16>(machine.seed, sizes(machine), &[500, 700, 900]).with_slots(6);
    case.layer.a.fill(-0.02);
    let mut prefixes = Vec::new();
    for ((sequence, length), slot) in case.sequences.iter_mut().zip(lengths).zip(3..) {
        prefixes.push(Sequence {
            write: slot,
            ..Sequence::new(sequence.tokens.start..sequence.tokens.start + length, sequence.read)
        });
        sequence.checkpoints = vec![[length as i32, slot]];
    }
    let saved = |results: Results| results.pool[3 * case.state_len()..].to_vec();
    let alone = saved(checked::<bf16, f32>(&device, &case.select(&prefixes))?);
    compare::same_floats("checkpoints", &saved(checked::<bf16, f32>(&device, &case)?), &alone)
        .map_err(Error::msg)?;
    in_pieces::<bf16>(&device, &case, &cut(&case, &[100; 3]), false, |call| call).map(drop)
}

/// The first piece reads slot 3 and writes slot 7, and the second piece resumes from slot 7.
fn short_pieces(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let mut case = Case::new::<bf16>(machine.seed, sizes(machine), &[9]).with_slots(8);
    (case.sequences[0].read, case.sequences[0].write) = (3, 7);
    for (length, decodes) in
        [1, 2, 3].into_iter().flat_map(|length| [(length, false), (length, true)])
    {
        let mut pieces = cut(&case, &[length]);
        pieces[1][0].read = 7;
        in_pieces::<bf16>(&device, &case, &pieces, decodes, |call| call)
            .with_context(|| format!("a piece of {length}"))?;
    }
    Ok(())
}

/// In speculative decoding, each step's state goes to a cache, and the pool is left unchanged.
fn speculation(machine: Machine) -> Result<()> {
    const STEPS: usize = 3;
    let (device, [heads, channels, _, state_size]) = (device(machine)?, sizes(machine));
    let mut case = Case {
        decodes: true,
        ..Case::new::<bf16>(machine.seed, sizes(machine), &[STEPS; 2]).with_slots(8)
    };
    for (sequence, first) in case.sequences.iter_mut().zip([2, 5]) {
        sequence.checkpoints = (0..STEPS as i32).map(|step| [step + 1, first + step]).collect();
    }
    let expected = checked::<bf16, f32>(&device, &case)?;

    let (stream, mut call) = (device.stream()?, Call::<bf16, f32>::new(&device, &case)?);
    let tables = Tables::new(&device, &case.sequences)?;
    let mut cache = Tensor::<f32, 4>::blank(
        &device,
        [8, heads, channels, state_size],
        Misalignment::default(),
    )?;
    let (step, pool) = call.describe()?;
    step.sequences(Sequences::equal(2).checkpoints(tables.lengths.view()?, tables.slots.view()?))
        .initial_states(PByN(pool.view()?))
        .checkpoint_states(PByN(cache.view_mut()?))
        .launch(&stream)?;
    call.results(&stream)?.same_as(&Results { y: expected.y, pool: case.pool.clone() })?;
    let saved = 2 * case.state_len()..;
    compare::same_floats("the cache", &cache.read(&stream)?[saved.clone()], &expected.pool[saved])
        .map_err(Error::msg)
}

/// A sequence has the same bits in every run, whether it is alone or between sequences of NaN.
fn batch_mates(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    let stream = device.stream()?;
    for (decodes, length) in [(false, 200), (true, 2)] {
        let mut case =
            Case { decodes, ..Case::new::<bf16>(machine.seed, sizes(machine), &[37, length, 5]) };
        let alone = checked::<bf16, f32>(&device, &case.select(&case.sequences[1..2]))?;
        case.sequences.iter_mut().step_by(2).for_each(|it| (it.read, it.write) = (-1, -1));
        let case = Case { sequences: Sequence::packed(&[37, length, 5]), ..case.poison() };
        let (state, row) = (case.state_len()..2 * case.state_len(), alone.y.len() / length);
        for run in 0..machine.scale(1, 20) {
            let mut call = Call::<bf16, f32>::new(&device, &case)?;
            call.launch(&stream)?;
            let Results { y, pool } = call.results(&stream)?;
            ensure!(y[37 * row..][..length * row] == alone.y, "`y` differs in run {run}");
            ensure!(
                pool[state.clone()] == alone.pool[state.clone()],
                "the state differs in run {run}"
            );
        }
    }
    Ok(())
}
