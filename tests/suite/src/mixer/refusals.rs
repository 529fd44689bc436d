//! Tests that bad calls are refused with the argument's name, and leave their outputs untouched.

use anyhow::Result;
use warpweld::{Device, bf16};

use crate::harness::{Test, refused};
use crate::ssd::refusals::{Phantom, with_phantoms};

pub fn tests() -> Vec<Test> {
    vec![Test::alone("mixer/refusals", |machine| with_phantoms(machine, refusals))]
}

fn refusals(device: &Device, any: &Phantom) -> Result<()> {
    let stream = device.stream()?;
    let conv =
        |width| device.conv1d::<bf16>(any.input([2, 8]), any.input([8, width]), any.output([2, 8]));
    refused(conv(5).launch(&stream), &["width of 5"])?;
    refused(
        conv(4).state_pool(any.output([1, 8, 4])).launch(&stream),
        &["`state_pool`", "[1, 8, 3]"],
    )?;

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
    refused(whole(16_392, 0.0).launch(&stream), &["16384"])?;
    refused(whole(16, 0.0).take_sums(any.input([1, 1]), 8).launch(&stream), &["`take_sums`"])
}
