//! The operator `moe_finalize`, and the arguments that it shares with the all-reduce of experts.

use pyo3::prelude::*;
use warpweld::untyped::{ExpertsArgs, MoeFinalizeArgs, SharedGate};

use super::epilogue::{Epilogue, IN_PLACE};
use super::quantizer::Quantizer;
use crate::error::refuse;
use crate::operator::{self, Call, arguments};
use crate::tensor::Input;

arguments! {
    pub(crate) struct Experts<'a> {
        outputs: Input<'a>,
        indices: Option<Input<'a>>,
        weights: Option<Input<'a>>,
        factor: Option<f32>,
        shared: Option<Input<'a>>,
        shared_gate: Option<Input<'a>>,
        shared_gate_logits: Option<Input<'a>>,
    }
}

impl<'a> Experts<'a> {
    pub fn args(&self) -> PyResult<ExpertsArgs<'a>> {
        let mut args = ExpertsArgs::new(self.outputs.get(), self.indices.map(Input::get));
        args.weights = self.weights.map(Input::get);
        args.factor = self.factor.unwrap_or(1.0);
        args.shared = self.shared.map(Input::get);
        // A linear layer gives the gate as `[tokens, 1]`.
        args.shared_gate = match (self.shared_gate, self.shared_gate_logits) {
            (None, None) => None,
            (Some(gate), None) => Some(SharedGate::Factors(gate.0.unexpanded(1)?.get())),
            (None, Some(logits)) => Some(SharedGate::Logits(logits.0.unexpanded(1)?.get())),
            _ => return Err(refuse("shared_gate_logits", "cannot go with `shared_gate`")),
        };
        Ok(args)
    }
}

arguments! {
    struct Finalize<'a> {
        experts: Experts<'a>,
        epilogue: Epilogue<'a>,
        quantizer: Quantizer<'a>,
        dependent_launch: Option<bool>,
    }
}

fn finalize(call: &mut Call<'_>, given: Finalize<'_>) -> PyResult<()> {
    let mut args = MoeFinalizeArgs::new(given.experts.args()?);
    given.epilogue.fill(&mut args.epilogue)?;
    given.quantizer.fill(&mut args.quantized)?;
    args.dependent_launch = given.dependent_launch.unwrap_or(true);
    call.launch(|device, stream| args.launch(device, stream))
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "moe_finalize", Finalize, finalize, IN_PLACE)
}
