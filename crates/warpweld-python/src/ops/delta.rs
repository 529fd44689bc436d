//! The operators `delta_rule` and `delta_rule_step`.

use pyo3::prelude::*;
use warpweld::StateLayout;
use warpweld::untyped::DeltaRuleArgs;

use super::recurrent::launch_recurrence;
use super::sequences::{IN_PLACE, Sequences, StateScales};
use crate::operator::{self, Call, arguments, choose};
use crate::tensor::{Input, Operand, Output};

pub(super) const LAYOUTS: &[(&str, StateLayout)] =
    &[("k_by_v", StateLayout::KByV), ("v_by_k", StateLayout::VByK)];

arguments! {
    struct DeltaRule<'a> {
        q: Input<'a>,
        k: Input<'a>,
        v: Input<'a>,
        g: Input<'a>,
        beta: Input<'a>,
        out: Output<'a>,
        a_log: Option<Input<'a>>,
        dt_bias: Option<Input<'a>>,
        beta_sigmoid: Option<bool>,
        beta_scale: Option<f32>,
        l2_norm: Option<bool>,
        scale: Option<f32>,
        sequences: Sequences<'a>,
        scales: StateScales<'a>,
        state_ring: Option<Output<'a>>,
        layout: Option<&'a str>,
        split: Option<bool>,
        dependent_launch: Option<bool>,
    }
}

fn delta_rule<'a, const DECODES: bool>(call: &mut Call<'_>, given: DeltaRule<'a>) -> PyResult<()> {
    let tokens = given.v.0.token_axes(&["heads", "V"])?;
    let by_token = |tensor: Input<'a>| tensor.0.joined(tokens).map(Operand::get);
    let [q, k, v, g, beta] = [given.q, given.k, given.v, given.g, given.beta].map(by_token);
    let new = if DECODES { DeltaRuleArgs::step } else { DeltaRuleArgs::new };
    let mut args = new(q?, k?, v?, g?, beta?, given.out.0.joined(tokens)?.get_mut());
    [args.a_log, args.dt_bias] = [given.a_log, given.dt_bias].map(|vector| vector.map(Input::get));
    args.beta_sigmoid = given.beta_sigmoid == Some(true);
    args.beta_scale = given.beta_scale.unwrap_or(args.beta_scale);
    (args.l2_norm, args.scale) = (given.l2_norm == Some(true), given.scale);
    args.layout = given.layout.map(|name| choose("layout", name, LAYOUTS)).transpose()?;
    launch_recurrence!(call, args, given.scales, tokens, takes_scratch: !DECODES)
}

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    operator::register!(module, "delta_rule", DeltaRule, delta_rule::<false>, IN_PLACE)?;
    operator::register!(module, "delta_rule_step", DeltaRule, delta_rule::<true>, IN_PLACE)
}
