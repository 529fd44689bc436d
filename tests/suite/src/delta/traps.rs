//! Tests the inputs that are hard for a chunked kernel, for 16 bits, or for the gates.

use anyhow::{Context, Error, Result, ensure};
use warpweld::DType;
use warpweld_reference::compare;

use super::call::{Case, LAYOUTS, Setup, case, case_of, ungated};
use crate::decode::pool::same;
use crate::harness::{Machine, Test};
use crate::ssd::operands::bound;
use crate::ssd::support::device;

const KEYS: usize = 64;
const VALUES: usize = 16;

pub fn tests() -> Vec<Test> {
    vec![
        Test::on_each_target("delta/traps/parallel_keys", parallel_keys),
        Test::on_each_target("delta/traps/decays", decays),
        Test::on_each_target("delta/traps/no_update", no_update),
        Test::on_each_target("delta/traps/lengths", lengths),
        Test::on_each_target("delta/traps/range", range),
        Test::on_each_target("delta/traps/non_finite", non_finite),
        Test::on_each_target("delta/traps/divergence", divergence),
        Test::alone("delta/traps/reflections", reflections),
        Test::alone("delta/traps/long_f32", long_f32),
    ]
}

/// One sequence whose gates are given.
fn plain(machine: Machine, tokens: usize) -> Case {
    case_of::<f32>(machine.seed, ungated(KEYS, VALUES), &[tokens])
}

/// A prefill in each 16-bit type and a decode step, all on `f32` states.
fn modes(case: &Case) -> [Setup; 3] {
    let setup = |decodes, activations, layout| Setup {
        layout,
        ..Setup::new(Case { decodes, ..case.clone() }, activations, DType::F32)
    };
    [
        setup(false, DType::Bf16, LAYOUTS[0]),
        setup(false, DType::F16, LAYOUTS[1]),
        setup(true, DType::F16, LAYOUTS[0]),
    ]
}

fn checked(machine: Machine, name: &str, case: &Case) -> Result<()> {
    let device = device(machine)?;
    let check = |setup: &Setup| {
        setup.checked(&device).with_context(|| format!("{name}: {}", setup.about()))
    };
    modes(case).iter().try_for_each(|setup| check(setup).map(drop))
}

/// Such keys make a chunk's triangular system ill-conditioned. With a `beta` of 2 an update is a reflection,
/// which never forgets the rounding of an operand.
fn parallel_keys(machine: Machine) -> Result<()> {
    for (noise, beta) in [(0.0, 1.0), (0.05, 0.99), (0.0, 2.0), (0.05, 1.98)] {
        let mut case = plain(machine, 100);
        let (tokens, first) = (&mut case.tokens, KEYS);
        for at in first..tokens.k.len() {
            let key = tokens.k[at % KEYS] + noise * tokens.k[at];
            (tokens.q[at], tokens.k[at]) = (tokens.q[at] - tokens.k[at] + key, key);
        }
        tokens.g.fill(0.0);
        tokens.beta.fill(beta);
        checked(machine, &format!("noise {noise}, beta {beta}"), &case)?;
    }
    Ok(())
}

fn decays(machine: Machine) -> Result<()> {
    for (g, every) in
        [(0.0, 1), (-200.0, 1), (-3e38, 9), (f32::NEG_INFINITY, 1), (f32::NEG_INFINITY, 23)]
    {
        let mut case = plain(machine, 70);
        case.tokens.g.iter_mut().step_by(every).for_each(|it| *it = g);
        checked(machine, &format!("g of {g} every {every} tokens"), &case)?;
    }
    // Softplus gives 0 for some tokens, and passes a large number through for others.
    let mut case = case::<f32>(machine.seed, [1, 2, KEYS, VALUES], &[70]);
    case.layer.a_log = Some(vec![f32::INFINITY, -6.0]);
    case.tokens.g[10..14].fill(-200.0);
    case.tokens.g[20..24].fill(100.0);
    case.tokens.beta[30..34].copy_from_slice(&[-200.0, 200.0, f32::NEG_INFINITY, f32::INFINITY]);
    checked(machine, "extreme inputs of the gates", &case)
}

/// A zero key and a `beta` of zero leave the state alone.
fn no_update(machine: Machine) -> Result<()> {
    let mut case = plain(machine, 70);
    case.tokens.k[..5 * KEYS].fill(0.0);
    case.tokens.q[8 * KEYS..9 * KEYS].fill(0.0);
    case.tokens.beta[60..66].fill(0.0);
    checked(machine, "some tokens", &case)?;
    case.tokens.g.fill(0.0);
    case.tokens.beta[5..].fill(0.0);
    for setup in modes(&case) {
        same(&setup.about(), &setup.checked(&device(machine)?)?.pool, &case.pool)?;
    }
    Ok(())
}

fn lengths(machine: Machine) -> Result<()> {
    let lengths = [0, 1, 63, 0, 64, 65, 0];
    checked(machine, "around a chunk", &case::<f32>(machine.seed, [1, 1, KEYS, VALUES], &lengths))?;
    checked(machine, "no tokens", &case::<f32>(machine.seed, [1, 1, KEYS, VALUES], &[0, 0]))
}

