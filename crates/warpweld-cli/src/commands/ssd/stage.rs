//! The kind `stage`.

use anyhow::{Result, ensure};
use safetensors::Dtype;
use warpweld::{ChunkInputs, Half, NByP};

use super::job::{Job, Output};

pub fn run<T: Half>(job: &Job) -> Result<Vec<Output>> {
    let (xbc, projection) =
        (job.required::<T, 2>("xBC", job.half)?, job.optional::<T, 2>("zxBCdt", job.half)?);
    let (os, cb) = (job.required::<T, 4>("Os", job.half)?, job.required::<T, 4>("CB", job.half)?);
    let (dc, da, d) = (job.widened("dc")?, job.widened("dA")?, job.optional_widened("D")?);
    let ([tokens, width], [_, heads, state_size, channels], groups) =
        (xbc.shape, os.shape, cb.shape[1]);
    let (by_head, by_group) = (heads.saturating_mul(channels), groups.saturating_mul(state_size));
    let needed = by_head.saturating_add(by_group.saturating_mul(2));
    ensure!(width == needed, "`xBC` has rows of {width}, but `Os` and `CB` need {needed}");
    let (packed, ends) = (job.input.flag("packed")?, job.integers("last_token_ids")?);
    let most = if packed { tokens } else { tokens / ends.len().max(1) };
    ensure!(
        ends.iter().all(|&end| end >= 0 && end as usize <= most) && (!packed || ends.is_sorted()),
        "`last_token_ids` must lie between 0 and {most}, and rise if the batch is packed"
    );
    job.input.refuse_unread(&["z", "cu_seqlens", "gamma", "beta", "residual"])?;

    let (shape, ends) = ([tokens, heads, channels], job.upload(Dtype::I32, [ends.len()], &ends)?);
    let mut y = job.zeros::<T, 3>(job.half, shape)?;
    let x = xbc.view()?.narrow(1, 0..by_head)?.reshape(shape)?;
    let c =
        xbc.view()?.narrow(1, width - by_group..width)?.reshape([tokens, groups, state_size])?;
    let chunks = ChunkInputs::new(NByP(os.view()?), dc.view()?, da.view()?, cb.view()?);
    let mut call = job.device.chunk_scan(x, c, chunks, ends.view()?, y.view_mut()?).packed(packed);
    if let Some(d) = &d {
        call = call.skip(d.view()?);
    }
    if let Some(projection) = &projection {
        let [rows, width] = projection.shape;
        ensure!(width >= by_head, "`zxBCdt` has rows of {width}, but `z` alone has {by_head}");
        call =
            call.gate(projection.view()?.narrow(1, 0..by_head)?.reshape([rows, heads, channels])?);
    }
    call.launch(&job.stream)?;
    Ok(vec![job.output("y", &y)?])
}
