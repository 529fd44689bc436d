//! The steps that a test call takes after the sum.

use warpweld::{Format, ScaleLayout};

use crate::quantize::{Case, PerTensorScale};

#[derive(Clone, Copy, Debug)]
pub struct Steps {
    pub residual: Residual,
    pub norm: Norm,
    pub plain: Plain,
    pub quant: Option<Quant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    Off,
    /// `add_residual`.
    InPlace,
    /// `add_residual_from` and `residual_out`.
    Apart,
    /// `add_residual_from` alone.
    OnlyRead,
    /// `residual_out` alone.
    OnlyWritten,
    /// `add_sharded_residual`. The other ranks' rows hold NaN.
    Sharded,
    /// A sharded residual that is gathered after the call.
    Gathered,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Norm {
    Off,
    Gamma,
    GammaBeta,
}

/// The steps beyond the residual and RMSNorm, in the combinations that models have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Further {
    Off,
    /// The sandwich norm, and `1 + w` in both norms.
    Gemma,
    /// A second branch, and a scale.
    FalconH1,
    /// A bias, LayerNorm if there is a norm, and `z` in `f32`.
    Gpt2,
}

impl Further {
    pub const ALL: [Self; 4] = [Self::Off, Self::Gemma, Self::FalconH1, Self::Gpt2];
    /// The factors of [`Self::FalconH1`]: of the sum, of the branch, and of both.
    pub const FACTORS: [f32; 3] = [0.3, -1.7, 0.22];
}

/// Where the unquantized output goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plain {
    Off,
    Apart,
    OverInput,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quant {
    pub format: Format,
    pub layout: ScaleLayout,
    pub scale: PerTensorScale,
    /// Whether group scales are UE8M0 bytes, or per-token scales have a minimum.
    pub restricted: bool,
}

impl Quant {
    pub const PER_TOKEN: Self = Self::new(Format::Fp8PerToken);
    pub const ALL: [Self; 14] = [
        Self::new(Format::Fp8).scaled(PerTensorScale::Encode(37.0)),
        Self::new(Format::Fp8).scaled(PerTensorScale::Decode(0.07)),
        Self::PER_TOKEN,
        Self::new(Format::Fp8PerGroup),
        Self::new(Format::Nvfp4).scaled(PerTensorScale::Encode(150.0)),
        Self::swizzled_nvfp4(),
        Self::new(Format::Nvfp4).laid_out(ScaleLayout::Tiles8x4),
        Self::new(Format::Fp8PerGroup).laid_out(ScaleLayout::ColumnMajor),
        Self { restricted: true, ..Self::new(Format::Fp8PerGroup).laid_out(ScaleLayout::Packed) },
        Self { restricted: true, ..Self::PER_TOKEN },
        Self::new(Format::Int8).scaled(PerTensorScale::Encode(9.0)),
        Self::new(Format::Int8PerToken),
        Self::new(Format::Mxfp4),
        Self::new(Format::Mxfp8).laid_out(ScaleLayout::Tiles128x4),
    ];

    pub const fn new(format: Format) -> Self {
        Self {
            format,
            layout: ScaleLayout::Linear,
            scale: PerTensorScale::Absent,
            restricted: false,
        }
    }

    pub const fn swizzled_nvfp4() -> Self {
        Self::new(Format::Nvfp4)
            .scaled(PerTensorScale::Decode(0.01))
            .laid_out(ScaleLayout::Tiles128x4)
    }

    pub const fn scaled(self, scale: PerTensorScale) -> Self {
        Self { scale, ..self }
    }

    const fn laid_out(self, layout: ScaleLayout) -> Self {
        Self { layout, ..self }
    }

    /// The standalone quantizer's call that must give the same bytes.
    pub fn case(self, [tokens, hidden]: [usize; 2]) -> Case {
        let Self { format, layout, scale, restricted } = self;
        let grouped = format == Format::Fp8PerGroup;
        let (in_bytes, min_scale) = (restricted && grouped, restricted && !grouped);
        Case { layout, scale, in_bytes, min_scale, ..Case::new(format, [1, tokens, hidden]) }
    }
}

impl Residual {
    pub fn is_sharded(self) -> bool {
        matches!(self, Self::Sharded | Self::Gathered)
    }
}

impl Steps {
    pub const SUM: Self =
        Self { residual: Residual::Off, norm: Norm::Off, plain: Plain::Apart, quant: None };
    pub const IN_PLACE: Self = Self { plain: Plain::OverInput, ..Self::SUM };
    pub const FUSED: Self = Self {
        residual: Residual::InPlace,
        norm: Norm::Gamma,
        plain: Plain::Apart,
        quant: Some(Quant::PER_TOKEN),
    };
    /// The steps of a typical prefill.
    pub const SHARDED: Self = Self {
        residual: Residual::Sharded,
        plain: Plain::Off,
        quant: Some(Quant::swizzled_nvfp4()),
        ..Self::FUSED
    };

    pub fn is_plain(self) -> bool {
        (self.residual, self.norm, self.quant) == (Residual::Off, Norm::Off, None)
    }

    /// Every combination of steps that has an output. The quantized formats are used in rotation.
    pub fn all() -> Vec<Self> {
        use Residual::{Apart, Gathered, InPlace, OnlyRead, OnlyWritten, Sharded};
        let mut formats = Quant::ALL.into_iter().cycle();
        let mut all = Vec::new();
        for residual in [Residual::Off, InPlace, Apart, OnlyRead, OnlyWritten, Sharded, Gathered] {
            for norm in [Norm::Off, Norm::Gamma, Norm::GammaBeta] {
                for plain in [Plain::Off, Plain::Apart, Plain::OverInput] {
                    all.extend([None, formats.next()].map(|quant| Self {
                        residual,
                        norm,
                        plain,
                        quant,
                    }));
                }
            }
        }
        all.retain(|steps| {
            let stores_z = !matches!(steps.residual, Residual::Off | OnlyRead);
            steps.plain != Plain::Off
                || steps.quant.is_some()
                || stores_z && steps.norm == Norm::Off
        });
        all
    }
}
