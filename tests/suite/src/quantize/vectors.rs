//! Compares with the stored results of other projects' quantizers, on real and random tensors.
//!
//! The device must equal the reference in every byte, and both must differ from each project in
//! exactly as many codes and scales as the file's `spec_diff` says.

use anyhow::{Context, Error, Result, bail, ensure};
use safetensors::Dtype;
use serde_json::Value;
use warpweld::{Device, Element, Format, ScaleLayout, ScaleRule, bf16, f16};
use warpweld_reference::casts::Code;
use warpweld_reference::{Storage, compare};

use super::case::{Case, PerTensorScale};
use super::expected::Expected;
use crate::command::tensors::Tensors;
use crate::harness::{Machine, Test, shared};

pub fn tests() -> Vec<Test> {
    vec![Test::on_each_target("quant/vectors/tensors", tensors)]
}

fn tensors(machine: Machine) -> Result<()> {
    let (devices, mut checked) = (machine.variants()?, 0);
    for entry in shared("vectors/quant")?.read_dir()? {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "safetensors") {
            continue;
        }
        let file = Tensors::read(&path)?;
        let note = |name| file.metadata.as_ref().and_then(|all| all.get(name)).context(name);
        let (op, differences) = (note("op")?, serde_json::from_str(note("spec_diff")?)?);
        let vectors = Vectors { file: &file, op, differences, devices: &devices };
        let outcome = match op.as_str() {
            "interleave" | "element decode" => continue,
            "element casts" => vectors.casts(),
            _ => match file.get("x")?.dtype {
                Dtype::BF16 => vectors.check(&file.values::<bf16>("x")?),
                Dtype::F16 => vectors.check(&file.values::<f16>("x")?),
                Dtype::F32 => vectors.check(&file.values::<f32>("x")?),
                _ => {
                    let codes = file.get("x")?.bytes.iter();
                    vectors.check(&codes.map(|&code| Code::E4m3.decode(code)).collect::<Vec<_>>())
                }
            },
        };
        outcome.with_context(|| path.display().to_string())?;
        checked += 1;
    }
    ensure!(checked > 0, "there are no vectors");
    Ok(())
}

struct Vectors<'a> {
    file: &'a Tensors,
    op: &'a str,
    differences: Value,
    devices: &'a [Device],
}

