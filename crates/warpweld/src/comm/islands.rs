//! Memory that each rank shares with as many others as it can: all, those of its host, or none.

use super::agree::{self, RECORD_BYTES};
use super::bootstrap::{Bootstrap, BootstrapError};
use super::communicator::Communicator;
use super::options::Sharing;
use super::symmetric::{Ranks, Request, Symmetric};
use super::teardown;
use crate::backend::Memory;
use crate::backend::share::{Attempt, SetupError};
use crate::{Error, Result};

/// An allocation on every rank, zero at first. The ranks of an *island* reach each other's.
pub(crate) struct P2pDomains {
    /// Declared first, because dropping it waits for the kernels that read the table.
    symmetric: Symmetric,
    table: Box<dyn Memory>,
    /// By rank, the first rank of its island.
    firsts: Vec<usize>,
    /// By rank, for this rank's island.
    pub addresses: Vec<Option<u64>>,
}

impl P2pDomains {
    pub fn together(&self, one: usize, other: usize) -> bool {
        self.firsts[one] == self.firsts[other]
    }

    pub fn own(&self) -> u64 {
        self.symmetric.own.memory.address()
    }

    pub fn multicast(&self) -> Option<u64> {
        self.symmetric.multicast()
    }

    /// Device memory with the address at which each rank of the island sees this rank's allocation.
    pub fn views(&self) -> u64 {
        self.table.address() + (self.symmetric.mappings.len() * size_of::<u64>()) as u64
    }
}

impl Communicator {
    /// All ranks call this together, with the same number of words.
    pub(crate) fn islands(&self, bootstrap: &dyn Bootstrap, words: usize) -> Result<P2pDomains> {
        teardown::free_orphans(&self.device);
        let connected = match self.sharing() {
            Some(_) => {
                let (symmetric, views) =
                    self.connect(bootstrap, 4 * words)?.with_views(bootstrap)?;
                Ok((symmetric, views, (0..self.size()).collect()))
            }
            None => {
                let connected = self.connect_on_host(bootstrap, 4 * words);
                Island::wait_for_others(bootstrap)?;
                connected
            }
        };
        let made = connected.and_then(|(symmetric, views, members): Connected| {
            let (table, first) = (self.initialise(&symmetric, &views, words)?, members[0]);
            Ok(((symmetric, table, members), first))
        });
        let ((symmetric, table, members), firsts) = agree::gather(bootstrap, made)?;
        let mut addresses = vec![None; self.size()];
        for (rank, address) in members.into_iter().zip(symmetric.addresses()) {
            addresses[rank] = Some(address);
        }
        Ok(P2pDomains { symmetric, table, firsts, addresses })
    }

    fn connect_on_host(&self, all: &dyn Bootstrap, bytes: usize) -> Attempt<Connected> {
        let neighbours =
            (0..self.size()).filter(|&rank| self.roster.share_a_host(self.rank(), rank));
        let mut outcome = Err(SetupError::refused("no way of sharing was tried"));
        for members in [neighbours.collect(), vec![self.rank()]] {
            let (roster, bootstrap) =
                (&self.roster.of(&members), &Island { all, members: &members });
            for sharing in Sharing::WAYS {
                let request = Request { sharing, bytes, multicast: false, departures: None };
                outcome =
                    Symmetric::connect(Ranks { device: &self.device, bootstrap, roster }, request)
                        .and_then(|symmetric| symmetric.with_views(bootstrap))
                        .map(|(symmetric, views)| (symmetric, views, members.clone()));
                if !matches!(outcome, Err(SetupError::Refused(_))) {
                    return outcome;
                }
            }
        }
        outcome
    }
}

/// The memory, its views and its ranks.
type Connected = (Symmetric, Vec<u64>, Vec<usize>);

/// Some ranks of a bootstrap. Every exchange takes all of its ranks, and islands differ in how many
/// they need, so a byte before each record says whether its sender is still at work.
struct Island<'a> {
    all: &'a dyn Bootstrap,
    members: &'a [usize],
}

impl Island<'_> {
    fn wait_for_others(all: &dyn Bootstrap) -> Result<()> {
        loop {
            let records = all.all_gather(&[0; 1 + RECORD_BYTES]).map_err(Error::bootstrap)?;
            if records.chunks(1 + RECORD_BYTES).all(|record| record[0] == 0) {
                return Ok(());
            }
        }
    }
}

impl Bootstrap for Island<'_> {
    fn rank(&self) -> usize {
        self.members.partition_point(|&rank| rank < self.all.rank())
    }

    fn size(&self) -> usize {
        self.members.len()
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let records = self.all.all_gather(&[&[1], bytes].concat())?;
        let records = records.chunks(1 + bytes.len()).enumerate();
        let own = records.filter(|(rank, _)| self.members.contains(rank));
        Ok(own.flat_map(|(_, record)| &record[1..]).copied().collect())
    }
}
