//! A quantized tensor as a file holds it. `docs/cli.md` describes that format.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use warpweld::{DType, Format, ScaleLayout};

use super::input::Input;

/// The version of the file format. Every release reads all earlier versions.
const VERSION: &str = "1";

/// A [`Format`], as flags and metadata name it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum FormatName {
    Int8,
    Int8Token,
    Fp8,
    Fp8Token,
    Fp8Group,
    Fp8Block,
    Nvfp4,
    Mxfp4,
    Mxfp8,
}

/// A [`ScaleLayout`], as flags and metadata name it.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LayoutName {
    Linear,
    #[value(name = "128x4")]
    Tiles128x4,
    #[value(name = "8x4")]
    Tiles8x4,
    ColumnMajor,
    ColumnMajorUnpadded,
    Packed,
}

/// What a file's metadata says about its quantized tensor.
pub struct QuantizedSpec {
    pub format: FormatName,
    pub layout: LayoutName,
    /// The shape of the values before they were quantized.
    pub shape: Vec<usize>,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

impl QuantizedSpec {
    /// Reads the metadata that [`Self::metadata`] wrote.
    pub fn read(input: &Input) -> Result<Self> {
        let remedy = "give a file that `run quantize` wrote";
        let required = |key| {
            input
                .metadata(key)
                .with_context(|| format!("the input's metadata has no `{key}`; {remedy}"))
        };
        // It does not matter which operation wrote the file. The look-up only marks the key as read.
        input.metadata("operation");
        let unknown =
            |key| move |why| anyhow!("the metadata's `{key}` is not known ({why}); {remedy}");
        let (format, version) = (required("format")?, input.metadata("version").unwrap_or(VERSION));
        ensure!(
            version == VERSION,
            "the input has version {version}, but this release reads only {VERSION}"
        );
        Ok(Self {
            format: FormatName::from_str(format.trim(), true).map_err(unknown("format"))?,
            layout: LayoutName::from_str(required("layout")?.trim(), true)
                .map_err(unknown("layout"))?,
            shape: serde_json::from_str(required("shape")?)
                .context("the metadata's `shape` is not a list of lengths")?,
        })
    }

    /// The metadata of a file that holds such a tensor.
    pub fn metadata(&self) -> HashMap<String, String> {
        let entries = [
            ("operation", "quantize".into()),
            ("version", VERSION.into()),
            ("format", name(self.format)),
            ("layout", name(self.layout)),
            ("shape", format!("{:?}", self.shape)),
        ];
        entries.into_iter().map(|(key, value)| (key.into(), value)).collect()
    }

    pub fn format(&self) -> Format {
        match self.format {
            FormatName::Int8 => Format::Int8,
            FormatName::Int8Token => Format::Int8PerToken,
            FormatName::Fp8 => Format::Fp8,
            FormatName::Fp8Token => Format::Fp8PerToken,
            FormatName::Fp8Group => Format::Fp8PerGroup,
            FormatName::Fp8Block => Format::Fp8PerBlock,
            FormatName::Nvfp4 => Format::Nvfp4,
            FormatName::Mxfp4 => Format::Mxfp4,
            FormatName::Mxfp8 => Format::Mxfp8,
        }
    }

    pub fn layout(&self) -> ScaleLayout {
        match self.layout {
            LayoutName::Linear => ScaleLayout::Linear,
            LayoutName::Tiles128x4 => ScaleLayout::Tiles128x4,
            LayoutName::Tiles8x4 => ScaleLayout::Tiles8x4,
            LayoutName::ColumnMajor => ScaleLayout::ColumnMajor,
            LayoutName::ColumnMajorUnpadded => ScaleLayout::ColumnMajorUnpadded,
            LayoutName::Packed => ScaleLayout::Packed,
        }
    }

    /// The shape as entries, rows and columns. All axes before the last two count as entries.
    pub fn batched(&self) -> Result<[usize; 3]> {
        match self.shape[..] {
            [] => bail!("`x` has no axis, but [K], [M, K] or [..., M, K] is needed"),
            [columns] => Ok([1, 1, columns]),
            [ref batch @ .., rows, columns] => {
                Ok([batch.iter().copied().fold(1, usize::saturating_mul), rows, columns])
            }
        }
    }

    /// The type of `q`.
    pub fn codes_dtype(&self) -> DType {
        self.format().codes_dtype()
    }

    /// The type of `scale`.
    pub fn scales_dtype(&self) -> DType {
        self.format().scales_dtype(self.layout())
    }

    /// The shape of `q` in a file.
    pub fn codes_shape(&self) -> Result<Vec<usize>> {
        Ok(self.unbatched(self.format().codes_shape(self.batched()?).context("`x`")?))
    }

    /// The shape of `scale` in a file. Only scales in the linear layout keep their axes.
    pub fn scales_shape(&self) -> Result<Vec<usize>> {
        let shape @ [entries, rows, columns] = self.batched()?;
        let len = self.format().scales_len(self.layout(), shape)?;
        Ok(match self.format().block() {
            _ if self.format().is_static() || self.layout != LayoutName::Linear => vec![len],
            Some([height, width]) => {
                self.unbatched([entries, rows.div_ceil(height), columns.div_ceil(width)])
            }
            None => self.shape[..self.shape.len() - 1].into(),
        })
    }

    /// Undoes [`Self::batched`], by giving a shape the batch axes of the values again.
    fn unbatched(&self, [_, rows, columns]: [usize; 3]) -> Vec<usize> {
        match &self.shape[..] {
            [batch @ .., _, _] => [batch, &[rows, columns]].concat(),
            _ => vec![columns],
        }
    }
}
