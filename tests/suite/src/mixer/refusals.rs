//! Tests that bad calls are refused with the argument's name, and leave their outputs untouched.

use anyhow::Result;
use warpweld::{DecodeScale, Device, E4m3, QuantizedMut, Sequences, bf16};

use crate::harness::{Test, refused};
use crate::ssd::refusals::{Phantom, with_phantoms};

pub fn tests() -> Vec<Test> {
    vec![Test::alone("mixer/refusals", |machine| with_phantoms(machine, refusals))]
}

fn refusals(device: &Device, any: &Phantom) -> Result<()> {
    let stream = device.stream()?;
    let conv =
        |width| device.conv1d::<bf16>(any.input([2, 8]), any.input([8, width]), any.output([2, 8]));
    refused(conv(9).launch(&stream), &["width of 9"])?;
    refused(
        conv(4).state_pool(any.output([1, 8, 2])).launch(&stream),
        &["`state_pool`", "[1, 8, 3]"],
    )?;
    refused(
        conv(4).state_pool(any.output([1, 8, 4])).launch(&stream),
        &["`state_pool`", "last 3", "transformers", "first 3"],
    )?;

    let counting = Sequences::equal(1).num_accepted_tokens(any.input([1]));
    refused(
        conv(4).sequences(counting).launch(&stream),
        &["`num_accepted_tokens`", "`state_pool`"],
    )?;
    refused(
        conv(4).sequences(counting).state_pool(any.output([1, 8, 3])).launch(&stream),
        &["`state_pool`", "3 columns", "needs 4"],
    )?;
    let (weight, square) = (any.input::<f32, 2>([8, 4]), any.output::<bf16, 2>([8, 8]));
    refused(
        device.conv1d_general(any.input([8, 8]), weight, square.transpose(0, 1)?).launch(&stream),
        &["`output`", "same strides"],
    )?;
    let batch = device.conv1d_in_place(any.output::<bf16, 3>([2, 3, 8]), weight);
    refused(batch.sequences(Sequences::equal(3)).launch(&stream), &["`sequences`", "must be 2"])?;

    let norm =
        |channels| device.gated_norm::<bf16>(any.input([1, channels]), any.input([1, channels]));
    let whole = |channels, eps| {
        norm(channels).rms_norm(any.input([channels]), eps).output(any.output([1, channels]))
    };
    refused(norm(16).launch(&stream), &["`output`", "missing"])?;
    refused(norm(16).output(any.output([1, 16])).launch(&stream), &["`rms_norm`"])?;
    refused(whole(16, -1.0).launch(&stream), &["`eps`"])?;
    refused(whole(24, 0.0).groups(2).launch(&stream), &["`groups` is 2", "24 channels"])?;
    refused(whole(16, 0.0).groups(0).launch(&stream), &["`groups` is 0"])?;
    refused(
        whole(32, 0.0).rms_norm(any.input([8]), 0.0).groups(2).launch(&stream),
        &["[32]", "[16]"],
    )?;
    let heads = |shape| device.gated_norm_heads::<bf16>(any.input(shape), any.input(shape));
    refused(heads([1, 2, 12]).launch(&stream), &["`input`", "heads of 12"])?;
    refused(heads([1, 2, 8]).groups(4).launch(&stream), &["`groups` is 4", "2 heads"])?;
    let codes = |channels| any.output::<E4m3, 2>([1, channels]);
    let to = QuantizedMut::fp8_per_token(codes(1 << 20), any.output([1]));
    refused(
        whole(1 << 20, 0.0).groups(64).quantize(to).launch(&stream),
        &["`to`", "shared memory"],
    )?;
    let to = QuantizedMut::fp8_per_block(codes(128), any.output::<DecodeScale, 1>([1]));
    refused(whole(128, 0.0).quantize(to).launch(&stream), &["`to`", "Fp8PerBlock"])?;
    refused(whole(16_392, 0.0).launch(&stream), &["16384"])?;
    refused(whole(16, 0.0).take_sums(any.input([1, 1]), 8).launch(&stream), &["`take_sums`"])
}
