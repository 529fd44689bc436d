//! The engine's own way to connect its ranks. A real one might use its RPC layer or a TCP store.

use std::sync::mpsc::{Receiver, Sender, channel};

use warpweld::{Bootstrap, BootstrapError};

/// One rank's channels to and from every rank.
pub struct Mesh {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Mesh {
    pub fn connect(ranks: usize) -> Vec<Self> {
        let unconnected = |rank| Self { rank, to: Vec::new(), from: Vec::new() };
        let mut meshes: Vec<_> = (0..ranks).map(unconnected).collect();
        for source in 0..ranks {
            for destination in 0..ranks {
                let (sender, receiver) = channel();
                meshes[source].to.push(sender);
                meshes[destination].from.push(receiver);
            }
        }
        meshes
    }

    /// Waits for all ranks.
    pub fn barrier(&self) -> anyhow::Result<()> {
        self.all_gather(&[]).map(drop).map_err(anyhow::Error::from_boxed)
    }
}

impl Bootstrap for Mesh {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.to.len()
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        self.to.iter().try_for_each(|rank| rank.send(bytes.to_vec()))?;
        let parts: Result<Vec<_>, _> = self.from.iter().map(Receiver::recv).collect();
        Ok(parts?.concat())
    }
}
