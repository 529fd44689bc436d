//! Tests what only the untyped arguments can get wrong: the type and the number of axes of each tensor.

use std::cell::{Cell, RefCell};

use anyhow::{Context, Result, ensure};
use warpweld::untyped::{
    Checkpoints, ChunkScanArgs, ChunkTensors, ScanArgs, ScanMode, SequenceArgs, SequenceBounds,
    StateArgs, prepare_mamba2,
};
use warpweld::{Buffer, DType, Device, Stream, TensorMut, TensorRef};

use crate::harness::{Machine, Test, refused};

pub const HALF: DType = DType::Bf16;

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("ssd/untyped/types_and_axes", types_and_axes),
        Test::alone("ssd/untyped/scratch_bytes", scratch_bytes),
    ]
}

#[derive(Clone, Copy, Debug)]
enum Mistake {
    Type(DType),
    ExtraAxis,
    NoAxis,
}

/// Hands out separate tensors of zeros by name, and makes a mistake in one of them.
pub struct Arena {
    memory: Buffer<u8>,
    used: Cell<usize>,
    mistake: Option<(&'static str, Mistake)>,
    /// The names that have been asked for.
    names: RefCell<Vec<&'static str>>,
}

impl Arena {
    fn new(device: &Device, mistake: Option<(&'static str, Mistake)>) -> Result<Self> {
        let (used, names) = Default::default();
        Ok(Self { memory: device.zeros(1 << 18)?, used, mistake, names })
    }

    /// Returns the address, type, shape and strides of a new tensor.
    fn allocate(
        &self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<(u64, DType, Vec<usize>, Vec<usize>)> {
        self.names.borrow_mut().push(name);
        let (dtype, shape) = match self.mistake.filter(|&(wrong, _)| wrong == name) {
            Some((_, Mistake::Type(wrong))) => (wrong, shape.to_vec()),
            // A table of slots may have a second axis.
            Some(("slots" | "write_slots", Mistake::ExtraAxis)) => {
                (dtype, [shape, &[1, 1]].concat())
            }
            Some((_, Mistake::ExtraAxis)) => (dtype, [shape, &[1]].concat()),
            Some((_, Mistake::NoAxis)) => (dtype, Vec::new()),
            None => (dtype, shape.to_vec()),
        };
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
        let bytes = (dtype.bytes() * shape.iter().product::<usize>()).next_multiple_of(16);
        let start = self.used.replace(self.used.get() + bytes);
        let part = self.memory.view([self.memory.len()])?.narrow(0, start..start + bytes)?;
        Ok((part.address(), dtype, shape, strides))
    }

    pub fn input(
        &self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorRef<'_>> {
        let (address, dtype, shape, strides) = self.allocate(name, dtype, shape)?;
        // SAFETY: no other tensor has these bytes, and dropping the arena waits for the device.
        Ok(unsafe { TensorRef::from_raw(address, dtype, &shape, &strides) }?)
    }

    pub fn output(
        &self,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
    ) -> Result<TensorMut<'_>> {
        let (address, dtype, shape, strides) = self.allocate(name, dtype, shape)?;
        // SAFETY: no other tensor has these bytes, and dropping the arena waits for the device.
        Ok(unsafe { TensorMut::from_raw(address, dtype, &shape, &strides) }?)
    }

    /// One empty sequence, with every table.
    pub fn sequences(&self) -> Result<SequenceArgs<'_>> {
        let offsets = self.input("offsets", DType::I32, &[2])?;
        let mut sequences = SequenceArgs::new(SequenceBounds::Offsets(offsets));
        sequences.slots = Some(self.input("slots", DType::I32, &[1])?);
        sequences.write_slots = Some(self.input("write_slots", DType::I32, &[1])?);
        sequences.resumed = Some(self.input("resumed", DType::U8, &[1])?);
        sequences.checkpoints = Some(Checkpoints {
            lengths: self.input("checkpoint lengths", DType::I32, &[1, 1])?,
            slots: self.input("checkpoint slots", DType::I32, &[1, 1])?,
        });
        Ok(sequences)
    }

    /// A separate tensor for each role.
    pub fn states(&self, dtype: DType, shape: &[usize]) -> Result<StateArgs<'_>> {
        let mut states = StateArgs::default();
        states.initial_states = Some(self.input("initial_states", dtype, shape)?);
        states.last_states = Some(self.output("last_states", dtype, shape)?);
        states.checkpoint_states = Some(self.output("checkpoint_states", dtype, shape)?);
        Ok(states)
    }

    /// A scan of `tokens` with no optional operand.
    fn bare_scan(&self, tokens: usize) -> Result<ScanArgs<'_>> {
        let [x, b, c] = ["x", "b", "c"].map(|name| self.input(name, HALF, &[tokens, 1, 8]));
        let (dt, a) = (self.input("dt", HALF, &[tokens, 1])?, self.input("a", DType::F32, &[1])?);
        Ok(ScanArgs::new(x?, dt, a, b?, c?, self.output("y", HALF, &[tokens, 1, 8])?))
    }
}

