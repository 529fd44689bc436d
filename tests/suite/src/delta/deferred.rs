//! Tests the decode step on deferred states, and the calls that continue from it.

use anyhow::{Context, Error, Result, ensure};
use warpweld::untyped::FlushArgs;
use warpweld::{DType, Device, StateLayout, Stream};
use warpweld_reference::compare;

use super::call::{Call, Case, LAYOUTS, Setup, case, case_of, ungated};
use crate::decode::pool::{Tables, same};
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};
use crate::ssd::case::{Results, Sequence};
use crate::ssd::operands::{Pool, Speculation, bound};
use crate::ssd::support::{device, reported};
use crate::ssd::tensor::Tensor;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("delta/deferred/qwen_steps", qwen_steps),
        Test::alone("delta/deferred/shapes", shapes),
        Test::alone("delta/deferred/traps", traps),
        Test::on_each_target("delta/deferred/speculation", speculation),
        Test::alone("delta/deferred/tables", tables),
        Test::alone("delta/deferred/failures", failures),
        Test::alone("delta/deferred/other_layout", other_layout),
        Test::alone("delta/deferred/graph", graph),
    ]
}

/// A pool with its rings, which lives through many calls on parts of a case's tokens.
struct Deferred<'a> {
    device: &'a Device,
    setup: Setup,
    stream: Stream,
    pool: Pool,
    ring: Option<Tensor<u8, 2>>,
}

impl<'a> Deferred<'a> {
    /// Starts from the case's pool, with rings that hold NaN.
    fn new(device: &'a Device, setup: &Setup) -> Result<Self> {
        let (layer, slots) = (&setup.case.layer, setup.case.slots());
        let sizes = [layer.heads, layer.key_size, layer.value_size];
        let bytes = device.delta_rule_ring_bytes(sizes, layer.key_heads)?;
        let ring = Some(Tensor::plain(device, [slots, bytes], &vec![0xFF; slots * bytes])?);
        let pool = Call::new(device, setup)?.pool;
        Ok(Self { device, setup: setup.clone(), stream: device.stream()?, pool, ring })
    }

