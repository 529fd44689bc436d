//! Runs the example on a GPU: `cargo run -p warpweld-cudarc`.

fn main() -> anyhow::Result<()> {
    warpweld_cudarc::run()?;
    println!("every replay of every rank's graph matches the reference bit for bit");
    Ok(())
}
