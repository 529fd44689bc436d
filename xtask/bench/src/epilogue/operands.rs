//! The tensors that all cases share, the calls on them, and what those should give.

use anyhow::{Error, Result};
use warpweld::{AllReduce, Buffer, Device, Experts, Group, Stream, bf16};
use warpweld_reference::fused::{self, Epilogue};
use warpweld_reference::{compare, moe, sample};

use super::case::{Case, Model, Work};

const EPS: f32 = 1e-6;
const FACTORS: [f32; 2] = [0.22, 1.3];

/// The host's copy of the inputs. Each tensor is a prefix of one of these, and all ranks have the same.
pub struct Values {
    x: Vec<bf16>,
    /// The residual, and also the branch and the shared expert.
    other: Vec<bf16>,
    /// The weights of the norms and of the experts, the biases, and the shared expert's gate.
    weights: Vec<bf16>,
    largest: usize,
}

/// One rank's tensors. Each input that a call reads has memory of its own.
pub struct Operands {
    x: Buffer<bf16>,
    shared: Buffer<bf16>,
    indices: Buffer<i32>,
    /// The weights of the experts, and the shared expert's gate.
    routing: [Buffer<f32>; 2],
    addend: Buffer<bf16>,
    steps: Steps,
}

/// The operands of the epilogue.
struct Steps {
    residual: Buffer<bf16>,
    residual_f32: Buffer<f32>,
    branch: Buffer<bf16>,
    vectors: [Buffer<bf16>; 3],
    gamma_f32: Buffer<f32>,
    z: Buffer<bf16>,
    z_f32: Buffer<f32>,
    y: Buffer<bf16>,
}

fn widened(values: &[bf16]) -> Vec<f32> {
    values.iter().map(|value| value.to_f32()).collect()
}

/// The row of each choice. A token's rows are far apart, as they are when sorted by expert.
fn indices(case: Case) -> Vec<i32> {
    let (tokens, top_k) = (case.shape[0], case.model().map_or(0, |model| model.top_k));
    (0..tokens * top_k).map(|choice| (choice % top_k * tokens + choice / top_k) as i32).collect()
}

impl Values {
    pub fn new(cases: &[Case]) -> Self {
        let most = |size: fn(&Case) -> usize| cases.iter().map(size).max().unwrap_or_default();
        let largest = most(|case| case.shape[0] * case.shape[1]);
        let inputs = most(|case| case.shape[0].max(indices(*case).len()) * case.shape[1]);
        let [x, other, weights] = [(1, inputs), (2, largest), (3, largest)]
            .map(|(seed, len)| sample::activations(seed, len));
        Self { x, other, weights, largest }
    }

    /// The most elements in a message.
    pub fn largest(&self) -> usize {
        self.largest
    }

    /// Returns the first token's output.
    pub fn expected(&self, case: Case) -> Vec<bf16> {
        let hidden = case.shape[1];
        let [vector, row] = [&self.weights, &self.other].map(|values| widened(&values[..hidden]));
        let mut steps = Epilogue {
            residual: Some(row.clone()),
            norm: Some((vector.clone(), EPS)),
            ..Epilogue::default()
        };
        let mut addend = self.x[..hidden].to_vec();
        match case.work {
            Work::Rms | Work::F32Weights => {}
            Work::Bias => steps.bias = Some(vector),
            Work::Gemma => steps.weight_bias = 1.0,
            Work::Sandwich => (steps.sandwich_norm, steps.weight_bias) = (Some((vector, EPS)), 1.0),
            Work::Scale => steps.scale = Some(FACTORS[0]),
            Work::Branches => steps.branch = Some((row, FACTORS[0], FACTORS[1])),
            Work::LayerNorm => steps.layer_norm = true,
            Work::BiasedLayerNorm => {
                (steps.bias, steps.beta, steps.layer_norm) =
                    (Some(vector.clone()), Some(vector), true);
            }
            Work::F32Residual => steps.f32_z = true,
            Work::Moe(model) | Work::MoeApart(model) => {
                addend = moe::finalize(&moe::Experts {
                    shape: [1, hidden],
                    outputs: &self.x,
                    indices: &indices(case)[..model.top_k],
                    weights: Some(&vector),
                    factor: model.factor,
                    shared: model.shared.then_some(&self.other),
                    gate: model.gated.then_some(&vector),
                });
            }
        }
        steps.apply(&fused::sum(vec![addend; case.ranks])).1
    }
}

