//! A description of one call, from which come both its operands and its expected results.

use warpweld::{Algorithm, Element};
use warpweld_reference::{Storage, fp8, fused, sample};

use crate::harness::image::{Contents, Image, Place, Skew};

pub const EPS: f32 = 1e-5;
pub const TYPES: [Type; 3] = [Type::Bf16, Type::F16, Type::F32];

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub element: Type,
    pub shape: [usize; 2],
    pub algorithm: Algorithm,
    pub steps: Steps,
    pub data: Data,
    /// Of every operand, or of the one with this number.
    pub skew: (Skew, Option<usize>),
    pub dependent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Bf16,
    F16,
    F32,
}

#[derive(Clone, Copy, Debug)]
pub struct Steps {
    pub residual: Residual,
    pub norm: Norm,
    pub plain: Plain,
    pub fp8: Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    Off,
    InPlace,
    Apart,
    OnlyRead,
    OnlyWritten,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Norm {
    Off,
    Gamma,
    GammaBeta,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plain {
    Off,
    Apart,
    OverInput,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fp8 {
    Off,
    Encode(f32),
    Decode(f32),
    PerToken,
}

#[derive(Clone, Copy, Debug)]
pub enum Data {
    Seeded(u64),
    /// The bits of each element, by its index.
    Bits(fn(Type, Operand, usize) -> u32),
}

#[derive(Clone, Copy)]
pub enum Operand {
    Input { rank: usize },
    Residual,
    Gamma,
    Beta,
}

/// Where a call's tensors lie.
pub struct Places {
    pub input: Place,
    pub residual: Option<Place>,
    pub residual_out: Option<Place>,
    pub gamma: Option<Place>,
    pub beta: Option<Place>,
    pub output: Option<Place>,
    pub codes: Option<Place>,
    pub scale: Option<Place>,
}

impl Steps {
    pub const SUM: Self =
        Self { residual: Residual::Off, norm: Norm::Off, plain: Plain::Apart, fp8: Fp8::Off };
    pub const FUSED: Self = Self {
        residual: Residual::InPlace,
        norm: Norm::Gamma,
        plain: Plain::Apart,
        fp8: Fp8::PerToken,
    };

    /// Every combination that has an output.
    pub fn all() -> Vec<Self> {
        use Residual::{Apart, InPlace, OnlyRead, OnlyWritten};
        let mut all = Vec::new();
        for residual in [Residual::Off, InPlace, Apart, OnlyRead, OnlyWritten] {
            for norm in [Norm::Off, Norm::Gamma, Norm::GammaBeta] {
                for plain in [Plain::Off, Plain::Apart, Plain::OverInput] {
                    let scalings = [Fp8::Off, Fp8::Encode(37.0), Fp8::Decode(0.07), Fp8::PerToken];
                    all.extend(scalings.map(|fp8| Self { residual, norm, plain, fp8 }));
                }
            }
        }
        all.retain(|steps| {
            let stores_z = matches!(steps.residual, InPlace | Apart | OnlyWritten);
            steps.plain != Plain::Off
                || steps.fp8 != Fp8::Off
                || stores_z && steps.norm == Norm::Off
        });
        all
    }
}

impl Call {
    pub fn new(element: Type, shape: [usize; 2], algorithm: Algorithm, steps: Steps) -> Self {
        let data = Data::Seeded((shape[0] * 31 + shape[1]) as u64);
        Self { element, shape, algorithm, steps, data, skew: Default::default(), dependent: true }
    }

    pub fn with(self, data: Data) -> Self {
        Self { data, ..self }
    }

    pub fn message_bytes(&self) -> usize {
        let element_bytes = if self.element == Type::F32 { 4 } else { 2 };
        self.shape[0] * self.shape[1].next_multiple_of(8) * element_bytes
    }

    fn values<T: Storage>(&self, operand: Operand) -> Vec<T> {
        let [tokens, hidden] = self.shape;
        let (len, number) = match operand {
            Operand::Gamma => (hidden, 0),
            Operand::Beta => (hidden, 1),
            Operand::Residual => (tokens * hidden, 2),
            Operand::Input { rank } => (tokens * hidden, 3 + rank as u64),
        };
        match self.data {
            Data::Seeded(seed) => sample::activations(seed.wrapping_mul(128) + number, len),
            Data::Bits(bits) => {
                (0..len).map(|index| T::with_bits(bits(self.element, operand, index))).collect()
            }
        }
    }

    /// Adds one rank's tensors to an image, with what the reference makes of them.
    pub fn place<T: Element + Storage>(
        &self,
        image: &mut Image,
        label: &str,
        (rank, world): (usize, usize),
    ) -> Places {
        let (Steps { residual, norm, plain, fp8 }, [tokens, hidden]) = (self.steps, self.shape);
        let reads = matches!(residual, Residual::InPlace | Residual::Apart | Residual::OnlyRead);
        let old = reads.then(|| self.values::<T>(Operand::Residual));
        let gamma = (norm != Norm::Off).then(|| self.values::<T>(Operand::Gamma));
        let beta = (norm == Norm::GammaBeta).then(|| self.values::<T>(Operand::Beta));
        let inputs: Vec<Vec<T>> =
            (0..world).map(|rank| self.values(Operand::Input { rank })).collect();

        let sum = fused::sum(&inputs);
        let z = old.as_ref().map_or(sum.clone(), |old| fused::add_residual(&sum, old));
        let y = match &gamma {
            Some(gamma) if hidden > 0 => fused::rms_norm(&z, gamma, beta.as_deref(), EPS),
            _ => z.clone(),
        };
        let quantized = match fp8 {
            Fp8::Off => None,
            Fp8::Encode(scale) => Some((fp8::quantize(&y, scale), vec![scale])),
            Fp8::Decode(scale) => Some((fp8::quantize(&y, 1.0 / scale), vec![scale])),
            Fp8::PerToken => Some(fp8::quantize_per_token(&y, hidden.max(1))),
        };
        // A NaN with every bit set would be taken for filler.
        let [z, y] = [z, y].map(|all| {
            all.into_iter().map(|x| if x.is_nan() { T::nan() } else { x }).collect::<Vec<_>>()
        });

        let skew = |number| match self.skew {
            (_, Some(only)) if only != number => Skew::default(),
            (skew, _) => skew,
        };
        let name = |name| format!("`{name}` of {label}");
        let mut floats = |number, tensor, rows, before: Option<&[T]>, after: Option<&[T]>| {
            let is_nan = |bytes: &[u8]| bytemuck::pod_read_unaligned::<T>(bytes).is_nan();
            let contents = Contents { before, after, is_nan };
            image.place(name(tensor), [rows, hidden], skew(number), contents)
        };
        let over_input = (plain == Plain::OverInput).then_some(&y[..]);
        let input = floats(0, "input", tokens, Some(&inputs[rank]), over_input);
        let updated = (residual == Residual::InPlace).then_some(&z[..]);
        let mut places = Places {
            input,
            residual: old.map(|old| floats(1, "residual", tokens, Some(&old), updated)),
            residual_out: matches!(residual, Residual::Apart | Residual::OnlyWritten)
                .then(|| floats(2, "residual_out", tokens, None, Some(&z))),
            gamma: gamma.map(|gamma| floats(3, "gamma", 1, Some(&gamma), None)),
            beta: beta.map(|beta| floats(4, "beta", 1, Some(&beta), None)),
            output: match plain {
                Plain::Off => None,
                Plain::Apart => Some(floats(5, "output", tokens, None, Some(&y))),
                Plain::OverInput => Some(input),
            },
            codes: None,
            scale: None,
        };
        if let Some((codes, scales)) = quantized {
            let contents = Contents { before: None, after: Some(&codes), is_nan: |_| false };
            places.codes = Some(image.place(name("codes"), self.shape, skew(6), contents));
            let (len, before) =
                if fp8 == Fp8::PerToken { (tokens, None) } else { (1, Some(&scales[..])) };
            let contents = Contents { before, after: Some(&scales), is_nan: |_| false };
            places.scale = Some(image.place(name("scale"), [1, len], Skew::default(), contents));
        }
        places
    }
}