    /// Lets `launch` enqueue a call on these parts. The pool in the results has not been flushed.
    fn run_with(
        &mut self,
        parts: &[Sequence],
        accepted: Option<&[i32]>,
        launch: impl FnOnce(&mut Call<'_>, &Stream) -> Result<()>,
    ) -> Result<Results> {
        let table = Vec::from_iter(parts.iter().map(|it| vec![it.read]));
        let speculation = accepted.map(|it| Speculation { table, accepted: it.to_vec() });
        let setup = Setup { speculation, ..self.setup.with(self.setup.case.select(parts)) };
        let mut call = Call::new(self.device, &setup)?;
        std::mem::swap(&mut call.pool, &mut self.pool);
        call.ring = self.ring.take();
        let results = launch(&mut call, &self.stream).and_then(|()| call.results(&self.stream));
        (self.pool, self.ring) = (call.pool, call.ring);
        results
    }

    fn run(&mut self, parts: &[Sequence], accepted: Option<&[i32]>) -> Result<Results> {
        self.run_with(parts, accepted, |call, stream| call.launch(stream))
    }

    /// Flushes the slots of some sequences, or else all, and returns the pool.
    fn flush(&mut self, tables: Option<&Tables>) -> Result<Vec<f32>> {
        let Setup { activations, layout, case, .. } = &self.setup;
        let pool = self.pool.arguments()?.0.context("no pool")?;
        let ring = self.ring.as_mut().context("no ring")?.view_mut()?.into();
        let mut args =
            FlushArgs::delta_rule(*activations, (*layout, pool), ring, case.layer.key_heads);
        if let Some(tables) = tables {
            args.sequences = tables.sequences()?.into();
        }
        args.launch(self.device, &self.stream)?;
        self.setup.read_pool(&self.pool, &self.stream)
    }
}

fn decoding(case: Case, layout: StateLayout) -> Setup {
    Setup { layout, ..Setup::new(Case { decodes: true, ..case }, DType::Bf16, DType::F32) }
}

/// What these parts of the case's tokens give if no state is deferred.
fn plain(device: &Device, setup: &Setup, parts: &[Sequence]) -> Result<Results> {
    Setup { is_rectangular: false, ..setup.with(setup.case.select(parts)) }.run(device)
}

/// Takes each sequence through the case in calls of `at_once` tokens, flushes, and checks the results. The sequences
/// end together, so their rings fill at different times. Until one starts, it is padding.
fn decode_all(device: &Device, setup: &Setup, at_once: usize) -> Result<Results> {
    let (case, mut deferred) =
        (&setup.case, Deferred::new(device, &Setup { null_slot: Some(-1), ..setup.clone() })?);
    let mut y = vec![Vec::new(); case.sequences.len()];
    for left in (at_once..=case.sequences[0].tokens.len()).rev().step_by(at_once) {
        let parts = Vec::from_iter(case.sequences.iter().map(|it| {
            let start = it.tokens.end.saturating_sub(left);
            Sequence::new(
                start..start + at_once,
                if left <= it.tokens.len() { it.read } else { -1 },
            )
        }));
        let found = deferred.run(&parts, None)?.y;
        for (at, found) in found.chunks(found.len() / parts.len()).enumerate() {
            if parts[at].is_padding() {
                ensure!(found.iter().all(|&it| it == 0.0), "padding has {found:?}");
            } else {
                y[at].extend_from_slice(found);
            }
        }
    }
    let found = Results { y: y.concat(), pool: deferred.flush(None)? };
    if setup.states == DType::F32 {
        same("the flushed pool", &found.pool, &plain(device, setup, &case.sequences)?.pool)?;
    }
    setup.check(&found).map(|()| found)
}

/// Heads of 128 channels have kernels of their own, which give the bits of the general ones.
fn qwen_steps(machine: Machine) -> Result<()> {
    let (device, sizes) = (&device(machine)?, machine.scale([1, 1, 128, 128], [4, 8, 128, 128]));
    for (layout, lengths) in LAYOUTS.into_iter().zip([&[18, 2][..], &[17]]) {
        let general = decoding(case::<f32>(machine.seed, sizes, lengths), layout);
        let usual = Setup { is_rectangular: true, ..general.clone() };
        let found = decode_all(device, &usual, 1).with_context(|| usual.about())?;
        found.same_as(&decode_all(device, &general, 1)?).with_context(|| usual.about())?;
    }
    Ok(())
}

fn shapes(machine: Machine) -> Result<()> {
    let (device, skew) = (&device(machine)?, Misalignment { shift: 1, padding: 3 });
    for (sizes, activations, states) in [
        ([2, 4, 8, 40], DType::F16, DType::F32),
        ([1, 1, 256, 8], DType::Bf16, DType::F32),
        ([1, 1, 136, 24], DType::F16, DType::F32),
        ([1, 2, 96, 16], DType::Bf16, DType::Bf16),
        ([1, 1, 24, 48], DType::F16, DType::F16),
    ] {
        for (layout, at_once) in LAYOUTS.into_iter().zip([3, 7]) {
            let case = Case { skew, ..case::<f32>(machine.seed, sizes, &[21]) };
            let setup = Setup { activations, states, ..decoding(case, layout) };
            decode_all(device, &setup, at_once)
                .with_context(|| format!("{sizes:?}: {}", setup.about()))?;
        }
    }
    Ok(())
}

fn traps(machine: Machine) -> Result<()> {
    let (device, good) = (&device(machine)?, case_of::<f32>(machine.seed, ungated(64, 8), &[20]));
    let [mut parallel, mut forgetting, mut long] = [(); 3].map(|()| good.clone());
    parallel.tokens.k = good.tokens.k[..64].repeat(20);
    (parallel.tokens.g, parallel.tokens.beta) = (vec![0.0; 20], vec![2.0; 20]);
    forgetting.tokens.k[..2 * 64].fill(0.0);
    (forgetting.tokens.g[5], forgetting.tokens.beta[9]) = (f32::NEG_INFINITY, 0.0);
    // Without their decays, these keys would take the query beyond the range of `f32`.
    (long.layer.l2_norm, long.tokens.g) = (false, vec![-30.0; 20]);
    long.tokens.k.iter_mut().for_each(|it| *it *= 4096.0);
    for (name, case) in
        [("parallel keys", parallel), ("no decay or update", forgetting), ("long keys", long)]
    {
        decode_all(device, &decoding(case, StateLayout::VByK), 4).context(name)?;
    }
    Ok(())
}

/// Drafts wait in the ring until they are accepted or dropped.
fn speculation(machine: Machine) -> Result<()> {
    let (device, mut rng) = (&device(machine)?, fastrand::Rng::with_seed(machine.seed));
    let case = case::<f32>(machine.seed, machine.scale([1, 2, 16, 8], [4, 8, 128, 128]), &[20, 20]);
    for layout in LAYOUTS {
        let mut setup = decoding(case.clone(), layout);
        let (mut deferred, mut accepted, mut parts) =
            (Deferred::new(device, &setup)?, [1, 0], Vec::new());
        for lengths in [[4, 1], [16, 4], [3, 0], [16, 9], [5, 9], [4, 4]] {
            let starts = [(); 2].map(|()| rng.usize(..24));
            let part = |at: usize, length: usize| {
                Sequence::new(starts[at]..starts[at] + length, at as i32)
            };
            parts = vec![part(0, lengths[0]), part(1, lengths[1])];
            let expected =
                Vec::from_iter(plain(device, &setup, &parts)?.y.into_iter().map(f64::from));
            let y = deferred.run(&parts, Some(&accepted))?.y;
            compare::near("o", &y, &expected, bound(DType::Bf16) / 3.0).map_err(Error::msg)?;
            let kept = lengths.map(|length| rng.usize(length.min(1)..=length));
            // An empty sequence keeps its drafts, and so its count.
            accepted = [0, 1].map(|at| if kept[at] == 0 { accepted[at] } else { kept[at] as i32 });
            setup.case.pool = plain(device, &setup, &[part(0, kept[0]), part(1, kept[1])])?.pool;
        }
        let tables = Tables::new(device, &parts, Some(&accepted))?;
        same("the flushed pool", &deferred.flush(Some(&tables))?, &setup.case.pool)?;
    }
    Ok(())
}

/// Steps and prompts with every kind of table, on slots that have tokens in their rings.
fn tables(machine: Machine) -> Result<()> {
    let (device, mut rng) = (&device(machine)?, fastrand::Rng::with_seed(machine.seed));
    for (round, decodes) in [true, true, true, true, false, false].into_iter().enumerate() {
        let (mut sequences, slots) = Sequence::random(&mut rng, &[0, 1, 3, 18]);
        // Two sequences start from one slot, which neither writes.
        let shared = slots as i32;
        sequences.extend(
            [1, 2].map(|more| Sequence { write: shared + more, ..Sequence::new(0..2, shared) }),
        );
        let case = case::<f32>(rng.u64(..), [1, 2, 16, 8], &[22]).with_slots(slots + 3);
        let mut setup = decoding(case, LAYOUTS[round % 2]);
        let named = sequences[..5].iter().map(|it| it.read.max(it.write)).filter(|&slot| slot >= 0);
        let earlier = Vec::from_iter(named.map(|slot| Sequence::new(0..rng.usize(1..16), slot)));
        let mut deferred = Deferred::new(device, &setup)?;
        deferred.run(&earlier, None)?;
        setup.case.pool = plain(device, &setup, &earlier)?.pool;
        (deferred.setup.case.decodes, setup.case.decodes) = (decodes, decodes);
        let found = Results { y: deferred.run(&sequences, None)?.y, pool: deferred.flush(None)? };
        let about = || format!("{}: {sequences:?}", setup.about());
        same("the pool", &found.pool, &plain(device, &setup, &sequences)?.pool)
            .with_context(about)?;
        setup.with(setup.case.select(&sequences)).check(&found).with_context(about)?;
    }
    Ok(())
}

/// A bad entry or a wrong ring fails its own sequence, and a call with no ring cannot use a stale state.
fn failures(machine: Machine) -> Result<()> {
    let (device, mut case) =
        (&device(machine)?, case::<f32>(machine.seed, [1, 1, 16, 8], &[10, 10]));
    case.pool = case.pool[..case.state_len()].repeat(2);
    let (setup, first) =
        (decoding(case, StateLayout::VByK), [Sequence::new(0..2, 0), Sequence::new(2..4, 1)]);
    for (slot, length, count, copies, entry) in [
        (2, 1, 1, false, ("slots", 2)),
        (0, 1, 3, false, ("num_accepted_tokens", 3)),
        (0, 17, 1, false, ("offsets", 17)),
        (0, 1, 1, true, ("slots", 0)),
    ] {
        let mut deferred = Deferred::new(device, &setup)?;
        let marked = deferred.run(&first, Some(&[1, 1]))?.pool;
        if copies {
            let pool = marked[marked.len() / 2..].repeat(2);
            deferred.pool =
                Call::new(device, &setup.with(Case { pool, ..setup.case.clone() }))?.pool;
        }
        let parts = [Sequence::new(0..length, slot), Sequence::new(4..5, 1)];
        let found = deferred.run_with(&parts, Some(&[count, 2]), |call, stream| {
            call.launch(stream).and_then(|()| reported(stream, device, entry, &[0]))
        })?;
        ensure!(
            found.y.iter().enumerate().all(|(at, it)| it.is_nan() == (at < 8 * length)),
            "{entry:?}"
        );
        let pool = deferred.flush(None)?;
        ensure!(
            pool.iter().enumerate().all(|(at, it)| it.is_nan() == (at < 128 && slot == 0)),
            "{entry:?}"
        );
    }
    for (layout, decodes) in LAYOUTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let setup = Setup { layout, ..setup.clone() };
        let pool = Deferred::new(device, &setup)?.run(&first, None)?.pool;
        let y = setup.with(Case { pool, decodes, ..setup.case.clone() }).run(device)?.y;
        ensure!(y.chunks(8).all(|token| token[0].is_nan()), "a stale state gave {y:?}");
    }
    Ok(())
}

