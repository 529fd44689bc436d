//! The steps that are fused with the all-reduce, and the shapes that they are timed at.

use std::fmt;

use warpweld::bf16;

pub const RANKS: [usize; 3] = [2, 4, 8];

/// What a call does. Each also adds a residual and stores a norm in bf16.
#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Rms,
    Bias,
    Gemma,
    Sandwich,
    Scale,
    Branches,
    LayerNorm,
    /// GPT-2's steps: a bias, and LayerNorm with its own bias.
    BiasedLayerNorm,
    F32Weights,
    F32Residual,
    Moe(Model),
    /// The finalize alone, and then the all-reduce.
    MoeApart(Model),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Model {
    name: &'static str,
    hidden: usize,
    pub top_k: usize,
    pub factor: f32,
    pub shared: bool,
    /// Whether the shared expert has a gate.
    pub gated: bool,
}

const QWEN3: Model =
    Model { name: "Qwen3-MoE", hidden: 4096, top_k: 8, factor: 1.0, shared: false, gated: false };
const MODELS: [Model; 4] = [
    QWEN3,
    Model { name: "Qwen3-Next", hidden: 2048, top_k: 10, shared: true, gated: true, ..QWEN3 },
    Model { name: "DeepSeek-V3", hidden: 7168, factor: 2.5, shared: true, ..QWEN3 },
    Model { name: "gpt-oss", hidden: 2880, top_k: 4, ..QWEN3 },
];

#[derive(Clone, Copy)]
pub struct Case {
    pub work: Work,
    pub ranks: usize,
    /// The tokens and the hidden size.
    pub shape: [usize; 2],
}

pub fn cases() -> Vec<Case> {
    use Work::*;
    let shapes = [
        (2, [1, 4096]),
        (2, [32, 5120]),
        (4, [8, 2880]),
        (4, [16, 14_336]),
        (8, [1, 7168]),
        (8, [8, 1536]),
    ];
    let works = [
        Bias,
        Gemma,
        Sandwich,
        Scale,
        Branches,
        LayerNorm,
        BiasedLayerNorm,
        F32Weights,
        F32Residual,
    ];
    let mut cases = Vec::new();
    for (ranks, shape) in shapes {
        cases.extend(works.map(|work| Case { work, ranks, shape }));
    }
    for ranks in RANKS {
        for tokens in [1, 4, 64 / ranks] {
            let case = |model| Case { work: Moe(model), ranks, shape: [tokens, model.hidden] };
            cases.extend(MODELS.map(case));
        }
    }
    cases
}

impl Case {
    pub fn family(self) -> &'static str {
        if self.model().is_some() { "moe-finalize" } else { "fused-epilogue" }
    }

    pub fn model(self) -> Option<Model> {
        match self.work {
            Work::Moe(model) | Work::MoeApart(model) => Some(model),
            _ => None,
        }
    }

    /// The name and the work of the call that this one is compared with.
    pub fn peer(self) -> (&'static str, Work) {
        match self.model() {
            Some(model) => ("warpweld's two kernels", Work::MoeApart(model)),
            None => ("warpweld with RMSNorm", Work::Rms),
        }
    }

    /// The bytes that all ranks together must read and write of their own matrices.
    pub fn least_bytes(self) -> usize {
        let inputs = match self.work {
            Work::Moe(model) => model.top_k + usize::from(model.shared),
            Work::Branches => 2,
            _ => 1,
        };
        let residual =
            if self.work == Work::F32Residual { size_of::<f32>() } else { size_of::<bf16>() };
        self.ranks
            * self.shape[0]
            * self.shape[1]
            * ((inputs + 1) * size_of::<bf16>() + 2 * residual)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.work {
            Work::Rms => "rms",
            Work::Bias => "bias",
            Work::Gemma => "gemma",
            Work::Sandwich => "sandwich",
            Work::Scale => "scale",
            Work::Branches => "two branches",
            Work::LayerNorm => "layer-norm",
            Work::BiasedLayerNorm => "layer-norm with biases",
            Work::F32Weights => "f32 weights",
            Work::F32Residual => "f32 residual",
            Work::Moe(Model { name, top_k, .. }) | Work::MoeApart(Model { name, top_k, .. }) => {
                &format!("{name}, top {top_k}")
            }
        };
        let [tokens, hidden] = self.shape;
        write!(formatter, "{name}, {} ranks, {tokens} x {hidden} bf16", self.ranks)
    }
}
