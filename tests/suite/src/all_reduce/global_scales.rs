//! NVFP4 with a global scale for each token, which the all-reduce computes.

use anyhow::{Result, ensure};
use warpweld::Algorithm::{LamportOneShot, LamportTwoShot, OneShot, TwoShot};
use warpweld::{
    Buffer, Device, E2m1x2, E4m3, EncodeScale, GroupOptions, QuantizedMut, Stream, bf16,
};
use warpweld_reference::{fused, sample};

use crate::harness::{Rank, Test, refused};

const SHAPE: [usize; 2] = [7, 96];
const LEN: usize = SHAPE[0] * SHAPE[1];

pub fn tests() -> Vec<Test> {
    vec![Test::threads("global_scale_for_each_token", &[2], for_each_token)]
}

struct Nvfp4(Buffer<E2m1x2>, Buffer<E4m3>, Buffer<EncodeScale>);

impl Nvfp4 {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self(device.zeros(LEN / 2)?, device.zeros(LEN / 16)?, device.zeros(SHAPE[0])?))
    }

    fn destination(&mut self) -> Result<QuantizedMut<'_, 2>> {
        let to = QuantizedMut::nvfp4(
            self.0.view_mut([SHAPE[0], SHAPE[1] / 2])?,
            self.1.view_mut([LEN / 16])?,
        );
        Ok(to.compute_global_scale(self.2.view_mut([SHAPE[0]])?))
    }

    fn read(&self, stream: &Stream) -> Result<impl PartialEq + use<>> {
        Ok((self.0.read(stream)?, self.1.read(stream)?, self.2.read(stream)?))
    }
}

/// Each call goes in pieces, and must give the bytes of the quantizer alone on the reference's sum.
fn for_each_token(rank: &Rank) -> Result<()> {
    let (device, stream) = (&rank.device, &rank.stream);
    let addend = |rank: usize| sample::activations::<bf16>(rank as u64, LEN);
    let (x, sum) = (
        device.upload(&addend(rank.index))?,
        device.upload(&fused::sum((0..rank.world).map(addend)))?,
    );
    let (mut residual, mut y) = (device.zeros::<bf16>(LEN)?, device.zeros::<bf16>(LEN)?);
    let mut alone = Nvfp4::new(device)?;
    device.quantize(sum.view(SHAPE)?, alone.destination()?).launch(stream)?;
    let mut results = (0..5).map(|_| Nvfp4::new(device)).collect::<Result<Vec<_>>>()?;
    let mut group = rank.group_with(&rank.routed(GroupOptions::new::<bf16>(4, SHAPE[1])))?;

    for (to, algorithm) in
        results.iter_mut().zip([LamportOneShot, LamportTwoShot, OneShot, TwoShot])
    {
        group
            .all_reduce(x.view(SHAPE)?)
            .quantize(to.destination()?)
            .algorithm(algorithm)
            .launch(stream)?;
    }
    let mut sharded = group.shard_residual(residual.view_mut(SHAPE)?);
    let call = group.all_reduce(x.view(SHAPE)?).add_sharded_residual(&mut sharded);
    refused(
        call.quantize(results[4].destination()?).launch(stream),
        &["`output`", "global scales"],
    )?;
    let call = group.all_reduce(x.view(SHAPE)?).add_sharded_residual(&mut sharded);
    call.quantize(results[4].destination()?).output(y.view_mut(SHAPE)?).launch(stream)?;
    sharded.discard();
    group.synchronize(stream)?;
    rank.host_barrier()?;
    for (number, found) in results.iter().enumerate() {
        ensure!(found.read(stream)? == alone.read(stream)?, "call {number} gave other bytes");
    }
    Ok(())
}
