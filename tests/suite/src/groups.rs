//! Making and dropping groups.

use anyhow::{Context, Result, ensure};
use warpweld::{Group, GroupOptions};

use crate::all_reduce::works;
use crate::harness::{Rank, Test, mentions};

pub fn tests() -> Vec<Test> {
    vec![
        Test::ranks("ranks_share_one_error", &[3, 2], ranks_share_one_error),
        Test::ranks("groups_come_and_go", &[2], groups_come_and_go),
    ]
}

fn ranks_share_one_error(rank: &Rank) -> Result<()> {
    let usual = Rank::options(4096);
    let odd_ones: [(GroupOptions, &[&str]); 3] = [
        (Rank::options(8192), &["the largest message", "4096", "rank 1 has 8192"]),
        (usual.clone().one_shot_limit(64), &["the one-shot limit", "rank 1 has 64"]),
        (usual.clone().max_blocks(0), &["rank 1", "`max_blocks`"]),
    ];
    for (odd, words) in odd_ones {
        let options = if rank.index == 1 { &odd } else { &usual };
        let error = Group::new(&rank.device, rank.bootstrap, options).err().context("no error")?;
        mentions(&error.to_string(), words)?;
        let padded = format!("{:512}", format!("{error:?}")).into_bytes();
        ensure!(rank.gather(&padded)? == padded.repeat(rank.world), "only some got `{error}`");
    }
    works(rank, &mut rank.group_with(&usual)?)
}

/// A new workspace often lands where the last one was, and must not inherit its state.
fn groups_come_and_go(rank: &Rank) -> Result<()> {
    (0..5).try_for_each(|_| works(rank, &mut rank.group(1024)?))
}