/// The inputs and the outputs fit f16, but the states, the updates or the products of keys do not.
fn range(machine: Machine) -> Result<()> {
    // The powers of two that multiply the keys and the queries, the values, `beta`, the pool and the output.
    for (name, powers) in [
        ("tiny updates", [0, -12, -13, -25, 20]),
        ("a huge state", [0, 14, 0, 24, -12]),
        ("long keys", [12, 0, 0, 0, 0]),
        ("short keys", [-12, 0, 0, 0, 0]),
    ] {
        let (mut case, [keys, values, beta, pool, scale]) =
            (plain(machine, 70), powers.map(|it| 2f32.powi(it)));
        let Case { tokens, pool: states, .. } = &mut case;
        let scaled = [
            (&mut tokens.q, keys),
            (&mut tokens.k, keys),
            (&mut tokens.v, values),
            (&mut tokens.beta, beta),
            (states, pool),
        ];
        for (all, factor) in scaled {
            all.iter_mut().for_each(|it| *it *= factor);
        }
        case.layer.scale = Some(scale);
        checked(machine, name, &case)?;
    }
    Ok(())
}

/// What is not finite reaches no earlier token and no other sequence, and leaves no plausible output.
fn non_finite(machine: Machine) -> Result<()> {
    const BAD: usize = 40;
    type Spoil = fn(&mut Case);
    let flaws: [(&str, Spoil); 6] = [
        ("v", |it| it.tokens.v[BAD * VALUES..][..VALUES].fill(f32::NAN)),
        ("k", |it| it.tokens.k[BAD * KEYS + 3] = f32::INFINITY),
        ("the norm of k", |it| it.tokens.k[BAD * KEYS + 3] = 2e19),
        ("g", |it| it.tokens.g[BAD] = f32::NAN),
        ("beta", |it| it.tokens.beta[BAD] = f32::NAN),
        ("q", |it| it.tokens.q[BAD * KEYS] = f32::NAN),
    ];
    let (device, good) =
        (device(machine)?, case::<f32>(machine.seed, [1, 1, KEYS, VALUES], &[48, 3]));
    for setup in modes(&good) {
        let (clean, len) = (setup.checked(&device)?, good.state_len());
        let before = Vec::from_iter(clean.y[..BAD * VALUES].iter().map(|&it| f64::from(it)));
        for (name, spoil) in flaws {
            let (mut bad, about) = (setup.clone(), format!("{name}: {}", setup.about()));
            spoil(&mut bad.case);
            let found = bad.run(&device)?;
            compare::near(&about, &found.y[..BAD * VALUES], &before, bound(setup.activations))
                .map_err(Error::msg)?;
            same(&about, &found.y[48 * VALUES..], &clean.y[48 * VALUES..])?;
            same(&about, &found.pool[len..], &clean.pool[len..])?;
            // A query reaches only its own output.
            let end = if name == "q" { BAD + 1 } else { 48 };
            let mut outputs = found.y[..48 * VALUES].iter().enumerate();
            ensure!(
                outputs.all(|(at, it)| it.is_finite() != (BAD..end).contains(&(at / VALUES))),
                "{about}"
            );
            ensure!(found.pool[..len].iter().all(|it| it.is_finite() == (name == "q")), "{about}");
        }
    }
    Ok(())
}

/// Finite inputs make the state grow. Where it overflows, that reaches no earlier token.
fn divergence(machine: Machine) -> Result<()> {
    const BAD: usize = 41;
    let mut case = plain(machine, 64);
    (case.tokens.g[10], case.tokens.g[30]) = (7.0, -7.0);
    checked(machine, "a state that grows and shrinks", &case)?;
    let (device, good) = (device(machine)?, plain(machine, 64));
    for setup in &modes(&good)[..2] {
        let clean = setup.checked(&device)?.y;
        let before = Vec::from_iter(clean[..(BAD - 1) * VALUES].iter().map(|&it| f64::from(it)));
        let mut bad = [setup.clone(), setup.clone()];
        bad[0].case.tokens.g[BAD - 1..=BAD].fill(50.0);
        bad[1].case.tokens.beta[BAD - 1..=BAD].fill(1e30);
        for (name, bad) in ["g", "beta"].into_iter().zip(bad) {
            let (about, y) = (format!("{name}: {}", bad.about()), bad.run(&device)?.y);
            compare::near(&about, &y[..before.len()], &before, bound(bad.activations))
                .map_err(Error::msg)?;
            ensure!(y[BAD * VALUES..].iter().all(|it| !it.is_finite()), "{about}");
        }
    }
    Ok(())
}

/// Without any decay, errors would add up over the chunks even if the keys are unrelated. Each `beta` up to 2 stays
/// within the bounds, on either side of where the prefill changes its method.
fn reflections(machine: Machine) -> Result<()> {
    for beta in machine.scale(vec![1.8, 2.0], vec![0.8, 1.2, 1.7, 1.8, 1.9, 2.0]) {
        let mut case = plain(machine, machine.scale(768, 8000));
        case.tokens.g.fill(0.0);
        case.tokens.beta.fill(beta);
        Setup::new(case, DType::Bf16, DType::F32)
            .checked(&device(machine)?)
            .with_context(|| format!("beta {beta}"))?;
    }
    Ok(())
}

/// The errors of a slow decay do not add up over a long prompt.
fn long_f32(machine: Machine) -> Result<()> {
    let mut case = case::<f32>(machine.seed, [1, 1, KEYS, 8], &[machine.scale(600, 4000)]);
    (case.layer.a_log, case.layer.beta_scale) = (Some(vec![-4.0]), Some(0.01));
    Setup::new(case, DType::F32, DType::F32).checked(&device(machine)?).map(drop)
}
