//! Checkpoints that other projects wrote decode to their stated error.

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use warpweld::{Format, bf16};

use super::case::{Case, Tensorwide};
use crate::command::tensors::Tensors;
use crate::harness::{Machine, Test, shared};

/// Each folder, and the relative L2 error of its linear layers.
const CHECKPOINTS: [(&str, f64); 4] = [
    ("ct_fp8_dynamic", 0.0253),
    ("ct_nvfp4", 0.0948),
    ("modelopt_fp8", 0.0262),
    ("modelopt_nvfp4", 0.0948),
];

pub fn tests() -> Vec<Test> {
    vec![Test::on_each_target("quant/vectors/checkpoints", checkpoints)]
}

fn checkpoints(machine: Machine) -> Result<()> {
    let (folder, device) = (shared("vectors/quant/checkpoints")?, machine.device(0)?);
    let source = Tensors::read(&folder.join("source.safetensors"))?;
    for (name, stated) in CHECKPOINTS {
        let model = Tensors::read(&folder.join(name).join("model.safetensors"))?;
        let (mut error, mut size) = (0.0, 0.0);
        for (weight, original) in
            source.by_name.iter().filter(|(name, _)| name.ends_with("_proj.weight"))
        {
            let (case, codes, scales) =
                layer(&model, weight, original.batched_shape()).context(name)?;
            let decoded = case.decode::<f32>(&device, &codes, &scales)?;
            for (decoded, original) in decoded.into_iter().zip(source.values::<bf16>(weight)?) {
                error += (f64::from(decoded) - original.to_f64()).powi(2);
                size += original.to_f64().powi(2);
            }
        }
        let found = (error / size).sqrt();
        ensure!((found - stated).abs() <= 5e-5, "{name} has an error of {found}, not {stated}");
    }
    Ok(())
}

/// A layer's format, codes and scales, under either family's names.
fn layer(model: &Tensors, weight: &str, shape: [usize; 3]) -> Result<(Case, Vec<u8>, Vec<u8>)> {
    let name = |suffix| format!("{weight}{suffix}");
    let scalar = |suffix| model.values::<f32>(&name(suffix)).map(|values| values[0]);
    let codes = model.get(&name("_packed")).or_else(|_| model.get(weight))?.bytes.clone();
    let scales = model.get(&name("_scale"))?;
    let (format, scale, scales) = match scales.dtype {
        Dtype::F8_E4M3 => {
            let encode = scalar("_global_scale").map(Tensorwide::Encode);
            let global = encode.or_else(|_| scalar("_scale_2").map(Tensorwide::Decode))?;
            (Format::Nvfp4, global, scales.bytes.clone())
        }
        Dtype::BF16 => {
            let rows = model.values::<bf16>(&name("_scale"))?.into_iter();
            let widened = rows.flat_map(|scale| scale.to_f32().to_le_bytes()).collect();
            (Format::Fp8PerToken, Tensorwide::Absent, widened)
        }
        _ => (Format::Fp8, Tensorwide::Decode(scalar("_scale")?), Vec::new()),
    };
    Ok((Case { scale, ..Case::new(format, shape) }, codes, scales))
}
