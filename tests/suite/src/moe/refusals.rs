//! Arguments that cannot work get an error that names them.

use anyhow::{Context, Result, ensure};
use warpweld::DType::{self, Bf16, E4m3, F16, F32, I32, U32};
use warpweld::untyped::{
    AllReduceArgs, ExpertsArgs, MoeFinalizeArgs, QuantizedTensorMut, Scales, SharedGate,
};
use warpweld::{Format, TensorRef};

use crate::harness::{Rank, Test, refused};

const SHAPE: [usize; 2] = [3, 16];

pub fn tests() -> Vec<Test> {
    vec![Test::threads("moe/refusals", &[1], refusals).only(|machine| !machine.forced_sm80)]
}

fn refusals(rank: &Rank) -> Result<()> {
    let (device, stream, mut group) = (&rank.device, &rank.stream, rank.group(1024)?);
    let (memory, mut y) = (device.zeros::<u8>(1024)?, device.upload(&[7u8; 96])?);
    let start = memory.view([1024])?.address();
    // SAFETY: no kernel reads these tensors, because every call is refused.
    let raw = |offset: u64, dtype: DType, shape: &[usize], strides: &[usize]| unsafe {
        TensorRef::from_raw(start + offset, dtype, shape, strides)
    };
    let dense = |dtype, [rows, columns]: [usize; 2]| raw(0, dtype, &[rows, columns], &[columns, 1]);
    let valid = ExpertsArgs::new(dense(Bf16, [6, 16])?, Some(dense(I32, [3, 2])?));
    macro_rules! with {
        ($($field:ident = $value:expr),+) => {{
            let mut experts = valid;
            $(experts.$field = $value;)+
            experts
        }};
    }
    let gate = |dtype, len| raw(0, dtype, &[len], &[1]).map(|gate| Some(SharedGate::Factors(gate)));
    let shared = Some(dense(Bf16, SHAPE)?);
    let cases: &[(_, &[&str])] = &[
        (with!(outputs = dense(E4m3, [6, 16])?), &["`outputs`", "e4m3"]),
        (with!(indices = None), &["`outputs`", "[tokens, top_k, hidden]"]),
        (with!(outputs = raw(0, Bf16, &[6, 16], &[1, 6])?), &["`outputs`", "contiguous"]),
        (with!(outputs = raw(0, Bf16, &[6, 16], &[1 << 31, 1])?), &["`outputs`", "4 GiB"]),
        (with!(outputs = raw(0, Bf16, &[1 << 31, 16], &[0, 1])?), &["`outputs`", "rows", "split"]),
        (with!(indices = Some(dense(U32, [3, 2])?)), &["`indices`", "i32"]),
        (with!(indices = Some(raw(0, I32, &[6], &[1])?)), &["`indices`", "2 axes"]),
        (with!(indices = Some(raw(2, I32, &[3, 2], &[2, 1])?)), &["`indices`", "multiple of 4"]),
        (with!(indices = Some(raw(0, I32, &[3, 2], &[1 << 29, 1])?)), &["`indices`", "4 GiB"]),
        (with!(weights = Some(dense(F32, [2, 3])?)), &["`weights`", "[3, 2]"]),
        (with!(weights = Some(dense(I32, [3, 2])?)), &["`weights`", "i32"]),
        (with!(factor = f32::INFINITY), &["`factor`", "finite"]),
        (with!(shared = Some(dense(F16, SHAPE)?)), &["`shared`", "bf16"]),
        (with!(shared = Some(dense(Bf16, [2, 16])?)), &["`shared`", "[3, 16]"]),
        (with!(shared_gate = gate(F32, 3)?), &["`shared_gate`", "without `shared`"]),
        (with!(shared = shared, shared_gate = gate(F32, 4)?), &["`shared_gate`", "[3]"]),
        (with!(indices = Some(dense(I32, [2, 2])?)), &["`output`", "[2, 16]"]),
    ];
    for (experts, words) in cases {
        let mut alone = MoeFinalizeArgs::new(*experts);
        alone.epilogue.output = Some(y.tensor_mut(Bf16, &SHAPE)?);
        refused(alone.launch(device, stream), words).context("alone")?;
        let mut fused = AllReduceArgs::of_experts(experts);
        fused.epilogue.output = Some(y.tensor_mut(Bf16, &SHAPE)?);
        refused(fused.launch(&mut group, stream), words).context("fused")?;
    }

    refused(MoeFinalizeArgs::new(valid).launch(device, stream), &["`output`", "missing"])?;
    let mut both = AllReduceArgs::of_experts(&valid);
    (both.input, both.epilogue.output) = (shared, Some(y.tensor_mut(Bf16, &SHAPE)?));
    refused(both.launch(&mut group, stream), &["`input`", "`shared`"])?;
    let (mut scale, mut blocks) = (device.zeros::<f32>(1)?, MoeFinalizeArgs::new(valid));
    let (mut codes, scales) =
        (device.zeros::<u8>(48)?, Scales::Dynamic(scale.tensor_mut(F32, &[1])?));
    blocks.quantized =
        Some(QuantizedTensorMut::new(Format::Fp8PerBlock, codes.tensor_mut(E4m3, &SHAPE)?, scales));
    refused(blocks.launch(device, stream), &["Fp8PerBlock", "Device::quantize"])?;
    ensure!(y.read(stream)? == [7; 96], "a refused call wrote its output");
    Ok(())
}
