//! Runs the Mamba-2 scan on a prompt, and then decodes one more token from the state that the scan left.

mod common;

use warpweld::{PByN, bf16};

const PROMPT: usize = 100;

fn main() -> warpweld::Result<()> {
    let device = common::devices(1)?.remove(0);
    let (tokens, [heads, p, groups, n]) = (PROMPT + 1, [2, 16, 1, 16]);
    let filled = |value: f32, len| device.upload(&vec![bf16::from_f32(value); len]);
    let (x, bc) = (filled(1.0, tokens * heads * p)?, filled(0.5, tokens * groups * n)?);
    let (dt, a) = (filled(0.125, tokens * heads)?, device.upload(&[-0.1f32, -1.0])?);
    let mut y = device.zeros::<bf16>(x.len())?;
    let mut states = device.zeros::<f32>(heads * p * n)?;
    let stream = device.stream()?;

    for span in [0..PROMPT, PROMPT..tokens] {
        let x = x.view([tokens, heads, p])?.narrow(0, span.clone())?;
        let dt = dt.view([tokens, heads])?.narrow(0, span.clone())?;
        let bc = bc.view([tokens, groups, n])?.narrow(0, span.clone())?;
        let y = y.view_mut([tokens, heads, p])?.narrow(0, span.clone())?;
        let call = match span.len() {
            1 => device.decode_step(x, dt, a.view([heads])?, bc, bc, y),
            _ => device.scan(x, dt, a.view([heads])?, bc, bc, y),
        };
        call.state_pool(PByN(states.view_mut([1, heads, p, n])?)).launch(&stream)?;
    }

    // With constant inputs, the recurrence is a geometric series.
    let last = y.read(&stream)?.split_off(PROMPT * heads * p);
    for (head, a) in a.read(&stream)?.into_iter().enumerate() {
        let decay = (a * 0.125).exp();
        let expected =
            n as f32 * 0.5 * 0.5 * 0.125 * (1.0 - decay.powi(tokens as i32)) / (1.0 - decay);
        let found = last[head * p].to_f32();
        println!("head {head}, token {tokens}: {found}, where the series gives {expected:.3}");
        assert!((found / expected - 1.0).abs() < 1e-2);
    }
    Ok(())
}
