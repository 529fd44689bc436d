//! The rows of the quantizers, all from bf16.

mod operands;
pub mod tensorrt_llm;
mod torch;

use std::fmt;

use anyhow::{Context, Result};
use warpweld::{Device, Format, ScaleLayout};

use crate::report::Row;
use crate::timing::microseconds_per_call;
use operands::Operands;
use tensorrt_llm::TensorRtLlm;

const LARGE: [[usize; 2]; 2] = [[16_384, 8192], [16_384, 4096]];
const SMALL: [[usize; 2]; 3] = [[1, 8192], [16, 8192], [128, 8192]];

#[derive(Clone, Copy)]
pub struct Case {
    format: Format,
    layout: ScaleLayout,
    shape: [usize; 2],
    work: Work,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Quantize,
    /// With a residual and RMSNorm first.
    Fused,
    Dequantize,
}

pub fn cases() -> Vec<Case> {
    use Format::*;
    use ScaleLayout::{ColumnMajor, Linear, Tiles128x4};
    let of = |work, shapes: &[[usize; 2]], formats: &[(Format, ScaleLayout)]| -> Vec<Case> {
        let of_format = |&(format, layout)| {
            shapes.iter().map(move |&shape| Case { format, layout, shape, work })
        };
        formats.iter().flat_map(of_format).collect()
    };
    let linear = [Int8, Fp8PerToken, Fp8PerGroup, Mxfp8, Fp8, Int8PerToken, Fp8PerBlock]
        .map(|f| (f, Linear));
    let swizzled =
        [(Fp8PerGroup, ColumnMajor), (Mxfp8, Tiles128x4), (Nvfp4, Tiles128x4), (Mxfp4, Tiles128x4)];
    let for_layers = [(Fp8PerToken, Linear), (Nvfp4, Tiles128x4)];
    [
        of(Work::Quantize, &LARGE, &[&linear[..], &swizzled].concat()),
        of(Work::Quantize, &SMALL, &linear[..4]),
        of(Work::Fused, &[LARGE[0], SMALL[1]], &for_layers),
        of(Work::Dequantize, &LARGE[..1], &for_layers),
    ]
    .concat()
}

impl Case {
    pub fn family(self) -> &'static str {
        match (self.work, self.format) {
            (Work::Fused, _) => "norm-quant",
            (Work::Dequantize, _) => "dequant",
            _ if !self.is_large() => "quant-small",
            (_, Format::Nvfp4 | Format::Mxfp4) => "fp4-large",
            _ => "quant-large",
        }
    }

    fn is_large(self) -> bool {
        LARGE.contains(&self.shape)
    }

    /// Sets of buffers that calls take in turn. Two large ones are far beyond the cache.
    fn buffers(self) -> usize {
        if self.is_large() { 2 } else { 1 }
    }

    fn calls(self) -> usize {
        if self.is_large() { 10 } else { 200 }
    }

    fn names(self) -> [&'static str; 2] {
        let format = match self.format {
            Format::Int8 => "int8",
            Format::Int8PerToken => "int8-token",
            Format::Fp8 => "fp8",
            Format::Fp8PerToken => "fp8-token",
            Format::Fp8PerGroup => "fp8-group",
            Format::Fp8PerBlock => "fp8-block",
            Format::Nvfp4 => "nvfp4",
            Format::Mxfp4 => "mxfp4",
            _ => "mxfp8",
        };
        let layout = match self.layout {
            ScaleLayout::Tiles128x4 => "128x4",
            ScaleLayout::ColumnMajor => "column-major",
            _ => "",
        };
        [format, layout]
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, [rows, columns]) = (self.names().join(" "), self.shape);
        write!(formatter, "{}, {rows} x {columns} bf16", name.trim_end())
    }
}

/// Prints each row as it is done. `with_torch` adds torch.compile to the peers.
pub fn measure(
    device: &Device,
    cases: &[Case],
    (tensorrt_llm, with_torch): (Option<&TensorRtLlm>, bool),
    bandwidth: f64,
) -> Result<Vec<Row>> {
    let plain = cases.iter().filter(|case| with_torch && case.work == Work::Quantize);
    let mut torch = torch::measure(plain.copied())?.into_iter();
    let mut rows = Vec::new();
    for &case in cases {
        let name = || format!("{} {case}", case.family());
        let (stream, mut operands) = (device.stream()?, Operands::new(device, case)?);
        let streams = std::slice::from_ref(&stream);
        device.prepare_format::<warpweld::bf16>(case.format)?;
        // SAFETY: the operands outlive the timing.
        let ours_us =
            unsafe { microseconds_per_call(streams, case.calls(), |_| operands.launch(&stream)) }?;
        operands.check(&stream, 0).with_context(name)?;

        let mut peers =
            Vec::from_iter(if case.work == Work::Quantize { torch.next() } else { None });
        if let Some(peer) = tensorrt_llm.filter(|_| tensorrt_llm::offers(case)) {
            // SAFETY: as above, and they were made for this case.
            let time = unsafe {
                microseconds_per_call(streams, case.calls(), |_| {
                    peer.launch(case, operands.next_addresses()?, &stream)
                })
            };
            peers.push((tensorrt_llm::NAME.into(), time?));
            operands.check(&stream, 1).context("the peer").with_context(name)?;
        }
        let row = Row::new(
            case.family(),
            case.to_string(),
            ours_us,
            operands.least_bytes() as f64 / bandwidth,
        );
        let row = Row { peer: peers.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)), ..row };
        row.print();
        rows.push(row);
    }
    Ok(rows)
}
