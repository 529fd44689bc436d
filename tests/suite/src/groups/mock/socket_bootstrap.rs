//! A bootstrap over sockets to rank 0, for thousands of rounds between plain child processes.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use warpweld::{Bootstrap, BootstrapError};

/// A rank that is silent for this long has hung.
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct SocketBootstrap {
    rank: usize,
    size: usize,
    /// Rank 0 has a socket to each other rank, and every other rank has one to rank 0.
    links: Vec<UnixStream>,
}

impl SocketBootstrap {
    pub fn new(folder: &Path, rank: usize, size: usize) -> Result<Self> {
        let path = |rank: usize| folder.join(rank.to_string());
        let links = if rank == 0 {
            (1..size)
                .map(|rank| retry(|| UnixStream::connect(path(rank))))
                .collect::<Result<_>>()?
        } else {
            let listener = UnixListener::bind(path(rank))?;
            listener.set_nonblocking(true)?;
            vec![retry(|| listener.accept())?.0]
        };
        links.iter().try_for_each(|link| link.set_read_timeout(Some(TIMEOUT)))?;
        Ok(Self { rank, size, links })
    }
}

fn retry<T>(attempt: impl Fn() -> std::io::Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(error) => ensure!(start.elapsed() < TIMEOUT, "a rank did not come: {error}"),
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Bootstrap for SocketBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let mut all = bytes.repeat(self.size);
        if self.rank == 0 {
            let mut parts = self.links.iter().zip(all.chunks_mut(bytes.len()).skip(1));
            parts.try_for_each(|(mut link, part)| link.read_exact(part))?;
            self.links.iter().try_for_each(|mut link| link.write_all(&all))?;
        } else {
            let mut link = &self.links[0];
            link.write_all(bytes)?;
            link.read_exact(&mut all)?;
        }
        Ok(all)
    }
}
