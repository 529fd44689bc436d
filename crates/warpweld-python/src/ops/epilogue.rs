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
    pub fn args(&self) -> PyResult<EpilogueArgs<'a>> {
        let (is_layer_norm, mut args) = (self.layer_norm == Some(true), EpilogueArgs::default());
        args.bias = self.bias.map(Input::get);
        args.sandwich_norm =
            together(("sandwich_gamma", self.sandwich_gamma), ("sandwich_eps", self.sandwich_eps))?
                .map(|(gamma, eps)| SandwichNorm { gamma: gamma.get(), eps });
        args.branch = self.branch.map(|values| Branch {
            values: values.get(),
            own_factor: self.own_factor.unwrap_or(1.0),
            branch_factor: self.branch_factor.unwrap_or(1.0),
        });
        args.scale = self.scale;
        args.residual = match (self.residual, self.residual_from) {
            (Some(_), Some(_)) => return Err(refuse("residual_from", "cannot go with `residual`")),
            (Some(residual), None) => Some(Residual::InPlace(residual.get())),
            (None, from) => from.map(|residual| Residual::ReadOnly(residual.get())),
        };
        args.residual_out = self.residual_out.map(Output::get);
        args.norm = together(("gamma", self.gamma), ("eps", self.eps))?.map(|(gamma, eps)| {
            let gamma = gamma.get();
            if is_layer_norm { Norm::Layer { gamma, eps } } else { Norm::Rms { gamma, eps } }
        });
        args.weight_bias = self.weight_bias.unwrap_or(0.0);
        args.beta = self.beta.map(Input::get);
        args.output = self.out.map(Output::get);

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
        Ok(args)
    }
}
