//! `cargo xtask bench --compare`: what each family has gained or lost between two runs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Prints a line for each family. Both runs must come from one kind of GPU.
pub fn print(before: &Path, after: &Path) -> Result<()> {
    let read = |json: &Path| {
        let parse = || anyhow::Ok(serde_json::from_slice(&std::fs::read(json)?)?);
        parse().with_context(|| format!("cannot read the rows in {}", json.display()))
    };
    lines(&read(before)?, &read(after)?).map(|lines| println!("{}", lines.join("\n")))
}

/// Returns warpweld's time for each family and case.
fn times(report: &Value) -> Option<BTreeMap<(&str, &str), f64>> {
    let rows = report["rows"].as_array()?.iter();
    rows.map(|row| {
        Some(((row["family"].as_str()?, row["case"].as_str()?), row["ours_us"].as_f64()?))
    })
    .collect()
}

fn lines(before: &Value, after: &Value) -> Result<Vec<String>> {
    let gpus = [&before["gpu"], &after["gpu"]];
    ensure!(gpus[0] == gpus[1], "one run is from {}, and the other from {}", gpus[0], gpus[1]);
    let (before, after) =
        times(before).zip(times(after)).context("a file is not the benchmark's")?;
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for (key @ (family, case), old) in &before {
        if let Some(new) = after.get(key) {
            families.entry(family).or_default().push((new / old, case));
        }
    }
    ensure!(!families.is_empty(), "the two runs have no row in common");
    let percent = |ratio: f64| format!("{:+.1}%", 100.0 * (ratio - 1.0));
    let line = |(family, rows): (_, Vec<(f64, _)>)| {
        let mean = (rows.iter().map(|row| row.0.ln()).sum::<f64>() / rows.len() as f64).exp();
        let (worst, case) = rows.iter().max_by(|a, b| a.0.total_cmp(&b.0))?;
        let (mean, count, worst) = (percent(mean), rows.len(), percent(*worst));
        Some(format!("{family}: {mean} time over {count} rows; at worst {worst}, for {case}"))
    };
    Ok(families.into_iter().filter_map(line).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn run(gpu: &str, times: &[(&str, f64)]) -> Value {
        let row =
            |&(case, us): &(&str, f64)| json!({"family": "fused", "case": case, "ours_us": us});
        json!({"gpu": gpu, "rows": Vec::from_iter(times.iter().map(row))})
    }

    #[test]
    fn the_mean_is_geometric_and_over_the_common_rows() {
        let before = run("H100", &[("a", 1.0), ("b", 2.0), ("gone", 5.0)]);
        let after = run("H100", &[("a", 1.21), ("b", 2.0), ("new", 9.0)]);
        let expected = "fused: +10.0% time over 2 rows; at worst +21.0%, for a";
        assert_eq!(lines(&before, &after).unwrap(), [expected]);
        assert!(lines(&before, &run("H200", &[("a", 1.0)])).is_err());
        assert!(lines(&before, &run("H100", &[("new", 1.0)])).is_err());
    }
}
