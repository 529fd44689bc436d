//! A quantized tensor as a file holds it. `docs/cli.md` describes that format.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use warpweld::{DType, Format, ScaleLayout};

use super::input::Input;
use super::tensor::without_ones;
use super::value::Value;

/// The versions of the file format, all of which this release reads. A file has the first that can describe
/// it, so an older release opens what it understands and refuses the rest.
const VERSIONS: [&str; 2] = ["1", "2"];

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

/// Which values share one of NVFP4's global scales.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scope {
    Tensor,
    /// A matrix of the batch, such as one expert's.
    #[value(alias = "expert")]
    Entry,
    #[value(alias = "token")]
    Row,
}

/// What a file says about its quantized tensor.
pub struct QuantizedSpec {
    pub format: FormatName,
    pub layout: LayoutName,
    /// The shape of the values before they were quantized.
    pub shape: Vec<usize>,
    /// The length of a row of codes in elements, if it is padded.
    pub padded_columns: Option<usize>,
    pub scope: Scope,
}

fn elements(shape: &[usize]) -> usize {
    shape.iter().copied().fold(1, usize::saturating_mul)
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

/// A shape as entries, rows and columns. All axes before the last two count as entries.
pub fn batched(shape: &[usize]) -> Result<[usize; 3]> {
    match *shape {
        [] => bail!("`x` has no axis, but [K], [M, K] or [..., M, K] is needed"),
        [columns] => Ok([1, 1, columns]),
        [ref batch @ .., rows, columns] => Ok([elements(batch), rows, columns]),
    }
}

impl QuantizedSpec {
    /// Describes a tensor that has no padded rows, and at most one global scale.
    pub fn new(format: FormatName, layout: LayoutName, shape: &[usize]) -> Self {
        Self { format, layout, shape: shape.into(), padded_columns: None, scope: Scope::Tensor }
    }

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
        let format = required("format")?;
        let version = input.metadata("version").unwrap_or(VERSIONS[0]);
        ensure!(
            VERSIONS.contains(&version),
            "the input has version {version}, but this release reads only {}",
            VERSIONS.join(" and ")
        );
        let mut spec = Self::new(
            FormatName::from_str(format.trim(), true).map_err(unknown("format"))?,
            LayoutName::from_str(required("layout")?.trim(), true).map_err(unknown("layout"))?,
            &serde_json::from_str::<Vec<_>>(required("shape")?)
                .context("the metadata's `shape` is not a list of lengths")?,
        );
        if let Some(columns) = input.parameter("padded_columns", "a length", Value::count)? {
            spec.pad(columns).context("`padded_columns`")?;
        }
        Ok(spec)
    }

    /// Pads the rows to `columns` elements, which must be whole blocks.
    pub fn pad(&mut self, columns: usize) -> Result<()> {
        let ([.., values], format) = (self.batched()?, name(self.format));
        let [_, width] =
            self.format().block().with_context(|| format!("{format} has no blocks"))?;
        ensure!(
            columns >= values && columns.is_multiple_of(width) && (values > 0 || columns == 0),
            "rows of {values} cannot be padded to {columns}; {format} has blocks of {width}"
        );
        self.padded_columns = (columns > values).then_some(columns);
        Ok(())
    }

    /// Reads NVFP4's global scales, whose number sets the scope.
    pub fn read_global_scales(&mut self, input: &Input) -> Result<Option<Vec<f32>>> {
        let Some(scales) = input.scales("global_scale")? else { return Ok(None) };
        let (one_axis, tensor) = ([scales.len()], input.tensor("global_scale"));
        let found = tensor.map_or(&one_axis[..], |tensor| tensor.shape);
        let scopes = [Scope::Tensor, Scope::Entry, Scope::Row];
        let shapes = scopes.map(|scope| self.global_scales_shape(scope));
        let fits = |shape: &Vec<usize>| match &without_ones(found)[..] {
            &[len] => len == elements(shape),
            axes => axes == without_ones(shape),
        };
        let [tensor, entry, row] = &shapes;
        self.scope = scopes[shapes.iter().position(fits).with_context(|| {
            format!(
                "`global_scale` has shape {found:?}, but needs {tensor:?} for the tensor, {entry:?} \
                 for each entry of the batch, or {row:?} for each row"
            )
        })?];
        Ok(Some(scales))
    }

    /// The shape of `global_scale` in a file, if it has this scope.
    pub fn global_scales_shape(&self, scope: Scope) -> Vec<usize> {
        let axes = match scope {
            Scope::Tensor => 0,
            Scope::Entry => self.shape.len().saturating_sub(2),
            Scope::Row => self.shape.len().saturating_sub(1),
        };
        if axes == 0 { vec![1] } else { self.shape[..axes].into() }
    }

    /// The number of global scales, which is 1 in a format other than NVFP4.
    pub fn global_scales_len(&self) -> usize {
        elements(&self.global_scales_shape(self.scope))
    }

    /// The first version of the file format that can describe the tensor.
    fn version(&self) -> &'static str {
        let (format, columns) = (self.format(), self.shape.last().copied().unwrap_or_default());
        let ends_in_block = format.block().is_some_and(|[_, width]| !columns.is_multiple_of(width));
        let is_new = ends_in_block && !format.is_grouped()
            || self.padded_columns.is_some()
            || self.global_scales_len() != 1;
        VERSIONS[usize::from(is_new)]
    }

    /// The metadata of a file that holds such a tensor.
    pub fn metadata(&self) -> HashMap<String, String> {
        let padded = self.padded_columns.map(|columns| ("padded_columns", columns.to_string()));
        let entries = [
            ("operation", "quantize".into()),
            ("version", self.version().into()),
            ("format", name(self.format)),
            ("layout", name(self.layout)),
            ("shape", format!("{:?}", self.shape)),
        ];
        entries.into_iter().chain(padded).map(|(key, value)| (key.into(), value)).collect()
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

    /// The shape as entries, rows and columns.
    pub fn batched(&self) -> Result<[usize; 3]> {
        batched(&self.shape)
    }

    /// [`Self::batched`], with the padding of each row. The codes and the scales are those of this shape.
    pub fn padded(&self) -> Result<[usize; 3]> {
        let [entries, rows, columns] = self.batched()?;
        Ok([entries, rows, self.padded_columns.unwrap_or(columns)])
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
        Ok(self.unbatched(self.format().codes_shape(self.padded()?)?))
    }

    /// The shape of `scale` in a file. Only scales in the linear layout keep their axes.
    pub fn scales_shape(&self) -> Result<Vec<usize>> {
        let shape @ [entries, rows, columns] = self.padded()?;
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
