//! The weighted sum of the MoE blocks.

use anyhow::Result;
use warpweld::Experts;

use super::case::{Case, NEARLY_SAME};
use crate::harness::Machine;
use crate::models::matrix::Tensor;

/// Qwen3-Next has a gate on its shared expert, and DeepSeek-V3 a factor on its routed ones.
pub fn blocks(machine: Machine) -> Result<()> {
    for name in ["gated_shared", "scaled_routed"] {
        let case = Case::new(machine, name)?;
        let (rows, shared) = (case.upload("rows")?, case.upload("shared")?);
        let weights = case.load("weights")?.to::<f32>(&case.device)?;
        let ([tokens, top_k], hidden) = (weights.shape, shared.shape[1]);
        let experts = Experts::by_token(rows.view().reshape([tokens, top_k, hidden])?);
        let experts = experts.weights(weights.view()).shared(shared.view());
        let logits = (name == "gated_shared").then(|| case.upload("gate")).transpose()?;
        let experts = match &logits {
            Some(logits) => experts.shared_gate_logits(logits.vector()),
            None => experts.factor(2.5),
        };
        let mut y = Tensor::new(&case.device, shared.shape)?;
        case.device.moe_finalize(experts).output(y.view_mut()).launch(&case.stream)?;
        case.expect("y", &y, NEARLY_SAME)?;
    }
    Ok(())
}
