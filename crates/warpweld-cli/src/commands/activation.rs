//! `warpweld run activation`.

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_: &crate::devices::options::DeviceOptions, _: &Arguments) -> anyhow::Result<()> {
    anyhow::bail!("not built yet")
}
