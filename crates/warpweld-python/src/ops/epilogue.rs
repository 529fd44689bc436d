//! The arguments of the epilogue that every fused operator has.

use pyo3::prelude::*;
use warpweld::untyped::{Branch, EpilogueArgs, Norm, Residual, SandwichNorm};

use crate::error::refuse;
use crate::operator::{arguments, together};
use crate::tensor::overlap::InPlace;
use crate::tensor::{Input, Output};

/// The tensors that a call with an epilogue may update in place.
pub(crate) const IN_PLACE: InPlace =
    &[(&["out", "residual_out"], &["input", "residual_from", "shared"])];

arguments! {
    pub(crate) struct Epilogue<'a> {
        pub out: Option<Output<'a>>,
        gamma: Option<Input<'a>>,
        eps: Option<f32>,
        layer_norm: Option<bool>,
        beta: Option<Input<'a>>,
        weight_bias: Option<f32>,
        pub residual: Option<Output<'a>>,
        residual_from: Option<Input<'a>>,
        residual_out: Option<Output<'a>>,
        bias: Option<Input<'a>>,
        sandwich_gamma: Option<Input<'a>>,
        sandwich_eps: Option<f32>,
        branch: Option<Input<'a>>,
        own_factor: Option<f32>,
        branch_factor: Option<f32>,
        scale: Option<f32>,
    }
}

impl<'a> Epilogue<'a> {
    /// Sets the given steps in `args`, which has none. It has room for ten tensors, and is slow to move.
    pub fn fill(&self, args: &mut EpilogueArgs<'a>) -> PyResult<()> {
        let is_layer_norm = self.layer_norm == Some(true);
        if let Some(bias) = self.bias {
            args.bias = Some(bias.get());
        }
        let sandwich =
            (("sandwich_gamma", self.sandwich_gamma), ("sandwich_eps", self.sandwich_eps));
        if let Some((gamma, eps)) = together(sandwich.0, sandwich.1)? {
            args.sandwich_norm = Some(SandwichNorm { gamma: gamma.get(), eps });
        }
        if let Some(values) = self.branch {
            let [own_factor, branch_factor] =
                [self.own_factor, self.branch_factor].map(|factor| factor.unwrap_or(1.0));
            args.branch = Some(Branch { values: values.get(), own_factor, branch_factor });
        }
        match (self.residual, self.residual_from) {
            (Some(_), Some(_)) => return Err(refuse("residual_from", "cannot go with `residual`")),
            (Some(residual), None) => args.residual = Some(Residual::InPlace(residual.get())),
            (None, Some(residual)) => args.residual = Some(Residual::ReadOnly(residual.get())),
            (None, None) => {}
        }
        if let Some(residual_out) = self.residual_out {
            args.residual_out = Some(residual_out.get());
        }
        match together(("gamma", self.gamma), ("eps", self.eps))? {
            Some((gamma, eps)) if is_layer_norm => {
                args.norm = Some(Norm::Layer { gamma: gamma.get(), eps });
            }
            Some((gamma, eps)) => args.norm = Some(Norm::Rms { gamma: gamma.get(), eps }),
            None => {}
        }
        if let Some(beta) = self.beta {
            args.beta = Some(beta.get());
        }
        if let Some(out) = self.out {
            args.output = Some(out.get());
        }
        (args.scale, args.weight_bias) = (self.scale, self.weight_bias.unwrap_or(0.0));

        if args.branch.is_none() && self.own_factor.or(self.branch_factor).is_some() {
            return Err(refuse(
                "branch",
                "is missing, but `own_factor` and `branch_factor` need it",
            ));
        }
        let biases_nothing = args.weight_bias != 0.0 && args.sandwich_norm.is_none();
        if args.norm.is_none() && (is_layer_norm || biases_nothing) {
            return Err(refuse("gamma", "is missing, but `layer_norm` and `weight_bias` need it"));
        }
        Ok(())
    }
}
