//! Makes the same calls with ranks as streams, because a profiler's range holds only one process.

use std::time::Duration;

use anyhow::Result;
use warpweld::{Buffer, Device, Group, GroupOptions, Stream, ThreadBootstrap, bf16};
use warpweld_reference::sample;

use super::call::{Call, HIDDEN};
use super::case::Work;
use crate::profile;

struct Rank {
    group: Group,
    data: Buffer<bf16>,
    residual: Buffer<bf16>,
    gamma: Buffer<bf16>,
}

impl Rank {
    fn launch(&mut self, work: Work, stream: &Stream) -> Result<()> {
        let Self { group, data, residual, gamma } = self;
        Call { group, work, data, residual, gamma }.launch(stream)
    }
}

/// Marks one range, with `work` on this many bytes.
pub fn mark(device: &Device, world: usize, bytes: usize, work: Work) -> Result<()> {
    let len = bytes / size_of::<bf16>();
    let options = GroupOptions::new::<bf16>(len.div_ceil(HIDDEN), HIDDEN);
    let options = options.timeout(Duration::from_secs(10));
    let row = sample::activations::<bf16>(0, HIDDEN);
    let values = &row.repeat(len.div_ceil(HIDDEN))[..len];
    let ranks = ThreadBootstrap::run(world, |bootstrap| -> Result<_> {
        let (stream, mut group) = (device.stream()?, Group::new(device, &bootstrap, &options)?);
        let (residual, gamma) = (device.upload(values)?, device.upload(&row)?);
        let mut data = match work.symmetric {
            true => group.symmetric_zeros(&bootstrap, len)?,
            false => device.zeros(len)?,
        };
        data.write(&stream, values)?;
        Ok((stream, Rank { group, data, residual, gamma }))
    })?;
    let (streams, mut ranks): (Vec<_>, Vec<_>) = ranks.into_iter().collect::<Result<_>>()?;
    let mut launch = |rank: usize| ranks[rank].launch(work, &streams[rank]);
    // A first call loads the kernels, outside the range.
    (0..world).try_for_each(&mut launch)?;
    profile::range(&streams, launch)
}
