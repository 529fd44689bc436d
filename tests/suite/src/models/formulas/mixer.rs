//! The gated norms, and speculative decoding against transformers' steps of one token each.

use anyhow::{Error, Result};
use warpweld::{PByN, bf16};
use warpweld_reference::compare;

use super::case::{Bound, Case, NEARLY_SAME};
use crate::harness::Machine;
use crate::models::drafts::{SLOTS, STEP, speculate};
use crate::models::matrix::Tensor;
use crate::models::vectors::{EPS, TOKENS};

/// Nemotron-H gates first, in groups. Qwen3-Next gates last, with one weight for all heads.
pub fn gated_norms(machine: Machine) -> Result<()> {
    // transformers rounds once more than warpweld in the first, and twice more in the second.
    let cases = [("gate_then_norm", 4, false, 1.0), ("norm_then_gate", 8, true, 2.0)];
    for (name, groups, gates_last, ulps) in cases {
        let case = Case::new(machine, name)?;
        let by_token = |name| -> Result<Tensor> {
            let matrix = case.load(name)?;
            let columns = matrix.values.len() / TOKENS;
            matrix.with_columns(columns).to(&case.device)
        };
        let (x, gate, gamma) = (by_token("x")?, by_token("gate")?, case.upload("gamma")?);
        let mut y = Tensor::new(&case.device, x.shape)?;
        let norm =
            case.device.gated_norm(x.view(), gate.view()).groups(groups).gate_last(gates_last);
        norm.rms_norm(gamma.vector(), EPS).output(y.view_mut()).launch(&case.stream)?;
        case.expect("y", &y, Bound { ulps, floor: 0.0, share: 0.45 })?;
    }
    Ok(())
}

pub fn convolution(machine: Machine) -> Result<()> {
    let case @ Case { device, stream, .. } = &Case::new(machine, "convolution")?;
    let (x, weight, bias) = (case.load("x")?, case.upload("weight")?, case.upload("bias")?);
    let [channels, width] = weight.shape;
    let pool_shape = [SLOTS, width - 1 + STEP - 1, channels];
    let mut pool = device.zeros::<bf16>(pool_shape.iter().product())?;
    let y = speculate(device, |rows, batch, _| {
        let x: Tensor = x.take_rows(rows).to(device)?;
        let mut y = Tensor::new(device, x.shape)?;
        let call = device.conv1d(x.view(), weight.view(), y.view_mut()).bias(bias.vector());
        let pool = pool.view_mut(pool_shape)?.transpose(1, 2)?;
        call.sequences(batch).state_pool(pool).launch(stream)?;
        y.read(stream)
    })?;
    case.compare("y", &y, NEARLY_SAME)
}

pub fn step(machine: Machine) -> Result<()> {
    let case @ Case { device, stream, .. } = &Case::new(machine, "step")?;
    let (a, d, dt_bias) =
        (case.load("a")?.to::<f32>(device)?, case.upload("d")?, case.upload("dt_bias")?);
    let (heads, state) = (a.shape[1], case.load("state")?);
    let (channels, size) = (state.rows() / heads, state.columns);
    let mut pool = device.zeros::<f32>(SLOTS * state.values.len())?;
    let y = speculate(device, |rows, batch, _| {
        let take = |name, columns| -> Result<Tensor> {
            case.load(name)?.with_columns(columns).take_rows(rows).to(device)
        };
        let (x, dt, b, c) =
            (take("x", heads * channels)?, take("dt", heads)?, take("b", size)?, take("c", size)?);
        let (mut y, by_head, by_group) =
            (Tensor::new(device, x.shape)?, [STEP, heads, channels], [STEP, 1, size]);
        let (b, c) = (b.view().reshape(by_group)?, c.view().reshape(by_group)?);
        let (x, output) = (x.view().reshape(by_head)?, y.view_mut().reshape(by_head)?);
        // The prompt takes the step too, because the scan's tensor cores would blur the comparison.
        device
            .decode_step(x, dt.view(), a.vector(), b, c, output)
            .sequences(batch)
            .dt_bias(dt_bias.vector())
            .dt_softplus(true)
            .skip(d.vector())
            .state_pool(PByN(pool.view_mut([SLOTS, heads, channels, size])?))
            .launch(stream)?;
        y.read(stream)
    })?;
    case.compare("y", &y, NEARLY_SAME)?;
    // The state after the last token is in the slot of the table's last column.
    let last = pool.read_range(stream, state.values.len()..2 * state.values.len())?;
    let expected = Vec::from_iter(state.values.into_iter().map(f64::from));
    compare::near("state", &last, &expected, 1e-5).map_err(Error::msg)
}
