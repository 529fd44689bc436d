//! The activations.

use candle_core::Tensor;
use warpweld::Activation;
use warpweld::untyped::ActivationArgs;

use crate::kernels::Kernels;
use crate::pending::Pending;

impl Kernels {
    /// Applies an activation. For a gated one, each row holds both the gate and the up projection, so
    /// the result's rows are half as long.
    pub fn activation<'a>(&'a self, activation: Activation, input: &'a Tensor) -> Pending<'a> {
        self.activate(activation, input, None)
    }

    /// Applies a gated activation to a gate and an up projection of one shape.
    pub fn gated_activation<'a>(
        &'a self,
        activation: Activation,
        gate: &'a Tensor,
        up: &'a Tensor,
    ) -> Pending<'a> {
        self.activate(activation, gate, Some(up))
    }

    fn activate<'a>(
        &'a self,
        activation: Activation,
        input: &'a Tensor,
        up: Option<&'a Tensor>,
    ) -> Pending<'a> {
        let mut shape = input.dims().to_vec();
        if let Some(columns) = shape.last_mut().filter(|_| activation.is_gated() && up.is_none()) {
            *columns /= 2;
        }
        Pending::new(self, input, shape, move |call, outputs| {
            let mut args = ActivationArgs::new(activation, call.read("input", input)?);
            (args.up, (args.output, args.to)) = (call.read_some("up", up)?, outputs);
            Ok(args.launch(call.device(), call.stream())?)
        })
    }
}
