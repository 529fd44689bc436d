//! Set-up and teardown through the mock driver, which plays machines that we do not have, and ends
//! a process that breaks the driver's rules or leaks a handle.

mod failures;
mod lifetimes;
mod machines;
mod star;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use warpweld::internals::{on_host, trusting_multicast};
use warpweld::{Bootstrap, Device, GroupOptions};

use crate::harness::{Machine, Rank, Test, process};
use star::Star;

pub const ROLE: &str = "mock-ranks";

/// For each process, the GPU of each of its ranks.
type Placing = &'static [&'static [usize]];
const PROCESSES: Placing = &[&[0], &[1], &[2]];
const THREADS: Placing = &[&[0, 1, 2]];
const MIXED: Placing = &[&[0, 1], &[2, 3]];
const CROWDED: Placing = &[&[0, 0], &[1, 1, 0]];

pub fn tests() -> Vec<Test> {
    let once = |machine: Machine| machine.simulated && !machine.forced_sm80;
    [machines::tests(), failures::tests(), lifetimes::tests()]
        .concat()
        .into_iter()
        .map(|it| it.only(once))
        .collect()
}

/// One rank of a child process.
struct Player {
    bootstrap: Star,
    gpu: usize,
    /// Whether some ranks of this process share a GPU.
    crowded: bool,
    host: &'static str,
}

impl Player {
    fn device(&self) -> Result<Device> {
        Ok(Device::cuda(self.gpu)?)
    }

    fn doubting_options(&self) -> GroupOptions {
        on_host(Rank::options(1024), self.host)
    }

    /// The mock runs no kernels, so multicast would never pass its test.
    fn options(&self) -> GroupOptions {
        trusting_multicast(self.doubting_options())
    }

    fn meet(&self) -> Result<()> {
        self.bootstrap.all_gather(&[0]).map(drop).map_err(|error| anyhow!(error))
    }
}

/// Has every rank play a part, and gives what rank 0 printed. The last process's driver also gets
/// the words `last`.
fn stage(machine: Machine, part: &str, placing: Placing, [all, last]: [&str; 2]) -> Result<String> {
    let (folder, world) = (tempfile::tempdir()?, placing.concat().len());
    let start = |(index, gpus): (usize, &&[usize])| {
        let numbers = [&[world, placing[..index].concat().len()], *gpus].concat();
        let mode = format!("gpus,{all},{}", if index + 1 == placing.len() { last } else { "" });
        let mut child = process::child(machine, ROLE)?;
        child.arg(part).arg(folder.path()).args(numbers.iter().map(usize::to_string));
        process::start(process::mock_driver(&mut child, &mode)?)
    };
    let children: Vec<_> = placing.iter().enumerate().map(start).collect::<Result<_>>()?;
    let ends: Vec<_> = children.into_iter().map(|child| child.wait()?.success()).collect();
    let failures: Vec<_> = ends.iter().filter_map(|end| end.as_ref().err()).collect();
    if !failures.is_empty() {
        bail!("{placing:?} with `{all}` and `{last}`: {failures:#?}");
    }
    ends.into_iter().collect()
}

/// Is one of the processes that [`stage`] started.
pub fn play(arguments: &[String]) -> Result<()> {
    let [part, folder, world, first, gpus @ ..] = arguments else { bail!("too few arguments") };
    let host = if std::env::var("MOCK_DRIVER")?.contains("second-host") { "b" } else { "a" };
    let play = |index: usize| {
        let rank = first.parse::<usize>()? + index;
        let bootstrap = Star::new(Path::new(folder), rank, world.parse()?)?;
        let crowded = gpus.windows(2).any(|pair| pair[0] == pair[1]);
        let player = Player { bootstrap, gpu: gpus[index].parse()?, crowded, host };
        let report = match part.as_str() {
            failures::PART => failures::play(&player),
            lifetimes::PART => lifetimes::play(&player),
            machines::TRUSTING => machines::play(&player, &player.options()),
            _ => machines::play(&player, &player.doubting_options()),
        };
        report.map(|report| (rank == 0).then(|| println!("{report}"))).context(rank)
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..gpus.len()).map(|it| scope.spawn(move || play(it))).collect();
        threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a panic"))?.map(drop))
    })
}