impl Vectors<'_> {
    /// Compares with CUDA's casts. Static FP8 with a multiplier of 1 is the bare cast of a finite value, and
    /// so is MXFP4 in a block that holds a 6.
    fn casts(&self) -> Result<()> {
        let x: Vec<f32> = match self.file.get("x")?.dtype {
            Dtype::BF16 => self.file.values::<bf16>("x")?.into_iter().map(bf16::to_f32).collect(),
            _ => self.file.values("x")?,
        };
        let fp8 =
            Case { scale: PerTensorScale::Encode(1.0), ..Case::new(Format::Fp8, [1, 1, x.len()]) };
        // NVIDIA's cast saturates an infinity, which the quantizer makes NaN.
        let known = x.iter().zip(self.file.values::<u8>("cuda.e4m3")?);
        let codes: Vec<u8> =
            known.map(|(x, code)| if x.is_infinite() { 0x7F } else { code }).collect();
        compare::same_bytes("cuda.e4m3", &fp8.check(self.devices, &x)?.codes, &codes)
            .map_err(Error::msg)?;

        let known = x.into_iter().zip(self.file.values::<u8>("cuda.e2m1")?);
        let known: Vec<_> = known.filter(|(x, _)| x.abs() < 8.0).collect();
        let block = |part: &[(f32, u8)]| [part, &[(6.0, 7); 32][part.len()..]].concat();
        let (x, codes): (Vec<f32>, Vec<u8>) = known.chunks(31).flat_map(block).unzip();
        let fp4 =
            Case { rule: Some(ScaleRule::Floor), ..Case::new(Format::Mxfp4, [1, 1, x.len()]) };
        compare::same_bytes("cuda.e2m1", &fp4.check(self.devices, &x)?.codes, &codes)
            .map_err(Error::msg)
    }

    fn check<T: Element + Storage>(&self, x: &[T]) -> Result<()> {
        let projects = self.differences.as_object().context("`spec_diff` is no object")?;
        for (project, counts) in projects.iter().filter(|(_, counts)| counts.is_object()) {
            let case = self.case(project)?;
            let found = case.check(self.devices, x)?;
            self.count(project, counts, &found).with_context(|| project.clone())?;
            let name = |suffix: &str| {
                Some(format!("{project}.{suffix}")).filter(|name| self.file.get(name).is_ok())
            };
            for (suffix, layout) in
                [("scale_128x4", ScaleLayout::Tiles128x4), ("scale_packed", ScaleLayout::Packed)]
            {
                if let Some(name) = name(suffix) {
                    let in_bytes = case.format == Format::Fp8PerGroup;
                    self.same(
                        &name,
                        &Case { layout, in_bytes, ..case.clone() }.check(self.devices, x)?.scales,
                    )?;
                }
            }
            if let Some(name) = name("dequant") {
                self.dequantized(project, &name, &case)?;
            }
            if case.sums {
                let exact = self.file.values::<f64>("sum")?;
                let size: f64 =
                    x.iter().map(|x| f64::from(x.widen().abs())).sum::<f64>() / exact.len() as f64;
                let is_near =
                    |&sum: &f32, exact: &f64| (f64::from(sum) - exact).abs() <= 1e-6 * size;
                compare::all("sum", &found.sums, &exact, is_near).map_err(Error::msg)?;
            }
        }
        Ok(())
    }

    /// The call that corresponds to a project's result in this file.
    fn case(&self, project: &str) -> Result<Case> {
        let shape = self.file.get("x")?.batched_shape();
        let scalar = |name| self.file.values::<f32>(name).map(|values| values[0]);
        let new = |format| Case::new(format, shape);
        let token = |format| {
            let clamp = self.file.values::<f32>("clamp").ok().map(|bounds| [bounds[0], bounds[1]]);
            Case {
                clamp,
                sums: project != "fp8_min",
                min_scale: project == "fp8_min",
                ..new(format)
            }
        };
        let rule = match project {
            "floor" => Some(ScaleRule::Floor),
            "even" => Some(ScaleRule::Even),
            "ceil" => Some(ScaleRule::Ceil),
            _ => None,
        };
        let power_of_two = project == "ue8m0";
        Ok(match (self.op, project) {
            (_, "static") => Case {
                scale: PerTensorScale::Encode(scalar("static.multiplier")?),
                ..new(Format::Int8)
            },
            ("per-token, static", "int8") => token(Format::Int8PerToken),
            ("per-token, static", _) => token(Format::Fp8PerToken),
            ("fp8 1x128", _) => Case { power_of_two, ..new(Format::Fp8PerGroup) },
            ("fp8 128x128", _) => Case { power_of_two, ..new(Format::Fp8PerBlock) },
            ("mxfp4", _) => Case { rule, ..new(Format::Mxfp4) },
            ("mxfp8", _) => Case { rule, ..new(Format::Mxfp8) },
            ("nvfp4" | "fp8 to nvfp4", _) => Case {
                scale: PerTensorScale::Encode(scalar("global_scale")?),
                fp8_input: scalar("input_scale").ok().map(PerTensorScale::Decode),
                ..new(Format::Nvfp4)
            },
            (op, _) => bail!("no test knows `{op}`"),
        })
    }

    /// Counts the codes and scales that differ from a project's, and compares with the stated `counts`.
    fn count<T>(&self, project: &str, counts: &Value, found: &Expected<T>) -> Result<()> {
        let codes = found.code.unpack(&self.file.get(&format!("{project}.q"))?.bytes);
        ensure!(codes.len() == found.codes.len());
        let unequal = || codes.iter().zip(&found.codes).filter(|(a, b)| a != b);
        let is_zero = |&code: &u8| found.code.decode(code) == 0.0;
        let zero_signs = unequal().filter(|(a, b)| is_zero(a) && is_zero(b)).count();
        let mut ours =
            vec![("codes_differ", unequal().count() - zero_signs), ("zero_sign_only", zero_signs)];
        if let Ok(scales) = self.file.get(&format!("{project}.scale")) {
            let size = scales.bytes.len() / found.linear_scales.len();
            let pairs = scales.bytes.chunks(size).zip(found.scales.chunks(size));
            ours.push(("scales_differ", pairs.filter(|(a, b)| a != b).count()));
        }
        for (name, count) in ours {
            ensure!(counts[name] == count, "`{name}` is {count}, not {}", counts[name]);
        }
        Ok(())
    }

    /// Dequantizes a project's own codes and scales on the device, and compares with that project's values.
    fn dequantized(&self, project: &str, name: &str, case: &Case) -> Result<()> {
        let part = |suffix| self.file.get(&format!("{project}.{suffix}"));
        let (codes, scales) = (&part("q")?.bytes, &part("scale")?.bytes);
        let global = self.file.values::<f32>(&format!("{project}.decode_scale"));
        let scale = global.map_or(PerTensorScale::Absent, |scale| PerTensorScale::Decode(scale[0]));
        let case = Case { scale, ..case.clone() };
        for device in self.devices {
            match self.file.get(name)?.dtype {
                Dtype::BF16 => self.same(name, &case.decode::<bf16>(device, codes, scales)?),
                _ => self.same(name, &case.decode::<f32>(device, codes, scales)?),
            }?;
        }
        Ok(())
    }

    fn same<E: bytemuck::Pod>(&self, name: &str, found: &[E]) -> Result<()> {
        compare::same_bytes(name, bytemuck::cast_slice(found), &self.file.get(name)?.bytes)
            .map_err(Error::msg)
    }
}
