//! Checks the epilogue's arguments, and turns them into the kernel's [`Epilogue`].
//!
//! Other host code has no list of the steps, and asks that `Epilogue` what it does.

use bytemuck::Zeroable;
use warpweld_kernels::fused::steps::Steps;
use warpweld_kernels::fused::{Epilogue, F32Operands};
use warpweld_kernels::matrix::Matrix;

use super::args::{Branch, EpilogueArgs, MAX_SUMMED_COLUMNS, Norm, Residual, SandwichNorm};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ops::operands::{Access, Operands};
use crate::tensor::TensorRef;

impl EpilogueArgs<'_> {
    /// Checks every tensor against the call's shape and `dtype`. Returns the kernel's epilogue, and the
    /// matrix that receives `y`. The caller must choose a kernel that has the [steps](Epilogue::steps).
    #[inline]
    pub(crate) fn check_steps(
        &self,
        operands: &mut Operands<'_>,
        dtype: DType,
    ) -> Result<(Epilogue, Matrix)> {
        let epilogue = self.check_without_output(operands, dtype)?;
        let output = self.output.as_ref().map(|output| &output.0);
        Ok((epilogue, operands.matrix("output", output, dtype, Access::Write)?))
    }

    /// The same for an operation that checks `output` by itself.
    #[inline]
    pub(crate) fn check_without_output(
        &self,
        operands: &mut Operands<'_>,
        dtype: DType,
    ) -> Result<Epilogue> {
        let mut epilogue = Epilogue::zeroed();
        let mut checker = Checker { operands, dtype, epilogue: &mut epilogue };
        checker.before_residual(self)?;
        checker.residual(self)?;
        checker.norm(self)?;
        Ok(epilogue)
    }
}

/// Fills an [`Epilogue`] step by step.
struct Checker<'a, 'b> {
    operands: &'a mut Operands<'b>,
    /// The type of the activations.
    dtype: DType,
    epilogue: &'a mut Epilogue,
}

impl Checker<'_, '_> {
    #[inline]
    fn before_residual(&mut self, args: &EpilogueArgs<'_>) -> Result<()> {
        if let Some(bias) = &args.bias {
            self.turn_on(Steps::BIAS);
            self.epilogue.bias = self.vector("bias", bias, F32Operands::BIAS)?;
        }
        if let Some(SandwichNorm { gamma, eps }) = &args.sandwich_norm {
            self.turn_on(Steps::SANDWICH);
            self.sum_rows()?;
            self.epilogue.sandwich_eps = epsilon("sandwich_norm.eps", *eps)?;
            self.epilogue.sandwich =
                self.vector("sandwich_norm.gamma", gamma, F32Operands::SANDWICH)?.base;
        }
        if let Some(Branch { values, own_factor, branch_factor }) = &args.branch {
            self.turn_on(Steps::BRANCH);
            self.epilogue.own_factor = finite("own_factor", *own_factor)?;
            self.epilogue.branch_factor = finite("branch_factor", *branch_factor)?;
            self.epilogue.branch =
                self.operands.matrix("branch", Some(values), self.dtype, Access::Read)?;
        }
        // A factor of 1 changes nothing, so such a call can take a kernel without the step.
        if let Some(scale) = args.scale.filter(|&scale| scale != 1.0) {
            self.turn_on(Steps::SCALE);
            self.epilogue.scale = finite("scale", scale)?;
        }
        Ok(())
    }

