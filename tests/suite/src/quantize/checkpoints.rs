//! Checkpoints that other projects wrote dequantize with the error that their notes state.

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use warpweld::{Format, bf16};

use super::case::{Case, PerTensorScale};
use super::expected::Expected;
use crate::command::tensors::Tensors;
use crate::harness::{Machine, Test, shared};

/// For each checkpoint: its folder, the relative L2 error of its linear layers, and the share of their codes that equal ours.
const CHECKPOINTS: [(&str, f64, f64); 4] = [
    // PyTorch gives this share with `x * (1 / scale)`. With `x / scale`, two more codes are equal.
    ("ct_fp8_dynamic", 0.0253, 0.9689),
    ("ct_nvfp4", 0.0948, 0.9993),
    ("modelopt_fp8", 0.0262, 1.0),
    ("modelopt_nvfp4", 0.0948, 0.9987),
];

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("quant/vectors/checkpoints", checkpoints),
        Test::alone("quant/vectors/checkpoint_codes", codes).only(|machine| machine.simulated),
    ]
}

/// Quantizes the original weights with each checkpoint's own scales.
fn codes(machine: Machine) -> Result<()> {
    let (folder, devices) = (shared("vectors/quant/checkpoints")?, machine.variants()?);
    let source = Tensors::read(&folder.join("source.safetensors"))?;
    for (name, _, stated) in CHECKPOINTS {
        let model = Tensors::read(&folder.join(name).join("model.safetensors"))?;
        let (mut equal, mut all) = (0, 0);
        for (weight, original) in
            source.by_name.iter().filter(|(name, _)| name.ends_with("_proj.weight"))
        {
            let (case, theirs, scales) = layer(&model, weight, original.batched_shape())?;
            let columns = case.shape[2];
            let of_row = |scale| Case {
                scale: PerTensorScale::Decode(scale),
                ..Case::new(Format::Fp8, [1, 1, columns])
            };
            let parts = match case.format {
                Format::Fp8PerToken => {
                    bytemuck::pod_collect_to_vec(&scales).into_iter().map(of_row).collect()
                }
                _ => vec![case],
            };
            let (x, theirs) =
                (source.values::<bf16>(weight)?, theirs.chunks(theirs.len() / parts.len()));
            for ((part, x), theirs) in parts.iter().zip(x.chunks(x.len() / parts.len())).zip(theirs)
            {
                let Expected { code, codes, .. } = part.check(&devices, x)?;
                let pairs = codes.into_iter().zip(code.unpack(theirs));
                equal += pairs.filter(|&(a, b)| code.decode(a) == code.decode(b)).count();
                all += x.len();
            }
        }
        let found = equal as f64 / all as f64;
        ensure!(
            (found - stated).abs() <= 5e-5,
            "{found} of {name}'s codes equal ours, not {stated}"
        );
    }
    Ok(())
}

fn checkpoints(machine: Machine) -> Result<()> {
    let (folder, device) = (shared("vectors/quant/checkpoints")?, machine.device(0)?);
    let source = Tensors::read(&folder.join("source.safetensors"))?;
    for (name, stated, _) in CHECKPOINTS {
        let model = Tensors::read(&folder.join(name).join("model.safetensors"))?;
        let (mut error, mut norm) = (0.0, 0.0);
        for (weight, original) in
            source.by_name.iter().filter(|(name, _)| name.ends_with("_proj.weight"))
        {
            let (case, codes, scales) =
                layer(&model, weight, original.batched_shape()).context(name)?;
            let decoded = case.decode::<f32>(&device, &codes, &scales)?;
            for (decoded, original) in decoded.into_iter().zip(source.values::<bf16>(weight)?) {
                error += (f64::from(decoded) - original.to_f64()).powi(2);
                norm += original.to_f64().powi(2);
            }
        }
        let found = (error / norm).sqrt();
        ensure!((found - stated).abs() <= 5e-5, "{name} has an error of {found}, not {stated}");
    }
    Ok(())
}

/// A layer's format, codes and scales, under the names of compressed-tensors or of ModelOpt.
fn layer(model: &Tensors, weight: &str, shape: [usize; 3]) -> Result<(Case, Vec<u8>, Vec<u8>)> {
    let name = |suffix| format!("{weight}{suffix}");
    let scalar = |suffix| model.values::<f32>(&name(suffix)).map(|values| values[0]);
    let codes = model.get(&name("_packed")).or_else(|_| model.get(weight))?.bytes.clone();
    let scales = model.get(&name("_scale"))?;
    let (format, scale, scales) = match scales.dtype {
        Dtype::F8_E4M3 => {
            let encode = scalar("_global_scale").map(PerTensorScale::Encode);
            let global = encode.or_else(|_| scalar("_scale_2").map(PerTensorScale::Decode))?;
            (Format::Nvfp4, global, scales.bytes.clone())
        }
        Dtype::BF16 => {
            let rows = model.values::<bf16>(&name("_scale"))?.into_iter();
            let widened = rows.flat_map(|scale| scale.to_f32().to_le_bytes()).collect();
            (Format::Fp8PerToken, PerTensorScale::Absent, widened)
        }
        _ => (Format::Fp8, PerTensorScale::Decode(scalar("_scale")?), Vec::new()),
    };
    Ok((Case { scale, ..Case::new(format, shape) }, codes, scales))
}
