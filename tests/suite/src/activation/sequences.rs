//! Runs activations in CUDA graphs, and behind kernels that are still running.

use std::time::Duration;

use anyhow::Result;
use bytemuck::Pod;
use warpweld::{Activation, Buffer, Format, bf16};

use super::case::{Case, Gaps, GlobalScales};
use super::memory::UploadedCase;
use crate::harness::{Machine, Rank, Test};

pub fn tests() -> Vec<Test> {
    vec![
        Test::alone("activation/graphs", graphs),
        Test::threads("activation/late_operands", &[1], late_operands)
            .only(|machine| !machine.forced_sm80),
    ]
}

/// The replay finds row counts that the capture did not.
fn graphs(machine: Machine) -> Result<()> {
    let device = machine.device(0)?;
    let stream = device.stream()?;
    for format in [None, Some(Format::Fp8PerToken), Some(Format::Nvfp4), Some(Format::Mxfp8)] {
        device.prepare_activation::<bf16>(format)?;
        let (counts, global_scales) = (vec![7, 0], GlobalScales::Computed(1));
        let plain = Case::new(Activation::SwiGlu, [2, 9, 96], format);
        let case = Case { counts: Some(counts.clone()), global_scales, ..plain };
        let mut uploaded = UploadedCase::<bf16>::new(&device, &case)?;
        uploaded.counts.iter_mut().try_for_each(|it| it.write(&stream, &[9, 9]))?;
        let graph = stream.capture(|| uploaded.launch(&stream))?;
        uploaded.counts.iter_mut().try_for_each(|it| it.write(&stream, &counts))?;
        // SAFETY: `uploaded` owns the graph's memory, and outlives the check, which waits.
        unsafe { graph.launch(&stream) }?;
        uploaded.check(&stream)?;
    }
    Ok(())
}

fn address<E: Pod>(buffer: Option<&Buffer<E>>) -> Option<u64> {
    Some(buffer?.view_prefix([1]).ok()?.address())
}

/// Under PDL, a slow kernel lets the activation start, and only then writes one of its operands.
fn late_operands(rank: &Rank) -> Result<()> {
    let counted = |activation, format| Case {
        counts: Some(vec![3]),
        ..Case::new(activation, [1, 4, 128], format)
    };
    let blank = rank.device.upload(&[0x7E7E_7E7Eu32])?;
    for case in [
        Case { bias: true, ..counted(Activation::GeluTanh, None) },
        Case {
            up: Some(Gaps::default()),
            ..counted(Activation::SwiGlu, Some(Format::Fp8PerToken))
        },
    ] {
        for operand in 0..4 {
            let [uploaded, spare] =
                [(); 2].map(|()| UploadedCase::<bf16>::new(&rank.device, &case));
            let (mut uploaded, spare) = (uploaded?, spare?);
            let [Some(to), Some(from)] = [&uploaded, &spare].map(|it| {
                let up = it.up.as_ref().map(|up| &up.buffer);
                let values = [Some(&it.input.buffer), up, it.bias.as_ref()].map(address);
                values.get(operand).copied().unwrap_or(address(it.counts.as_ref()))
            }) else {
                continue;
            };
            // SAFETY: each range is the first word of a tensor that outlives the check.
            unsafe {
                rank.copy_late(blank.view([1])?.address(), to, 4, Duration::ZERO)?;
                rank.stream.synchronize()?;
                rank.copy_late(from, to, 4, Duration::from_millis(2))?;
            }
            uploaded.launch(&rank.stream)?;
            uploaded.check(&rank.stream)?;
        }
    }
    Ok(())
}