    #[inline]
    fn residual(&mut self, args: &EpilogueArgs<'_>) -> Result<()> {
        let mut residual_is_f32 = false;
        if let Some(residual) = &args.residual {
            let (tensor, access) = match residual {
                Residual::InPlace(residual) => (&residual.0, Access::Write),
                Residual::ReadOnly(residual) => (residual, Access::Read),
            };
            residual_is_f32 = self.is_f32("residual", tensor)?;
            self.epilogue.residual =
                self.operands.matrix("residual", Some(tensor), tensor.dtype(), access)?;
            if access == Access::Write {
                self.epilogue.residual_out = self.epilogue.residual;
            }
        }
        if residual_is_f32 {
            self.turn_on(Steps::F32_Z);
            self.epilogue.f32_operands.insert(F32Operands::RESIDUAL);
        }
        let Some(out) = args.residual_out.as_ref().map(|out| &out.0) else { return Ok(()) };
        let out_is_f32 = self.is_f32("residual_out", out)?;
        let problem = if args.updates_residual() {
            "is given, but `add_residual` works in place; use `add_residual_from`".into()
        } else if residual_is_f32 && !out_is_f32 {
            format!("has type {}, but `residual` is f32, and so is `z`; make it f32", out.dtype())
        } else {
            self.turn_on(Steps::F32_Z.only_if(out_is_f32));
            self.epilogue.residual_out =
                self.operands.matrix("residual_out", Some(out), out.dtype(), Access::Write)?;
            return Ok(());
        };
        Err(Error::argument("residual_out", problem))
    }

    #[inline]
    fn norm(&mut self, args: &EpilogueArgs<'_>) -> Result<()> {
        if let Some((kind, gamma, eps)) = args.norm.as_ref().map(Norm::parts) {
            self.turn_on(kind);
            self.sum_rows()?;
            self.epilogue.eps = epsilon("eps", eps)?;
            self.epilogue.gamma = self.vector("gamma", gamma, F32Operands::GAMMA)?;
        }
        if let Some(beta) = &args.beta {
            if args.norm.is_none() {
                return Err(Error::argument("beta", "is given without `rms_norm` or `layer_norm`"));
            }
            self.epilogue.beta = self.vector("beta", beta, F32Operands::BETA)?;
        }
        if args.weight_bias != 0.0 {
            if args.norm.is_none() && args.sandwich_norm.is_none() {
                let problem = "is given without `rms_norm`, `layer_norm` or `sandwich_norm`";
                return Err(Error::argument("weight_bias", problem));
            }
            self.turn_on(Steps::WEIGHT_BIAS);
            self.epilogue.weight_bias = finite("weight_bias", args.weight_bias)?;
        }
        Ok(())
    }

    #[inline]
    fn turn_on(&mut self, step: Steps) {
        self.epilogue.further_steps = self.epilogue.further_steps.with(step);
    }

    /// Checks that a kernel can sum a row, and tells it the row's length.
    #[inline]
    fn sum_rows(&mut self) -> Result<()> {
        let columns = self.operands.columns();
        if columns > MAX_SUMMED_COLUMNS {
            return Err(Error::long_rows(columns, MAX_SUMMED_COLUMNS));
        }
        self.epilogue.hidden = columns as f32;
        self.epilogue.inverse_hidden = 1.0 / self.epilogue.hidden;
        Ok(())
    }

    /// Checks a vector of weights or biases.
    #[inline]
    fn vector(
        &mut self,
        name: &'static str,
        tensor: &TensorRef<'_>,
        operand: F32Operands,
    ) -> Result<Matrix> {
        if self.is_f32(name, tensor)? {
            self.turn_on(Steps::F32_WEIGHTS);
            self.epilogue.f32_operands.insert(operand);
        }
        self.operands.weights(name, Some(tensor), tensor.dtype())
    }

    /// Whether an operand is `f32` beside 16-bit activations. Any other type must be the activations'.
    #[inline]
    fn is_f32(&self, name: &'static str, tensor: &TensorRef<'_>) -> Result<bool> {
        match tensor.dtype() {
            found if found == self.dtype => Ok(false),
            DType::F32 => Ok(true),
            found if self.dtype == DType::F32 => Err(found.unexpected(name, &[DType::F32])),
            found => Err(found.unexpected(name, &[self.dtype, DType::F32])),
        }
    }
}

#[inline]
fn finite(name: &'static str, value: f32) -> Result<f32> {
    let error = || Error::argument(name, format!("is {value}, but must be finite"));
    value.is_finite().then_some(value).ok_or_else(error)
}

#[inline]
fn epsilon(name: &'static str, eps: f32) -> Result<f32> {
    let error = || Error::argument(name, format!("is {eps}, but must be finite and not negative"));
    (eps.is_finite() && eps >= 0.0).then_some(eps).ok_or_else(error)
}