impl Operands {
    pub fn new(device: &Device, values: &Values) -> Result<Self> {
        let Values { x, other, weights, largest } = values;
        let (vector, vector_f32) = (|| device.upload(weights), || device.upload(&widened(weights)));
        Ok(Self {
            x: device.upload(x)?,
            shared: device.upload(other)?,
            indices: device.zeros(*largest)?,
            routing: [vector_f32()?, vector_f32()?],
            addend: device.zeros(*largest)?,
            steps: Steps {
                residual: device.upload(other)?,
                residual_f32: device.upload(&widened(other))?,
                branch: device.upload(other)?,
                vectors: [vector()?, vector()?, vector()?],
                gamma_f32: vector_f32()?,
                z: device.zeros(*largest)?,
                z_f32: device.zeros(*largest)?,
                y: device.zeros(*largest)?,
            },
        })
    }

    /// Writes the case's indices, and overwrites the output that is checked.
    pub fn reset(&mut self, case: Case, stream: &Stream) -> Result<()> {
        self.indices.write_at(stream, 0, &indices(case))?;
        Ok(self.steps.y.write_at(stream, 0, &vec![bf16::NAN; case.shape[1]])?)
    }

    pub fn check(&self, expected: &[bf16], stream: &Stream) -> Result<()> {
        let found = self.steps.y.read_range(stream, 0..expected.len())?;
        compare::same_floats("y", &found, expected).map_err(Error::msg)
    }

    pub fn launch(
        &mut self,
        group: &mut Group,
        device: &Device,
        case: Case,
        stream: &Stream,
    ) -> Result<()> {
        let (shape @ [tokens, hidden], Self { x, shared, indices, routing, addend, steps }) =
            (case.shape, self);
        let Some(model @ Model { top_k, .. }) = case.model() else {
            return Ok(steps.add(group.all_reduce(x.view_prefix(shape)?), case)?.launch(stream)?);
        };
        let choices = [tokens, top_k];
        let mut experts =
            Experts::new(x.view_prefix([tokens * top_k, hidden])?, indices.view_prefix(choices)?)
                .weights(routing[0].view_prefix(choices)?)
                .factor(model.factor);
        if model.shared {
            experts = experts.shared(shared.view_prefix(shape)?);
        }
        if model.gated {
            experts = experts.shared_gate(routing[1].view_prefix([tokens])?);
        }
        if case.work == Work::Moe(model) {
            return Ok(steps.add(group.all_reduce_moe(experts), case)?.launch(stream)?);
        }
        device.moe_finalize(experts).output(addend.view_prefix_mut(shape)?).launch(stream)?;
        Ok(steps.add(group.all_reduce(addend.view_prefix(shape)?), case)?.launch(stream)?)
    }
}

impl Steps {
    fn add<'a, I>(
        &'a mut self,
        call: AllReduce<'a, bf16, I>,
        case: Case,
    ) -> Result<AllReduce<'a, bf16, I>> {
        let shape @ [_, hidden] = case.shape;
        let [gamma, bias, beta] =
            self.vectors.each_ref().map(|vector| vector.view_prefix([hidden]));
        let (gamma, bias, beta, branch) = (gamma?, bias?, beta?, self.branch.view_prefix(shape)?);
        let call = if case.work == Work::F32Residual {
            let call = call.add_residual_from_f32(self.residual_f32.view_prefix(shape)?);
            call.residual_out_f32(self.z_f32.view_prefix_mut(shape)?)
        } else {
            let call = call.add_residual_from(self.residual.view_prefix(shape)?);
            call.residual_out(self.z.view_prefix_mut(shape)?)
        };
        let call = match case.work {
            Work::Bias => call.bias(bias).rms_norm(gamma, EPS),
            Work::Gemma => call.rms_norm(gamma, EPS).weight_bias(1.0),
            Work::Sandwich => call.sandwich_norm(beta, EPS).rms_norm(gamma, EPS).weight_bias(1.0),
            Work::Scale => call.scale(FACTORS[0]).rms_norm(gamma, EPS),
            Work::Branches => call.add_branch(branch, FACTORS[0], FACTORS[1]).rms_norm(gamma, EPS),
            Work::LayerNorm => call.layer_norm(gamma, EPS),
            Work::BiasedLayerNorm => call.bias(bias).layer_norm(gamma, EPS).beta(beta),
            Work::F32Weights => call.rms_norm_f32(self.gamma_f32.view_prefix([hidden])?, EPS),
            _ => call.rms_norm(gamma, EPS),
        };
        Ok(call.output(self.y.view_prefix_mut(shape)?))
    }
}
