//! Tests of the chunk scan alone.

use anyhow::{Context, Error, Result, ensure};
use warpweld::{ChunkInputs, Device, NByP, bf16, f16};
use warpweld_reference::ssd::Chunk;
use warpweld_reference::{compare, sample};

use super::case::Case;
use super::non_finite::agree;
use super::shapes::{random_sizes, random_skew, real_sizes};
use super::support::{Half, device, reported, tolerance};
use super::tensor::Tensor;
use crate::harness::image::Misalignment;
use crate::harness::{Machine, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("ssd/stage/random_calls", random_calls),
        Test::on_each_target("ssd/stage/real_models", real_models),
        Test::on_each_target("ssd/stage/range", range),
        Test::on_each_target("ssd/stage/non_finite", |machine| {
            non_finite::<bf16>(machine)?;
            non_finite::<f16>(machine)
        }),
        Test::on_each_target("ssd/stage/bad_lengths", bad_lengths),
    ]
}

struct Batch {
    case: Case,
    chunk: usize,
    /// The number of rows for each sequence, unless the batch is packed.
    padded: Option<usize>,
    lengths: Vec<usize>,
    /// Bad `last_token_ids` to use in place of the true ones, and the sequence whose entry is bad.
    told: Option<(Vec<i32>, usize)>,
}

impl Batch {
    fn new<T: Half>(
        seed: u64,
        sizes: [usize; 4],
        chunk: usize,
        lengths: &[usize],
        packed: bool,
    ) -> Self {
        let padded = lengths.iter().copied().max().filter(|_| !packed);
        let rows = Vec::from_iter(lengths.iter().map(|&length| padded.unwrap_or(length)));
        Self {
            case: Case::new::<T>(seed, sizes, &rows),
            chunk,
            padded,
            lengths: lengths.into(),
            told: None,
        }
    }

    fn first_slot(&self, sequence: usize) -> usize {
        match self.padded {
            Some(rows) => sequence * rows.div_ceil(self.chunk),
            None => (self.lengths[..sequence].iter().sum::<usize>().div_ceil(self.chunk)
                + sequence)
                .saturating_sub(1),
        }
    }

    /// Runs the batch and checks it against the reference. Everything that must not be read is NaN:
    /// unused slots, rows past a sequence's end, and `CB` above its diagonal.
    fn check<T: Half>(mut self, device: &Device) -> Result<()> {
        let (layer, chunk, tokens) = (self.case.layer.clone(), self.chunk, self.case.token_count());
        let (heads, groups, state) = (layer.heads, layer.groups, layer.channels * layer.state_size);
        let slots = self.first_slot(self.lengths.len());
        let [mut os, mut dc, mut da, mut cb] =
            [heads * state, heads * chunk, heads * chunk, groups * chunk * chunk]
                .map(|each| vec![f32::NAN; slots * each]);
        let (mut expected, mut live) = (Vec::new(), vec![false; tokens]);
        for (index, &length) in self.lengths.iter().enumerate() {
            let start = self.case.sequences[index].tokens.start;
            live[start..start + length].fill(true);
            for (slot, first) in (self.first_slot(index)..).zip((0..length).step_by(chunk)) {
                let rows = start + first..start + length.min(first + chunk);
                let mut of_group = Vec::new();
                for head in 0..heads {
                    let own = sample::chunk::<T>(
                        (slot * heads + head) as u64,
                        &layer,
                        if head % (heads / groups) == 0 { chunk } else { 1 },
                    );
                    let steps = sample::uniform::<f32>(
                        &mut fastrand::Rng::with_seed(head as u64),
                        chunk,
                        [0.0, 0.2],
                    );
                    if own.dc.len() == chunk {
                        of_group = vec![own.clone()];
                    }
                    let logarithms =
                        of_group[0].da.iter().map(|sum| sum * -layer.a[head]).collect();
                    let own =
                        Chunk { dc: steps, da: logarithms, cb: of_group[0].cb.clone(), ..own };
                    let (at, group) = (slot * heads + head, slot * groups + layer.group(head));
                    os[at * state..][..state].copy_from_slice(&own.os);
                    dc[at * chunk..][..rows.len()].copy_from_slice(&own.dc[..rows.len()]);
                    da[at * chunk..][..rows.len()].copy_from_slice(&own.da[..rows.len()]);
                    for row in 0..rows.len() {
                        cb[(group * chunk + row) * chunk..][..=row]
                            .copy_from_slice(&own.cb[row * chunk..][..=row]);
                    }
                    if self.case.checked_heads().any(|checked| checked == head) {
                        expected.push((
                            rows.clone(),
                            head,
                            layer.scan_chunk(&self.case.tokens, rows.clone(), head, &own),
                        ));
                    }
                }
            }
        }
        let inputs = &mut self.case.tokens;
        for all in [&mut inputs.x, &mut inputs.c].into_iter().chain(&mut inputs.z) {
            let each = (all.len() / tokens.max(1)).max(1);
            all.chunks_mut(each)
                .zip(&live)
                .filter(|(_, live)| !**live)
                .for_each(|(row, _)| row.fill(f32::NAN));
        }

        let y = self.run::<T>(device, slots, [&os, &dc, &da, &cb])?;
        for (token, (y, live)) in y.chunks(heads * layer.channels).zip(live).enumerate() {
            ensure!(y.iter().all(|y| y.is_finite() == live), "token {token} has {y:?}");
        }
        expected.into_iter().try_for_each(|(rows, head, expected)| {
            let name = format!("y of {rows:?}, head {head}");
            compare::near(&name, &self.case.of_head(&y, &rows, head), &expected, tolerance::<T>())
                .map_err(Error::msg)
        })
    }

