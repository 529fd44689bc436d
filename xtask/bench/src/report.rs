//! Prints the benchmark's table, and writes its JSON file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;
use warpweld::Device;

/// The times of one case, in microseconds for a call.
pub struct Row {
    pub family: &'static str,
    pub case: String,
    pub ours_us: f64,
    /// The fastest peer, and its time.
    pub peer: Option<(String, f64)>,
    /// The time that a plain copy takes for the bytes which the call must read and write.
    pub floor_us: f64,
    /// For a fused call, the time of the all-reduce alone plus a copy of the bytes that fusing adds.
    pub unfused_us: Option<f64>,
    /// Why there is no peer, how much scratch was needed, or whether a target is met.
    pub note: Option<String>,
}

impl Row {
    pub fn new(family: &'static str, case: String, ours_us: f64, floor_us: f64) -> Self {
        Self { family, case, ours_us, peer: None, floor_us, unfused_us: None, note: None }
    }

    pub fn print(&self) {
        let Self { family, case, ours_us, peer, floor_us, unfused_us, note } = self;
        print!("{family:16}{case:48}{ours_us:9.2}{floor_us:9.2}");
        match (peer, unfused_us) {
            (Some((name, us)), _) => print!("{us:9.2}{:8.2}x  {name}", us / ours_us),
            (_, Some(us)) => print!("  {:.2} of the sum and the copy, {us:.2}", ours_us / us),
            _ => {}
        }
        println!("{}", note.as_ref().map(|note| format!("  ({note})")).unwrap_or_default());
    }
}

/// The rows so far. A case that fails has no row, and does not stop the others.
#[derive(Default)]
pub struct Table {
    pub rows: Vec<Row>,
    pub failures: usize,
}

impl Table {
    /// Prints the row, or why there is none.
    pub fn add(&mut self, family: &str, case: impl Display, outcome: Result<Row>) {
        match outcome {
            Ok(row) => {
                row.print();
                self.rows.push(row);
            }
            Err(why) => {
                println!("{family} {case} FAILED: {why:#}");
                self.failures += 1;
            }
        }
    }
}

pub fn print_heading(device: &Device, bandwidth: f64) {
    println!("{}: all ranks share it. A copy moves {:.0} GB/s.", device.info(), bandwidth / 1e3);
    println!("{:16}{:48}  ours us floor us  peer us  speed-up", "family", "case");
}

pub fn print_means(rows: &[Row]) {
    let mut ratios = BTreeMap::<_, Vec<f64>>::new();
    for row in rows {
        let hosts = if row.case.contains("processes") { " as processes" } else { "" };
        ratios
            .entry(format!("{}{hosts}", row.family))
            .or_default()
            .extend(row.peer.as_ref().map(|(_, us)| us / row.ours_us));
    }
    for (family, ratios) in ratios.iter().filter(|(_, ratios)| !ratios.is_empty()) {
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        let (least, count) = (ratios.iter().copied().fold(f64::MAX, f64::min), ratios.len());
        println!("{family}: geometric mean {mean:.2}x over {count} rows, least {least:.2}x");
    }
}

pub fn write_json(path: &Path, commit: &str, device: &Device, rows: &[Row]) -> Result<()> {
    let rounded = |us: f64| (us * 1e3).round() / 1e3;
    let row = |row: &Row| {
        json!({
            "family": row.family,
            "case": row.case,
            "ours_us": rounded(row.ours_us),
            "peer": row.peer.as_ref().map(|(name, _)| name),
            "peer_us": row.peer.as_ref().map(|(_, us)| rounded(*us)),
            "floor_us": rounded(row.floor_us),
            "unfused_us": row.unfused_us.map(rounded),
            "note": row.note,
        })
    };
    let rows: Vec<_> = rows.iter().map(row).collect();
    let report = json!({ "commit": commit, "gpu": device.info().name, "rows": rows });
    std::fs::write(path, format!("{report:#}\n"))
        .with_context(|| format!("cannot write {}", path.display()))
}
