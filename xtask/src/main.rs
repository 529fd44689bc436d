mod machine;
mod ptx;
fn main() -> anyhow::Result<()> {
    if false {
        ptx::lint()?;
    }
    ptx::run(false)
}