    fn run<T: Half>(
        &self,
        device: &Device,
        slots: usize,
        [os, dc, da, cb]: [&[f32]; 4],
    ) -> Result<Vec<f32>> {
        let (Case { layer, tokens, skew, .. }, chunk, dense) =
            (&self.case, self.chunk, Misalignment::default());
        let by_head = [self.case.token_count(), layer.heads, layer.channels];
        let x = Tensor::<T, 3>::new(device, by_head, *skew, &tokens.x)?;
        let c =
            Tensor::new(device, [by_head[0], layer.groups, layer.state_size], *skew, &tokens.c)?;
        let z = tokens.z.as_ref().map(|z| Tensor::new(device, by_head, *skew, z)).transpose()?;
        let d = layer.d.as_ref().map(|d| Tensor::plain(device, [layer.heads], d)).transpose()?;
        let os =
            Tensor::new(device, [slots, layer.heads, layer.state_size, layer.channels], dense, os)?;
        let cb = Tensor::new(device, [slots, layer.groups, chunk, chunk], dense, cb)?;
        let [dc, da] =
            [dc, da].map(|values| Tensor::plain(device, [slots, layer.heads, chunk], values));
        let end = |index: usize| {
            self.lengths[index]
                + if self.padded.is_some() { 0 } else { self.case.sequences[index].tokens.start }
        };
        let ends = self
            .told
            .clone()
            .map(|it| it.0)
            .unwrap_or((0..self.lengths.len()).map(|index| end(index) as i32).collect());
        let (dc, da, ends) = (dc?, da?, Tensor::plain(device, [ends.len()], &ends)?);
        let (stream, mut y) = (device.stream()?, Tensor::blank(device, by_head, *skew)?);
        if self.told.is_some() {
            y = Tensor::new(device, by_head, *skew, &tokens.x)?;
        }

        let chunks = ChunkInputs::new(NByP(os.view()?), dc.view()?, da.view()?, cb.view()?);
        let mut call = device
            .chunk_scan(x.view()?, c.view()?, chunks, ends.view()?, y.view_mut()?)
            .packed(self.padded.is_none());
        if let Some(d) = &d {
            call = call.skip(d.view()?);
        }
        if let Some(z) = &z {
            call = call.gate(z.view()?);
        }
        call.launch(&stream)?;
        if let Some((told, sequence)) = &self.told {
            reported(&stream, device, ("last_token_ids", told[*sequence]), &[*sequence])?;
        }
        y.read(&stream)
    }
}

fn random_calls(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    (0..machine.scale(12, 80)).try_for_each(|round| {
        let seed = machine.seed * 1000 + round;
        [random_call::<bf16>, random_call::<f16>][round as usize % 2](
            &device,
            seed,
            machine.scale(300, 700),
        )
        .with_context(|| format!("seed {seed}"))
    })
}

fn random_call<T: Half>(device: &Device, seed: u64, longest: usize) -> Result<()> {
    let rng = &mut fastrand::Rng::with_seed(seed);
    let lengths = Vec::from_iter(
        (0..rng.usize(1..4)).map(|_| rng.usize(..longest) >> [0, 0, 2, 12][rng.usize(..4)]),
    );
    let mut batch =
        Batch::new::<T>(seed, random_sizes(rng), 128 << rng.u8(..2), &lengths, rng.bool());
    batch.case.skew = random_skew(rng);
    batch.case.tokens.z.take_if(|_| rng.bool());
    batch.case.layer.d.take_if(|_| rng.bool());
    batch.check::<T>(device)
}

