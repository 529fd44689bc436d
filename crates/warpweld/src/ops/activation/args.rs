//! The arguments of an activation, with no type parameters.

use warpweld_kernels::activation::{Formula, Second};

use super::kind::Activation;
pub use super::prepare::prepare_activation;
use crate::error::{Error, Result};
use crate::ops::quantize::args::QuantizedTensorMut;
use crate::tensor::{TensorMut, TensorRef};

/// The arguments of an activation. [`Activate`](crate::Activate) is its typed form, and describes the
/// shapes and which tensors may overlap.
///
/// ```
/// # use warpweld::*;
/// use warpweld::untyped::ActivationArgs;
/// # let device = Simulator::new(0)?.device();
/// # let stream = device.stream()?;
/// let (x, mut y) = (device.upload(&[-1.0f32, 3.0])?, device.zeros::<f32>(2)?);
///
/// let mut args = ActivationArgs::new(Activation::ReluSquared, x.tensor(DType::F32, &[1, 2])?);
/// args.output = Some(y.tensor_mut(DType::F32, &[1, 2])?);
/// args.launch(&device, &stream)?;
///
/// assert_eq!(y.read(&stream)?, [0.0, 9.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct ActivationArgs<'a> {
    /// The function.
    pub activation: Activation,
    /// The values, in f16, bf16 or `f32`. For a gated activation, its rows hold both the gate and the up
    /// projection, unless `up` is given. Every other unquantized tensor has this one's type.
    pub input: TensorRef<'a>,
    /// The up projection of a gated activation, with the shape of `input`, which is then the gate.
    pub up: Option<TensorRef<'a>>,
    /// A positive number by which a gated activation first multiplies its gate.
    pub gate_factor: Option<f32>,
    /// A vector that an activation with no gate first adds to each row.
    pub bias: Option<TensorRef<'a>>,
    /// The matrix that receives the result. This or `to` must be given.
    pub output: Option<TensorMut<'a>>,
    /// The codes and scales that receive the result quantized.
    pub to: Option<QuantizedTensorMut<'a>>,
    /// The number of valid rows in each entry of the batch, as an `i32` vector. See
    /// [`Quantize::row_counts`](crate::Quantize::row_counts).
    pub row_counts: Option<TensorRef<'a>>,
    /// Whether to use programmatic dependent launch (PDL) where the GPU has it. The default is true.
    #[doc(alias = "pdl")]
    pub dependent_launch: bool,
}

impl<'a> ActivationArgs<'a> {
    /// Describes a call that has no output yet.
    #[inline]
    pub fn new(activation: Activation, input: TensorRef<'a>) -> Self {
        Self {
            activation,
            input,
            up: None,
            gate_factor: None,
            bias: None,
            output: None,
            to: None,
            row_counts: None,
            dependent_launch: true,
        }
    }

    /// Checks that the options suit the activation, and returns its arithmetic.
    pub(super) fn check_formula(&self) -> Result<Formula> {
        // Every field is named, so that a new option does not compile until it has been considered here.
        let Self {
            activation,
            up,
            gate_factor,
            bias,
            input: _,
            output: _,
            to: _,
            row_counts: _,
            dependent_launch: _,
        } = self;
        let (second, factor, limit) = match *activation {
            Activation::ClampedSwiGlu { alpha, limit } => {
                if limit.is_nan() || limit <= 0.0 {
                    return Err(Error::argument(
                        "limit",
                        format!("is {limit}, but must be positive"),
                    ));
                }
                (Second::INTERLEAVED, positive("alpha", alpha)?, limit)
            }
            _ if activation.is_gated() => {
                (Second::UP, positive("gate_factor", gate_factor.unwrap_or(1.0))?, 0.0)
            }
            _ => (if bias.is_some() { Second::BIAS } else { Second::NONE }, 1.0, 0.0),
        };
        let (option, takers) = match second {
            Second::UP | Second::INTERLEAVED if bias.is_some() => {
                ("bias", "activations with no gate")
            }
            _ if second == Second::UP || (up.is_none() && gate_factor.is_none()) => {
                return Ok(Formula { function: activation.function(), second, factor, limit });
            }
            _ => (
                if up.is_some() { "up" } else { "gate_factor" },
                "gated activations whose inputs do not alternate",
            ),
        };
        Err(Error::argument(option, format!("is for {takers}, not for {activation:?}")))
    }
}

fn positive(argument: &'static str, value: f32) -> Result<f32> {
    if value > 0.0 && value.is_finite() {
        return Ok(value);
    }
    Err(Error::argument(argument, format!("is {value}, but must be positive and finite")))
}
