//! Runs the benchmark's families that call the Python package, and adds their rows to its file.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::checkout::workspace;
use crate::process::run;
use crate::python::Python;
use crate::tools::CAUSAL_CONV1D;

/// Each family, with its script in xtask/bench.
const FAMILIES: [(&str, &str); 2] = [("python-call", "python_call.py"), ("model", "model.py")];

/// Runs the families that a filter names, or all. One that fails keeps its rows, and stops no other.
pub fn measure(filters: &[String], peers: &Path, json: Option<&Path>) -> Result<()> {
    let names = |family: &str, text: &String| family.contains(text) || text.starts_with(family);
    let mut wanted = FAMILIES.to_vec();
    wanted.retain(|(family, _)| filters.is_empty() || filters.iter().any(|it| names(family, it)));
    if wanted.is_empty() {
        return Ok(());
    }
    let wheel = match Python::with(&["maturin", "pip", "triton"]) {
        Ok(python) => python.install_wheel("release")?,
        Err(why) if filters.is_empty() => {
            eprintln!("the families of the Python package are left out: {why}");
            return Ok(());
        }
        Err(why) => return Err(why),
    };
    let script = |name: &str| {
        let mut python = wheel.command(&[])?;
        python.arg(workspace().join("xtask/bench").join(name));
        anyhow::Ok(python)
    };
    if let Err(why) = run(script("build_causal_conv1d.py")?.arg(CAUSAL_CONV1D).arg(peers)) {
        eprintln!("causal_conv1d is left out: {why:#}");
    }
    let (folder, mut outcome) = (tempfile::tempdir()?, Ok(()));
    for (family, name) in wanted {
        let rows = folder.path().join(family);
        let own_filters = filters.iter().filter(|text| names(family, text));
        outcome =
            outcome.and(run(script(name)?.arg(peers).arg("--json").arg(&rows).args(own_filters)));
        if let Some(json) = json.filter(|_| rows.exists()) {
            add_rows(&rows, json)
                .with_context(|| format!("cannot add rows to {}", json.display()))?;
        }
    }
    outcome
}

fn add_rows(from: &Path, to: &Path) -> Result<()> {
    let read = |file| anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(file)?)?);
    let (mut new, mut report) = (read(from)?, read(to)?);
    let both = report["rows"].as_array_mut().zip(new["rows"].as_array_mut());
    both.map(|(rows, new)| rows.append(new)).context("a file has no rows")?;
    Ok(fs::write(to, format!("{report:#}\n"))?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn rows_are_added_and_the_rest_is_kept() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
        fs::write(&to, json!({"commit": "c", "gpu": "ours", "rows": [1]}).to_string())?;
        fs::write(&from, json!({"gpu": "theirs", "rows": [2, 3]}).to_string())?;
        add_rows(&from, &to)?;
        fs::write(&from, "{}")?;
        assert!(add_rows(&from, &to).is_err());
        let report: Value = serde_json::from_slice(&fs::read(to)?)?;
        assert_eq!(report, json!({"commit": "c", "gpu": "ours", "rows": [1, 2, 3]}));
        Ok(())
    }
}
