//! A bootstrap through files, for tests in which one rank's process dies. MPI would end the others too.

use std::cell::Cell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use warpweld::{Bootstrap, BootstrapError};

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct FileBootstrap {
    folder: PathBuf,
    rank: usize,
    size: usize,
    round: Cell<usize>,
}

impl FileBootstrap {
    /// Bootstraps of different sizes can share a folder.
    pub fn new(folder: &Path, rank: usize, size: usize) -> Self {
        Self { folder: folder.into(), rank, size, round: Cell::new(0) }
    }
}

impl Bootstrap for FileBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let round = self.round.replace(self.round.get() + 1);
        let file = |rank| self.folder.join(format!("{round}-{rank}-of-{}", self.size));
        let draft = file(self.rank).with_extension("draft");
        fs::write(&draft, bytes)?;
        fs::rename(draft, file(self.rank))?;
        let (start, mut all) = (Instant::now(), Vec::new());
        for rank in 0..self.size {
            while !file(rank).exists() && start.elapsed() < TIMEOUT {
                std::thread::sleep(Duration::from_millis(1));
            }
            all.extend(fs::read(file(rank)).map_err(|_| format!("rank {rank} did not come"))?);
        }
        Ok(all)
    }
}