fn real_models(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    real_sizes(machine).into_iter().try_for_each(|sizes| {
        Batch::new::<bf16>(machine.seed, sizes, 128, &[70], true)
            .check::<bf16>(&device)
            .with_context(|| format!("{sizes:?}"))
    })
}

/// A batch of one head with N = 16, in one chunk of 128 rows.
fn lone_chunk<T: Half>(seed: u64, channels: usize) -> (Batch, Chunk) {
    let mut batch = Batch::new::<T>(seed, [1, channels, 1, 16], 128, &[120], true);
    let chunk = sample::chunk::<T>(seed, &batch.case.layer, 128);
    batch.case.tokens.z.take_if(|_| channels == 64);
    (batch, chunk)
}

impl Batch {
    fn check_lone<T: Half>(&self, device: &Device, chunk: &Chunk) -> Result<()> {
        let y = self.run::<T>(device, 1, [&chunk.os, &chunk.dc, &chunk.da, &chunk.cb])?;
        agree::<T>("y", &y, &self.case.layer.scan_chunk(&self.case.tokens, 0..120, 0, chunk))
    }
}

/// `M` lies far outside the range of f16, but `y` lies inside it.
fn range(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (channels, [x, dc, cb]) in
        [64, 80, 128].into_iter().flat_map(|it| [(it, [13, -22, 0]), (it, [-13, 10, 12])])
    {
        let (mut batch, mut chunk) = lone_chunk::<f16>(machine.seed, channels);
        for (values, by) in [(&mut batch.case.tokens.x, x), (&mut chunk.cb, cb)] {
            values.iter_mut().for_each(|it| *it = f16::from_f32(*it * 2f32.powi(by)).to_f32());
        }
        chunk.dc.iter_mut().for_each(|step| *step *= 2f32.powi(dc));
        chunk.os.fill(0.0);
        batch.case.layer.d = None;
        batch
            .check_lone::<f16>(&device, &chunk)
            .with_context(|| format!("P = {channels}, steps of 2^{dc}"))?;
    }
    Ok(())
}

/// NaN and infinity reach no earlier row. `dA` may be minus infinity, and it may rise.
fn non_finite<T: Half>(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for channels in [64, 80, 128] {
        let (mut batch, mut chunk) = lone_chunk::<T>(machine.seed, channels);
        for (row, channel) in [(40, 3), (47, channels - 1), (100, 20), (119, 0)] {
            batch.case.tokens.x[row * channels + channel] = [f32::NAN, f32::INFINITY][row % 2];
        }
        batch.case.tokens.c[9 * 16 + 2] = f32::NAN;
        (chunk.cb[21 * 128 + 5], chunk.dc[115]) = (f32::INFINITY, f32::NAN);
        batch.check_lone::<T>(&device, &chunk).with_context(|| format!("P = {channels}"))?;
    }
    let (batch, mut chunk) = lone_chunk::<T>(machine.seed, 8);
    chunk.da.iter_mut().for_each(|sum| *sum = -*sum);
    batch.check_lone::<T>(&device, &chunk).context("a positive A")?;
    chunk.da.fill(f32::NEG_INFINITY);
    batch.check_lone::<T>(&device, &chunk).context("A = -inf")
}

/// A bad length makes its own sequence NaN. Bad ends in a packed batch make all sequences NaN.
fn bad_lengths(machine: Machine) -> Result<()> {
    let device = device(machine)?;
    for (packed, told, sequence) in [
        (false, [150, 151, 150], 1),
        (false, [150, -1, 150], 1),
        (true, [150, 100, 450], 1),
        (true, [150, 300, 451], 2),
        (true, [i32::MIN, 300, 450], 0),
    ] {
        let batch = Batch::new::<bf16>(machine.seed, [3, 72, 1, 8], 128, &[150; 3], packed);
        let batch = Batch { told: Some((told.into(), sequence)), ..batch };
        let zeros = [3 * 72 * 8, 3 * 128, 3 * 128, 128 * 128].map(|each| vec![0.0; 6 * each]);
        let y = batch.run::<bf16>(&device, 6, zeros.each_ref().map(|it| &it[..]))?;
        for (index, y) in y.chunks(y.len() / 3).enumerate() {
            let failed = packed || index == sequence;
            ensure!(y.iter().all(|y| y.is_nan() == failed), "{told:?}: sequence {index}");
        }
    }
    Ok(())
}
