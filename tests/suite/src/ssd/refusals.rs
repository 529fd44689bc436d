//! Tests that bad calls are refused with the argument's name, and leave their outputs untouched.

use anyhow::{Result, ensure};
use warpweld::{Buffer, ChunkInputs, Device, NByP, PByN, Sequences, View, ViewMut, bf16};

use crate::harness::{Machine, Test, refused};

pub fn tests() -> Vec<Test> {
    vec![Test::alone("ssd/refusals", refusals)]
}

/// Makes views of any shape at one address, for calls that never run.
pub struct Phantom(Buffer<u8>);

impl Phantom {
    pub fn address(&self) -> u64 {
        self.0.view([self.0.len()]).map_or(0, |view| view.address())
    }

    pub fn input<T, const N: usize>(&self, shape: [usize; N]) -> View<'_, T, N> {
        // SAFETY: every call that gets this view is refused, so no kernel accesses it.
        unsafe { View::from_raw(self.address(), shape) }
    }

    pub fn output<T, const N: usize>(&self, shape: [usize; N]) -> ViewMut<'_, T, N> {
        // SAFETY: every call that gets this view is refused, so no kernel accesses it.
        unsafe { ViewMut::from_raw(self.address(), shape) }
    }
}

fn refusals(machine: Machine) -> Result<()> {
    with_phantoms(machine, |device, any| scans(device, any).and_then(|()| chunk_scans(device, any)))
}

/// Runs `calls`, and checks that none of them wrote through a phantom's view.
pub fn with_phantoms(machine: Machine, calls: fn(&Device, &Phantom) -> Result<()>) -> Result<()> {
    let device = machine.device(0)?;
    let memory = Phantom(device.upload(&[0x3C; 4096])?);
    calls(&device, &memory)?;
    ensure!(memory.0.read(&device.stream()?)? == [0x3C; 4096], "a refused call wrote something");
    Ok(())
}

