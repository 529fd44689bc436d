//! `warpweld run norm`: runs the epilogue on a file's `x`, on one device, with an optional quantizer.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use warpweld::DType;
use warpweld::untyped::NormArgs;

use crate::devices::epilogue::{Epilogue, EpilogueFlags};
use crate::devices::options::DeviceOptions;
use crate::devices::quantizer::{Quantizer, QuantizerFlags, read_row_counts};
use crate::devices::tensor::DeviceTensor;
use crate::files::Paths;
use crate::files::quantized::{FormatName, batched};

/// Operands that related operations have, and this one lacks. A file that has one is refused.
const UNSUPPORTED: &[&str] = &["clamp", "input_scale", "zero_point", "smooth_scale", "z"];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    paths: Paths,
    #[command(flatten)]
    epilogue: EpilogueFlags,
    /// Added to the mean square or the variance. Defaults to the input's `eps`, or else 1e-6.
    #[arg(long, allow_negative_numbers = true)]
    eps: Option<f32>,
    /// Cuts each row of `x` into heads of this many elements, and normalises each head.
    #[arg(long, value_name = "D", value_parser = clap::value_parser!(u32).range(1..))]
    head_size: Option<u32>,
    /// Normalises only these heads of a qkv row, such as `0..32`. The rest of `y` is that of `x`.
    #[arg(long, value_name = "FIRST..END", value_parser = parse_range, requires = "head_size")]
    heads: Option<Range<usize>>,
    /// Writes `q` and `scale` in this format, in place of `y`.
    #[arg(long, value_enum, value_name = "FORMAT")]
    quant: Option<FormatName>,
    #[command(flatten)]
    quantizer: QuantizerFlags,
    /// Writes `y` beside `q`.
    #[arg(long)]
    keep_plain: bool,
}

fn parse_range(text: &str) -> Result<Range<usize>> {
    let (first, end) = text.split_once("..").context("a range such as `0..32` is needed")?;
    let range = first.parse()?..end.parse()?;
    ensure!(range.start <= range.end, "the range ends before it starts");
    Ok(range)
}

/// The part of `x` that the call works on.
struct Selection {
    /// Its shape in the files.
    file_shape: Vec<usize>,
    /// Its entries, rows and columns. With heads, those are the tokens, the heads and their elements.
    shape: [usize; 3],
    /// Its strides in `x`.
    strides: [usize; 3],
    /// The index in `x` of its first element.
    offset: usize,
}

impl Selection {
    fn new(arguments: &Arguments, x_shape: &[usize]) -> Result<Self> {
        let shape @ [entries, rows, columns] = batched(x_shape)?;
        let Some(size) = arguments.head_size.map(|size| size as usize) else {
            let strides = [rows.saturating_mul(columns), columns, 1];
            return Ok(Self { file_shape: x_shape.into(), shape, strides, offset: 0 });
        };
        ensure!(
            arguments.heads.is_some() || columns.is_multiple_of(size),
            "`x` has rows of {columns}, which are no whole heads of {size}; choose some with `--heads`"
        );
        let count = columns / size;
        let heads = arguments.heads.clone().unwrap_or(0..count);
        ensure!(
            heads.end <= count,
            "`--heads` is {heads:?}, but a row has {count} heads of {size}"
        );
        let shape = [entries.saturating_mul(rows), heads.len(), size];
        let file_shape = [&x_shape[..x_shape.len() - 1], &shape[1..]].concat();
        Ok(Self { file_shape, shape, strides: [columns, size, 1], offset: heads.start * size })
    }
}

pub fn run(devices: &DeviceOptions, arguments: &Arguments) -> Result<()> {
    let files = arguments.paths.open(None)?;
    let (input, x) = (&files.input, files.input.required("x")?);
    let dtype = x.compute_dtype(&[DType::Bf16, DType::F16, DType::F32])?;
    let Selection { file_shape, shape, strides, offset } = Selection::new(arguments, x.shape)?;
    let flags = (&arguments.epilogue, arguments.eps);
    let epilogue = Epilogue::read(input, flags, dtype, [&file_shape, &shape])?;
    let quantizer = arguments.quantizer.read(input, arguments.quant, &file_shape)?;
    let row_counts = read_row_counts(input, &file_shape, shape)?;
    let of_quantizer = quantizer.as_ref().map_or(Vec::new(), Quantizer::unsupported);
    let of_heads = if arguments.head_size.is_none() { &["head_size"][..] } else { &[] };
    input.refuse_unread(&[UNSUPPORTED, Epilogue::DEPENDENT, &of_quantizer, of_heads].concat())?;

    let device = &devices.open_one()?;
    let (mut steps, stream) = (epilogue.upload(device)?, device.stream()?);
    let mut quantized = quantizer.as_ref().map(|it| it.upload(device)).transpose()?;
    let row_counts = row_counts.map(|it| DeviceTensor::from_slice(device, &it)).transpose()?;
    // `y` overwrites `x`, which leaves the other heads of a row as they are.
    let mut data = DeviceTensor::upload(device, x, dtype, &batched(x.shape)?)?;
    let stores_y = quantizer.is_none() || arguments.keep_plain;
    let selected = data.tensor_mut()?.as_strided(&shape, &strides, offset)?;
    let mut args =
        if stores_y { NormArgs::in_place(selected) } else { NormArgs::new(selected.as_ref()) };
    let output = args.epilogue.output.take();
    args.epilogue = steps.args()?;
    args.epilogue.output = output;
    args.quantized = quantized.as_mut().map(|it| it.tensor_mut()).transpose()?;
    args.row_counts = row_counts.as_ref().map(DeviceTensor::tensor).transpose()?;
    args.launch(device, &stream)?;

    let mut outputs = quantized.map_or(Ok(Vec::new()), |it| it.download(&stream))?;
    if stores_y {
        outputs.push(data.download("y", &stream)?.with_shape(x.shape));
    }
    outputs.extend(steps.download_z(&stream)?.map(|z| z.with_shape(&file_shape)));
    let mut metadata = quantizer.as_ref().map_or_else(HashMap::new, Quantizer::metadata);
    metadata.insert("operation".into(), "norm".into());
    files.write_outputs(&outputs, metadata)
}
