//! One rank's call, in each variant.

use anyhow::Result;
use warpweld::{Buffer, Group, Stream, bf16};

use super::case::{Residual, Work};

pub const EPS: f32 = 1e-6;
pub const HIDDEN: usize = 8192;

pub struct Call<'a> {
    pub group: &'a mut Group,
    pub work: Work,
    pub data: &'a mut Buffer<bf16>,
    pub residual: &'a mut Buffer<bf16>,
    pub gamma: &'a Buffer<bf16>,
}

impl Call<'_> {
    pub fn launch(&mut self, stream: &Stream) -> Result<()> {
        let Self { group, work, data, residual, gamma } = self;
        let shape = [data.len().div_ceil(HIDDEN), data.len().min(HIDDEN)];
        let (data, residual, gamma) =
            (data.view_mut(shape)?, residual.view_mut(shape)?, gamma.view([HIDDEN])?);
        Ok(match work.residual {
            None => group.all_reduce_in_place(data).launch(stream),
            Some(Residual::Replicated) => group
                .all_reduce_in_place(data)
                .add_residual(residual)
                .rms_norm(gamma, EPS)
                .launch(stream),
            Some(Residual::Sharded) => {
                let mut residual = group.shard_residual(residual);
                let call = group.all_reduce_in_place(data).add_sharded_residual(&mut residual);
                call.rms_norm(gamma, EPS).launch(stream).map(|()| residual.discard())
            }
        }?)
    }
}
