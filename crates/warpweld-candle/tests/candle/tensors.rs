//! Views, and the tensors that are refused.

use candle_core::{DType, Device, Tensor, Var};
use warpweld::Simulator;
use warpweld_candle::{Epilogue, Kernels, Result};

use crate::rig::{EPS, Rig, assert_near, assert_refused, host, normalised, values};

#[test]
fn only_the_elements_of_a_view_are_written() -> Result<()> {
    let rig = Rig::new(DType::F32)?;
    let (wide, gamma) = (rig.random((9, 40))?, rig.random(16)?);
    let x = rig.random((8, 24))?.narrow(0, 5, 3)?.narrow(1, 4, 16)?;
    let residual = wide.narrow(0, 4, 3)?.narrow(1, 8, 16)?;
    let sum = (host(&x)? + host(&residual)?)?;
    let expected = host(&wide)?.slice_assign(&[4..7, 8..24], &sum)?;
    let y =
        rig.kernels.norm(&x, Epilogue::rms_norm(&gamma, EPS).add_residual(&residual)).launch()?;
    rig.check(&y, &normalised(&sum)?.broadcast_mul(&host(&gamma)?)?)?;
    assert_near(&wide, &expected, 0.0)
}

#[test]
fn calls_keep_their_order_among_candles() -> Result<()> {
    let rig = Rig::new(DType::F32)?;
    // A GPU's kernels must take long enough that one on another stream would overtake them.
    let (shape, steps) = if cfg!(feature = "cuda") { ((1024, 1024), 200) } else { ((2, 8), 3) };
    let default_stream = Device::cuda_if_available(0)?;
    let on_default = default_stream.is_cuda().then(|| Kernels::new(&default_stream)).transpose()?;
    for kernels in on_default.iter().chain([&rig.kernels]) {
        let device = kernels.candle_device();
        let mut x = Tensor::zeros(shape, DType::F32, device)?;
        let ones = Tensor::from_vec(vec![1.0f32; shape.1], shape.1, device)?;
        for _ in 0..steps {
            x = kernels.norm(&(x + 2.0)?, Epilogue::default().bias(&ones)).launch()?;
        }
        assert!(values(&x)?.iter().all(|&value| value == 3.0 * steps as f32));
    }
    Ok(())
}

#[test]
fn no_tokens_give_no_rows() -> Result<()> {
    let rig = Rig::new(DType::BF16)?;
    let x = rig.random((40, 8))?.narrow(0, 40, 0)?;
    assert_eq!(rig.kernels.rms_norm(&x, &rig.random(8)?, EPS)?.dims(), [0, 8]);
    Ok(())
}

#[test]
fn refusals_name_the_argument_and_change_nothing() -> Result<()> {
    let rig = Rig::new(DType::F32)?;
    let (x, gamma, residual) = (rig.random((2, 8))?, rig.random(8)?, rig.random((2, 8))?);
    let before = values(&residual)?;
    let norm = |x: &Tensor, residual: &Tensor| {
        rig.kernels.norm(x, Epilogue::rms_norm(&gamma, EPS).add_residual(residual)).launch()
    };
    assert_refused(norm(&residual.clone(), &residual), "`residual` overlaps `input`");
    let repeated = residual.narrow(0, 0, 1)?.broadcast_as((2, 8))?;
    assert_refused(norm(&x, &repeated), "`residual` is written, but its elements share memory");
    let trained = Var::from_vec(values(&x)?, (2, 8), x.device())?;
    assert_refused(norm(&trained, &residual), "`input` needs a gradient");
    let wide = rig.place(host(&x)?.to_dtype(DType::F64)?)?;
    assert_refused(norm(&wide, &residual), "`input` has type F64");
    assert_refused(norm(&rig.random((8, 2))?.t()?, &residual), "`input`");
    assert_refused(norm(&rig.random((2, 16))?, &residual), "has shape");
    assert_refused(norm(&rig.random(())?, &residual), "`input`");
    assert_eq!(values(&residual)?, before);
    assert_refused(Kernels::new(&Device::Cpu), "`Kernels::simulated`");
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "needs `--features cuda` and a GPU")]
fn a_tensor_of_another_device_is_refused() -> Result<()> {
    let (rig, other) = (Rig::new(DType::F32)?, Rig::on(&Simulator::new(0)?, DType::F32)?);
    for gamma in [other.random(8)?, host(&rig.random(8)?)?] {
        assert_refused(rig.kernels.rms_norm(&rig.random((2, 8))?, &gamma, EPS), "`gamma` is on");
    }
    Ok(())
}
