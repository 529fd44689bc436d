//! The operators `scan`, `decode_step` and `chunk_scan`.

use pyo3::prelude::*;
use warpweld::untyped::{ChunkScanArgs, ChunkTensors, ScanArgs};

use super::recurrent::launch_recurrence;
use super::sequences::{IN_PLACE, Sequences, StateScales};
use crate::operator::{self, Call, arguments};
use crate::tensor::{Input, Operand, Output};

arguments! {
    struct Scan<'a> {
        x: Input<'a>,
        dt: Input<'a>,
        a: Input<'a>,
        b: Input<'a>,
        c: Input<'a>,
        out: Output<'a>,
        dt_bias: Option<Input<'a>>,
        dt_softplus: Option<bool>,
        dt_limits: Option<[f32; 2]>,
        d: Option<Input<'a>>,
        z: Option<Input<'a>>,
        sequences: Sequences<'a>,
        scales: StateScales<'a>,
        split: Option<bool>,
        dependent_launch: Option<bool>,
        state_ring: Option<Output<'a>>,
    }
}

fn scan<'a, const DECODES: bool>(call: &mut Call<'_>, given: Scan<'a>) -> PyResult<()> {
    let tokens = given.x.0.token_axes(&["heads", "P"])?;
    let by_token = |tensor: Input<'a>| tensor.0.joined(tokens).map(Operand::get);
    let by_head = |tensor: Input<'a>| tensor.0.unexpanded(1).map(Operand::get);
    let new = if DECODES { ScanArgs::decode_step } else { ScanArgs::new };
    let mut args = new(
        by_token(given.x)?,
        given.dt.0.unexpanded(tokens.len() + 1)?.joined(tokens)?.get(),
        by_head(given.a)?,
        by_token(given.b)?,
        by_token(given.c)?,
        given.out.0.joined(tokens)?.get_mut(),
    );
    args.dt_bias = given.dt_bias.map(by_head).transpose()?;
    args.dt_softplus = given.dt_softplus == Some(true);
    args.dt_limits = given.dt_limits.unwrap_or(args.dt_limits);
    args.d = given.d.map(by_head).transpose()?;
    args.z = given.z.map(by_token).transpose()?;
    launch_recurrence!(call, args, given.scales, tokens, takes_scratch: !DECODES)
}

arguments! {
    struct ChunkScan<'a> {
        x: Input<'a>,
        c: Input<'a>,
        os: Input<'a>,
        dc: Input<'a>,
        da: Input<'a>,
        cb: Input<'a>,
        last_token_ids: Input<'a>,
        out: Output<'a>,
        packed: Option<bool>,
        d: Option<Input<'a>>,
        z: Option<Input<'a>>,
        dependent_launch: Option<bool>,
    }
}

fn chunk_scan(call: &mut Call<'_>, given: ChunkScan<'_>) -> PyResult<()> {
    let [x, c, os, dc, da, cb] =
        [given.x, given.c, given.os, given.dc, given.da, given.cb].map(Input::get);
    let (chunks, lengths) = (ChunkTensors { os, dc, da, cb }, given.last_token_ids.get());
    let mut args = ChunkScanArgs::new(x, c, chunks, lengths, given.out.get());
    args.packed = given.packed == Some(true);
    args.d = given.d.map(Input::get);
    args.z = given.z.map(Input::get);
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "scan", Scan, scan::<false>, IN_PLACE)?;
    operator::register!(module, "decode_step", Scan, scan::<true>, IN_PLACE)?;
    operator::register!(module, "chunk_scan", ChunkScan, chunk_scan, &[])
}
