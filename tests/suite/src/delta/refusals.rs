//! Tests that bad calls are refused with the argument's name, and leave their outputs untouched.

use anyhow::Result;
use warpweld::untyped::DeltaRuleArgs;
use warpweld::{Device, KByV, Sequences, VByK, bf16, f16};

use crate::harness::{Test, refused};
use crate::ssd::refusals::{Phantom, with_phantoms};

pub fn tests() -> Vec<Test> {
    vec![Test::alone("delta/refusals", |machine| with_phantoms(machine, refusals))]
}

fn refusals(device: &Device, any: &Phantom) -> Result<()> {
    let stream = device.stream()?;
    let call = |decodes, tokens, [key_heads, heads, keys, values]: [usize; 4]| {
        let start =
            if decodes { Device::delta_rule_step::<bf16, f32, f16> } else { Device::delta_rule };
        let (k, v, gates) =
            (any.input([tokens, key_heads, keys]), [tokens, heads, values], [tokens, heads]);
        start(device, k, k, any.input(v), any.input(gates), any.input(gates), any.output(v))
    };
    let (sized, step) = (|sizes| call(false, 4, sizes), || call(true, 1, [1, 2, 16, 8]));
    let (v_by_k, k_by_v) = ([1, 2, 8, 16], [1, 2, 16, 8]);
    let speculating =
        Sequences::equal(1).slot_table(any.input([1, 3])).num_accepted_tokens(any.input([1]));
    let checkpoints = Sequences::equal(1).checkpoints(any.input([1, 2]), any.input([1, 2]));
    let pool = |shape| any.output::<f32, 4>(shape);
    let ring_bytes = device.delta_rule_ring_bytes([2, 16, 8], 1)?;
    let ring = |slots, bytes| any.output::<u8, 2>([slots, bytes]);
    let deferring = |tokens| call(true, tokens, [1, 2, 16, 8]).state_ring(ring(1, ring_bytes));
    for (call, words) in [
        (sized([1, 2, 12, 8]), &["`k`", "head dimension of 12"][..]),
        (sized([1, 2, 264, 8]), &["`k`", "264", "256"]),
        (sized([1, 2, 16, 0]), &["`v`", "head dimension of 0"]),
        (sized([3, 4, 16, 8]), &["3 heads", "4 heads"]),
        (sized([0, 0, 16, 8]), &["0 heads"]),
        (sized([1, usize::MAX, 16, 8]), &["elements in a state"]),
        (call(false, 1 << 31, [1, 2, 16, 8]), &["2147483648 tokens"]),
        (
            sized([1, 2, 16, 8]).sequences(speculating),
            &["`num_accepted_tokens`", "delta_rule_step"],
        ),
        (call(true, 4, [1, 2, 16, 8]).sequences(speculating), &["3 columns", "4 tokens"]),
        (step().sequences(checkpoints), &["`checkpoints`", "nowhere"]),
        (step().dt_bias::<f32>(any.input([2])), &["`dt_bias`", "needs `a_log`"]),
        (step().a_log::<f16>(any.input([1])), &["`a_log`", "[2]"]),
        (step().scale(f32::NAN), &["`scale`", "finite"]),
        (step().beta_scale(f32::INFINITY), &["`beta_scale`", "finite"]),
        (step().state_pool(KByV(pool(v_by_k))), &["`state_pool`", "[1, 2, 16, 8]"]),
        (step().state_pool(VByK(pool(k_by_v))), &["`state_pool`", "[1, 2, 8, 16]"]),
        (step().state_pool(VByK(pool(v_by_k))).last_states(KByV(pool(k_by_v))), &["one layout"]),
        (
            step()
                .state_pool(KByV(any.output::<i8, 4>(k_by_v)))
                .state_scales(any.output([1, 2, 16])),
            &["`state_scales`", "[1, 2, 8]"],
        ),
        (step().state_pool(VByK(any.output::<i8, 4>(v_by_k))), &["`state_scales`"]),
        (deferring(1).last_states(VByK(pool(v_by_k))), &["`state_ring`", "`state_pool`"]),
        (deferring(17).state_pool(VByK(pool(v_by_k))).sequences(speculating), &["fewer drafts"]),
        (
            step().state_pool(VByK(pool(v_by_k))).state_ring(ring(2, ring_bytes)),
            &["`state_ring`", "shape"],
        ),
        (
            sized([1, 2, 16, 8])
                .state_pool(VByK(pool(v_by_k)))
                .state_ring(ring(1, ring_bytes - 16)),
            &["`delta_rule_ring_bytes`"],
        ),
    ] {
        refused(call.launch(&stream), words)?;
    }

    let untyped = || {
        let (x, gate) =
            (any.input::<bf16, 3>([1, 1, 8]).into(), any.input::<f32, 2>([1, 1]).into());
        DeltaRuleArgs::step(x, x, x, gate, gate, any.output::<bf16, 3>([1, 1, 8]).into())
    };
    let [mut unconfirmed, mut mixed, mut integer, mut flat] = [(); 4].map(|()| untyped());
    unconfirmed.states.last_states = Some(pool([1, 1, 8, 8]).into());
    mixed.q = any.input::<f16, 3>([1, 1, 8]).into();
    integer.beta = any.input::<i32, 2>([1, 1]).into();
    flat.k = any.input::<bf16, 2>([1, 8]).into();
    for (mut args, word) in
        [(unconfirmed, "`layout`"), (mixed, "`q`"), (integer, "`beta`"), (flat, "`k`")]
    {
        refused(args.launch(device, &stream), &[word])?;
    }
    let flush = |key_heads| {
        device.flush_delta_states::<bf16, f32>(KByV(pool(k_by_v)), ring(1, ring_bytes), key_heads)
    };
    refused(flush(2).launch(&stream), &["`delta_rule_ring_bytes`"])?;
    refused(flush(3).launch(&stream), &["3 heads"])?;
    refused(device.prepare_delta_rule::<bf16>(512), &["512", "256"])?;
    refused(device.delta_rule_scratch_bytes(1, 64, [0, 16, 8]), &["0 heads"])
}