fn scans(device: &Device, any: &Phantom) -> Result<()> {
    let stream = device.stream()?;
    let scan = |tokens, [heads, channels, groups, state_size]: [usize; 4]| {
        let (x, b) = ([tokens, heads, channels], [tokens, groups, state_size]);
        device.scan::<bf16>(
            any.input(x),
            any.input([tokens, heads]),
            any.input([heads]),
            any.input(b),
            any.input(b),
            any.output(x),
        )
    };
    let usual = || scan(4, [2, 8, 1, 16]);
    let pool = |shape| PByN(any.output::<f32, 4>(shape));
    let strided = |shift: u64, strides| {
        // SAFETY: every call that gets this view is refused, so no kernel accesses it.
        PByN(unsafe {
            ViewMut::<f32, 4>::from_raw_strided(any.address() + shift, [2, 2, 8, 16], strides)
        })
    };
    let checkpoints = Sequences::equal(1).checkpoints(any.input([1, 2]), any.input([1, 2]));
    let speculating =
        Sequences::equal(1).slot_table(any.input([1, 3])).num_accepted_tokens(any.input([1]));
    let (x, b) = ([4, 2, 8], any.input([4, 1, 16]));
    let step = || {
        device.decode_step::<bf16>(
            any.input(x),
            any.input([4, 2]),
            any.input([2]),
            b,
            b,
            any.output(x),
        )
    };
    let codes = |state_size| PByN(any.output::<i8, 4>([1, 2, 8, state_size]));
    for (call, words) in [
        (scan(4, [2, 12, 1, 16]), &["head dimension of 12"][..]),
        (scan(4, [2, 8, 1, 20]), &["state size of 20"]),
        (scan(4, [2, 8, 1, 264]), &["state size of 264", "256"]),
        (scan(4, [4, 8, 3, 16]), &["3 groups", "4 heads"]),
        (scan(4, [0, 8, 0, 16]), &["0 groups"]),
        (scan(1 << 31, [2, 8, 1, 16]), &["2147483648 tokens"]),
        (scan(usize::MAX, [usize::MAX, 8, 1, 16]), &["elements in a state"]),
        (scan(4096, [2, 8, 1, 16]), &["`scratch` has 0 bytes", "scan_scratch_bytes"]),
        (usual().gate(any.input([4, 2, 16])), &["`z`", "[4, 2, 8]"]),
        (usual().skip_per_channel::<f32>(any.input([2, 9])), &["`d`", "[2, 8]"]),
        (usual().dt_limits(0.5, 0.1), &["`dt_limits`"]),
        (usual().dt_limits(-0.5, 0.1), &["`dt_limits`"]),
        (usual().dt_limits(f32::NAN, 1.0), &["`dt_limits`"]),
        (usual().sequences(Sequences::equal(3)), &["3 of equal length", "4 tokens"]),
        (usual().sequences(Sequences::equal(0)), &["0 of equal length"]),
        (usual().sequences(Sequences::packed(any.input([0]))), &["`offsets`"]),
        (usual().sequences(Sequences::equal(2).slots(any.input([3]))), &["`slots`", "[2]"]),
        (usual().sequences(checkpoints), &["`checkpoints`", "nowhere"]),
        (usual().sequences(speculating), &["`num_accepted_tokens`", "`decode_step`"]),
        (step().sequences(speculating), &["`slots`", "3 columns", "4 tokens"]),
        (step().sequences(speculating.write_slots(any.input([1]))), &["`write_slots`", "4 tokens"]),
        (step().sequences(speculating.slot_table(any.input([1, 0]))), &["`slots`", "[1, 1]"]),
        (
            step().sequences(speculating.num_accepted_tokens(any.input([2]))),
            &["`num_accepted_tokens`", "[1]"],
        ),
        (
            step().sequences(Sequences::equal(1).num_accepted_tokens(any.input([1]))),
            &["`slot_table`"],
        ),
        (
            step()
                .sequences(speculating.checkpoints(any.input([1, 2]), any.input([1, 2])))
                .state_pool(pool([1, 2, 8, 16])),
            &["`checkpoints`", "`num_accepted_tokens`"],
        ),
        (usual().state_pool(codes(16)), &["`state_pool`", "`state_scales`"]),
        (scan(4, [2, 8, 1, 24]).state_pool(codes(24)), &["`state_pool`", "multiple of 16"]),
        (
            usual().state_pool(codes(16)).state_scales(any.output([2, 2, 8])),
            &["`state_scales`", "[1, 2, 8]"],
        ),
        (
            usual().state_pool(pool([1, 2, 8, 16])).state_scales(any.output([1, 2, 8])),
            &["`state_scales`", "i8 or e4m3"],
        ),
        (usual().last_scales(any.output([1, 2, 8])), &["`last_scales`", "`last_states`"]),
        (usual().state_pool(pool([1, 2, 16, 8])), &["`state_pool`", "[1, 2, 8, 16]"]),
        (
            usual().sequences(Sequences::equal(2)).last_states(pool([1, 2, 8, 16])),
            &["`last_states`", "[2, 2, 8, 16]"],
        ),
        (usual().state_pool(strided(4, [256, 128, 16, 1])), &["`state_pool`", "16 bytes"]),
        (usual().state_pool(strided(0, [257, 128, 16, 1])), &["slot stride"]),
        (usual().state_pool(strided(0, [128, 128, 16, 1])), &["overlap"]),
        (usual().state_pool(strided(0, [256, 128, 1, 8])), &["contiguous"]),
        (
            usual()
                .state_pool(pool([1, 2, 8, 16]))
                .initial_states(PByN(any.input::<bf16, 4>([1, 2, 8, 16]))),
            &["f32", "bf16"],
        ),
    ] {
        refused(call.launch(&stream), words)?;
    }
    refused(device.prepare_mamba2::<bf16>(512), &["state size of 512"])
}

fn chunk_scans(device: &Device, any: &Phantom) -> Result<()> {
    let stream = device.stream()?;
    let chunk_scan = |tokens, sequences, slots, chunk| {
        let (x, steps) = ([tokens, 1, 8], any.input([slots, 1, chunk]));
        let chunks = ChunkInputs::new(
            NByP(any.input([slots, 1, 8, 8])),
            steps,
            steps,
            any.input([slots, 1, chunk, chunk]),
        );
        device.chunk_scan::<bf16>(
            any.input(x),
            any.input(x),
            chunks,
            any.input([sequences]),
            any.output(x),
        )
    };
    refused(chunk_scan(4, 1, 1, 64).launch(&stream), &["chunks of 64"])?;
    refused(chunk_scan(5, 2, 2, 128).launch(&stream), &["5 rows", "2 padded"])?;
    refused(chunk_scan(130, 2, 2, 128).packed(true).launch(&stream), &["2 slots", "need 3"])
}