fn scan(arena: &Arena, device: &Device, stream: &Stream) -> Result<()> {
    let mut args = arena.bare_scan(2)?;
    args.sequences = arena.sequences()?;
    args.states = arena.states(DType::F32, &[1, 1, 8, 8])?;
    args.dt_bias = Some(arena.input("dt_bias", DType::F32, &[1])?);
    args.d = Some(arena.input("d", DType::F32, &[1])?);
    args.z = Some(arena.input("z", HALF, &[2, 1, 8])?);
    args.scratch = Some(arena.output("scratch", DType::U8, &[16])?);
    Ok(args.launch(device, stream)?)
}

fn decode_step(arena: &Arena, device: &Device, stream: &Stream) -> Result<()> {
    let mut args = arena.bare_scan(1)?;
    args.mode = ScanMode::Decode;
    args.d = Some(arena.input("d", DType::F32, &[1, 8])?);
    args.states.state_pool = Some(arena.output("state_pool", DType::F32, &[1, 1, 8, 8])?);
    Ok(args.launch(device, stream)?)
}

fn chunk_scan(arena: &Arena, device: &Device, stream: &Stream) -> Result<()> {
    let [x, c, z] = ["x", "c", "z"].map(|name| arena.input(name, HALF, &[2, 1, 8]));
    let chunks = ChunkTensors {
        os: arena.input("os", HALF, &[1, 1, 8, 8])?,
        dc: arena.input("dc", DType::F32, &[1, 1, 128])?,
        da: arena.input("da", DType::F32, &[1, 1, 128])?,
        cb: arena.input("cb", HALF, &[1, 1, 128, 128])?,
    };
    let lengths = arena.input("last_token_ids", DType::I32, &[1])?;
    let mut args =
        ChunkScanArgs::new(x?, c?, chunks, lengths, arena.output("y", HALF, &[2, 1, 8])?);
    args.d = Some(arena.input("d", DType::F32, &[1])?);
    args.z = Some(z?);
    Ok(args.launch(device, stream)?)
}

/// A call that takes its tensors from an arena.
pub type ArenaCall = fn(&Arena, &Device, &Stream) -> Result<()>;

/// Each call runs as it is written. With any one mistake in any one tensor, it is refused by name.
pub fn refuses_each_mistake(device: &Device, calls: &[ArenaCall]) -> Result<()> {
    let stream = device.stream()?;
    // No operand may have either type, though each has the size of some operand's.
    let mistakes =
        [Mistake::Type(DType::I8), Mistake::Type(DType::U32), Mistake::ExtraAxis, Mistake::NoAxis];
    for (index, call) in calls.iter().enumerate() {
        let correct = Arena::new(device, None)?;
        call(&correct, device, &stream).with_context(|| format!("call {index}"))?;
        stream.synchronize()?;
        for name in correct.names.take() {
            for mistake in mistakes {
                let outcome = call(&Arena::new(device, Some((name, mistake)))?, device, &stream);
                refused(outcome, &[&format!("`{name}`")])
                    .with_context(|| format!("call {index}, {mistake:?} in `{name}`"))?;
            }
        }
    }
    Ok(())
}

fn types_and_axes(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    refuses_each_mistake(&device, &[scan, decode_step, chunk_scan])?;
    // The other 16-bit float passes a check of the element's size, but not of its type.
    let mixed = Arena::new(&device, Some(("b", Mistake::Type(DType::F16))))?;
    refused(scan(&mixed, &device, &stream), &["`b`", "has type f16", "bf16"])?;
    let wide = Arena::new(&device, Some(("x", Mistake::Type(DType::F32))))?;
    refused(chunk_scan(&wide, &device, &stream), &["`x`", "f32", "f16 or bf16"])?;
    refused(prepare_mamba2(&device, DType::I8, 128), &["`dtype`", "f16 or bf16 or f32"])?;
    Ok(prepare_mamba2(&device, HALF, 128)?)
}

/// The size that a call reports is just what its launch insists on.
fn scratch_bytes(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let (stream, arena) = (device.stream()?, Arena::new(&device, None)?);
    let mut args = arena.bare_scan(2048)?;
    let bytes = args.scratch_bytes()?;
    ensure!(bytes > 0 && bytes <= device.scan_scratch_bytes(1, 2048, [1, 8, 8])?, "it is {bytes}");
    args.scratch = Some(arena.output("scratch", DType::U8, &[bytes - 1])?);
    refused(args.launch(&device, &stream), &["`scratch`", &format!("needs {bytes}")])?;
    args.scratch = Some(arena.output("scratch", DType::U8, &[bytes])?);
    args.launch(&device, &stream)?;
    stream.synchronize()?;

    args.split = false;
    ensure!(args.scratch_bytes()? == 0, "a scan that is not split asks for scratch");
    (args.split, args.mode) = (true, ScanMode::Decode);
    ensure!(args.scratch_bytes()? == 0, "a decode step asks for scratch");
    Ok(())
}