/// Where K equals V, only the ring can tell that a flush has the wrong layout.
fn other_layout(machine: Machine) -> Result<()> {
    let device = &device(machine)?;
    let setup = decoding(case::<f32>(machine.seed, [1, 1, 16, 16], &[2]), StateLayout::VByK);
    let mut deferred = Deferred::new(device, &setup)?;
    deferred.run(&setup.case.sequences, None)?;
    deferred.setup.layout = StateLayout::KByV;
    ensure!(deferred.flush(None).is_err(), "the flush took the ring");
    reported(&deferred.stream, device, ("slots", 0), &[0])?;
    ensure!(deferred.flush(None)?.iter().all(|it| it.is_nan()), "the state is not NaN");
    Ok(())
}

/// One captured step serves every position in the ring, and only every sixteenth changes more than the mark.
fn graph(machine: Machine) -> Result<()> {
    let setup = decoding(case::<f32>(machine.seed, [1, 1, 16, 8], &[1]), StateLayout::KByV);
    let device = device(machine)?;
    let device = &device.with_target(device.info().target)?;
    device.prepare_delta_rule::<warpweld::bf16>(16)?;
    let (mut deferred, mut before) = (Deferred::new(device, &setup)?, setup.case.pool.clone());
    deferred.run_with(&setup.case.sequences, None, |call, stream| {
        let graph = stream.capture(|| call.launch(stream))?;
        for step in 1..=34 {
            // SAFETY: `call` owns every buffer that the graph uses, and outlives the wait for the results.
            unsafe { graph.launch(stream) }?;
            let (after, is_due) = (call.results(stream)?.pool, step % 16 == 0);
            ensure!(
                (after[1..] != before[1..]) == is_due && after[0].is_nan() != is_due,
                "step {step}"
            );
            before = after;
        }
        Ok(())
    })?;
    let repeated = setup.with(setup.case.select(&vec![setup.case.sequences[0].clone(); 34]));
    same(
        "the flushed pool",
        &deferred.flush(None)?,
        &plain(device, &repeated, &[Sequence::new(0..34, 0)])?.pool,
    )
}
