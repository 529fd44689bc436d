//! Seeded tensors, the formulas that several tests need, and comparisons.

use std::cell::Cell;
use std::fmt::Debug;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::{D, DType, Device, Shape, Tensor};
use warpweld::Simulator;
use warpweld_candle::{Kernels, Result};

pub const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];
pub const EPS: f32 = 1e-5;

pub struct Rig {
    pub kernels: Kernels,
    dtype: DType,
    seed: Cell<u32>,
    _alone: Option<MutexGuard<'static, ()>>,
}

/// Tests take turns on a GPU, because a kernel's failure belongs to the whole context.
pub fn alone() -> Option<MutexGuard<'static, ()>> {
    static GPU: Mutex<()> = Mutex::new(());
    cfg!(feature = "cuda").then(|| GPU.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Rig {
    pub fn new(dtype: DType) -> Result<Self> {
        let _alone = alone();
        Ok(Self { _alone, ..Self::on(&Simulator::new(0)?, dtype)? })
    }

    /// Rigs of one type draw the same numbers. On a GPU each has a stream of its own.
    pub fn on(simulator: &Simulator, dtype: DType) -> Result<Self> {
        let kernels = if cfg!(feature = "cuda") {
            Kernels::new(&Device::new_cuda_with_stream(0)?)?
        } else {
            Kernels::simulated(simulator)?
        };
        Ok(Self { kernels, dtype, seed: Cell::new(1), _alone: None })
    }

    /// Returns numbers from -2 to 2, in the rig's type and on its device.
    pub fn random(&self, shape: impl Into<Shape>) -> Result<Tensor> {
        let shape = shape.into();
        let values = (0..shape.elem_count()).map(|_| {
            self.seed.set(self.seed.get().wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
            (self.seed.get() >> 16) as f32 / 16384.0 - 2.0
        });
        self.place(Tensor::from_vec(values.collect(), shape, &Device::Cpu)?.to_dtype(self.dtype)?)
    }

    pub fn place(&self, tensor: Tensor) -> Result<Tensor> {
        Ok(tensor.to_device(self.kernels.candle_device())?)
    }

    /// Checks a result in the rig's type, to within a few roundings of its largest value.
    #[track_caller]
    pub fn check(&self, found: &Tensor, expected: &Tensor) -> Result<()> {
        assert_eq!(found.dtype(), self.dtype);
        let tolerance = match self.dtype {
            DType::BF16 => 2e-2,
            DType::F16 => 3e-3,
            _ => 2e-5,
        };
        assert_near(found, expected, tolerance)
    }
}

/// Returns a copy in f32 on the CPU.
pub fn host(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.force_contiguous()?)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(host(tensor)?.flatten_all()?.to_vec1()?)
}

#[track_caller]
pub fn assert_near(found: &Tensor, expected: &Tensor, tolerance: f32) -> Result<()> {
    assert_eq!(found.dims(), expected.dims());
    let (found, expected) = (values(found)?, values(expected)?);
    let bound = tolerance * expected.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= bound, "element {index} is {found}, not {expected}");
    }
    Ok(())
}

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, message: &str) {
    let error = outcome.expect_err(message).to_string();
    assert!(error.contains(message), "`{message}` is not in: {error}");
}

/// RMSNorm with no weights.
pub fn normalised(x: &Tensor) -> Result<Tensor> {
    Ok(x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(EPS))?.sqrt()?)?)
}
