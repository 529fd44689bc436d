//! Every call of the warpweld group.
//!
//! The matrix products run on the CPU here, so each call copies its input to the device and its
//! output back. An engine would lend its own tensors with `View::from_raw`, and not wait.

use anyhow::{Context, Error, Result, ensure};
use warpweld::{Bootstrap, Buffer, Device, Group, GroupOptions, Stream};

use crate::config::Config;

/// The most tokens in one call. A longer prompt is prefilled in chunks.
pub const MAX_TOKENS: usize = 16;

/// One rank's group, and all its device memory.
pub struct Collectives {
    group: Group,
    stream: Stream,
    hidden: usize,
    eps: f32,
    /// `[norms, hidden]`: the weights of every norm, in the order of their use.
    gammas: Buffer<f32>,
    /// The partial sum, the residual and the normalized output are each `[MAX_TOKENS, hidden]`.
    /// The residual never leaves the device.
    partial: Buffer<f32>,
    residual: Buffer<f32>,
    normed: Buffer<f32>,
    /// This rank's best logit with its token, and those of all ranks.
    candidate: Buffer<[u32; 2]>,
    candidates: Buffer<[u32; 2]>,
}

impl Collectives {
    /// All ranks call this together. Nothing is allocated or freed afterwards: `cuMemFree` can wait for
    /// the whole GPU, where another rank's kernel may be waiting for this rank.
    pub fn join(
        device: &Device,
        bootstrap: &dyn Bootstrap,
        gammas: &[f32],
        config: &Config,
    ) -> Result<Self> {
        let hidden = config.hidden;
        Ok(Self {
            hidden,
            eps: config.norm_eps,
            stream: device.stream()?,
            gammas: device.upload(gammas)?,
            partial: device.zeros(MAX_TOKENS * hidden)?,
            residual: device.zeros(MAX_TOKENS * hidden)?,
            normed: device.zeros(MAX_TOKENS * hidden)?,
            candidate: device.zeros(1)?,
            candidates: device.zeros(bootstrap.size())?,
            // The group is made last. That waits for all ranks, so none launches while another allocates.
            group: Group::new(device, bootstrap, &GroupOptions::new::<f32>(MAX_TOKENS, hidden))?,
        })
    }

    /// Adds the sum of the ranks' `partial`, which is `[tokens, hidden]`, to the residual, and returns
    /// the residual normalized by the model's norm number `norm`. At norm 0 the sum starts a new residual.
    pub fn all_reduce_norm(&mut self, partial: &[f32], norm: usize) -> Result<Vec<f32>> {
        let (hidden, shape) = (self.hidden, [partial.len() / self.hidden, self.hidden]);
        self.partial.write_at(&self.stream, 0, partial)?;

        let input = self.partial.view_prefix(shape)?;
        let residual = self.residual.view_prefix_mut(shape)?;
        let output = self.normed.view_prefix_mut(shape)?;
        let gammas = self.gammas.view([self.gammas.len()])?;
        let gamma = gammas.narrow(0, norm * hidden..(norm + 1) * hidden)?;

        let sum = self.group.all_reduce(input);
        let sum = if norm == 0 { sum.residual_out(residual) } else { sum.add_residual(residual) };
        sum.rms_norm(gamma, self.eps).output(output).launch(&self.stream)?;
        self.group.synchronize(&self.stream)?;
        Ok(self.normed.read_range(&self.stream, 0..partial.len())?)
    }

    /// Gathers each rank's best token, and returns the one with the highest logit.
    /// A tie goes to the lower rank.
    pub fn best_token(&mut self, logit: f32, token: u32) -> Result<u32> {
        self.candidate.write(&self.stream, &[[logit.to_bits(), token]])?;
        let all = self.candidates.view_mut([self.group.size(), 1])?;
        self.group.all_gather(self.candidate.view([1, 1])?, all).launch(&self.stream)?;
        self.group.synchronize(&self.stream)?;

        let all = self.candidates.read(&self.stream)?.into_iter();
        let all = all.map(|[logit, token]| (f32::from_bits(logit), token));
        let best = all.reduce(|best, next| if next.0 > best.0 { next } else { best });
        let (logit, token) = best.context("the group has no ranks")?;
        ensure!(logit.is_finite(), "the best logit is {logit}, so the weights are damaged");
        Ok(token)
    }

    /// Frees everything, once no rank has a kernel left to launch.
    pub fn leave(self, bootstrap: &dyn Bootstrap) -> Result<()> {
        bootstrap.all_gather(&[0]).map(drop).map_err(Error::from_boxed)
    }
}
