//! A plan executor's memory, which each rank shares with as many others as it can: with all ranks,
//! with those of its host, or with none.

use super::agree::{self, RECORD_BYTES};
use super::bootstrap::{Bootstrap, BootstrapError};
use super::communicator::Communicator;
use super::options::Sharing;
use super::symmetric::{Ranks, Request, SymmetricMemory, free_pending};
use crate::backend::Memory;
use crate::backend::share::{SetupError, SetupResult};
use crate::error::{Error, Result};

/// An allocation on every rank, zero at first. The ranks of one P2P domain have mapped each other's.
pub(crate) struct P2pDomains {
    /// This field is dropped first, because dropping it waits for the kernels that read the table.
    symmetric: SymmetricMemory,
    table: Box<dyn Memory>,
    /// For each rank, the lowest rank of its domain.
    leaders: Vec<usize>,
    /// For each rank, the address of its allocation, if that rank is in this rank's domain.
    pub addresses: Vec<Option<u64>>,
}

impl P2pDomains {
    /// Whether two ranks are in one domain.
    pub fn together(&self, one: usize, other: usize) -> bool {
        self.leaders[one] == self.leaders[other]
    }

    /// The address of this rank's allocation.
    pub fn own(&self) -> u64 {
        self.symmetric.own.memory.address()
    }

    /// The allocations' multicast address, if they have one.
    pub fn multicast(&self) -> Option<u64> {
        self.symmetric.multicast()
    }

    /// The device address of a table of where each rank of the domain sees this rank's allocation.
    pub fn views(&self) -> u64 {
        self.table.address() + (self.symmetric.mappings.len() * size_of::<u64>()) as u64
    }
}

impl Communicator {
    /// Allocates `words` words on every rank. All ranks call this together, with the same number.
    pub(crate) fn p2p_domains(
        &self,
        bootstrap: &dyn Bootstrap,
        words: usize,
    ) -> Result<P2pDomains> {
        free_pending(&self.device);
        let connected = match self.sharing() {
            Some(_) => {
                let (symmetric, views) =
                    self.connect(bootstrap, 4 * words)?.exchange_addresses(bootstrap)?;
                Ok((symmetric, views, (0..self.size()).collect()))
            }
            None => {
                let connected = self.connect_on_host(bootstrap, 4 * words);
                SubBootstrap::wait_for_others(bootstrap)?;
                connected
            }
        };
        let made = connected.and_then(|(symmetric, views, members): Connected| {
            let (table, first) = (self.initialise(&symmetric, &views, words)?, members[0]);
            Ok(((symmetric, table, members), first))
        });
        let ((symmetric, table, members), leaders) = agree::gather(bootstrap, made)?;
        let mut addresses = vec![None; self.size()];
        for (rank, address) in members.into_iter().zip(symmetric.addresses()) {
            addresses[rank] = Some(address);
        }
        Ok(P2pDomains { symmetric, table, leaders, addresses })
    }

    /// Shares an allocation among the ranks of this host or, failing that, with no other rank.
    fn connect_on_host(&self, all: &dyn Bootstrap, bytes: usize) -> SetupResult<Connected> {
        let same_host =
            (0..self.size()).filter(|&rank| self.topology.share_a_host(self.rank(), rank));
        let mut outcome = Err(SetupError::refused("no way of sharing was tried"));
        for members in [same_host.collect(), vec![self.rank()]] {
            let (topology, bootstrap) =
                (&self.topology.subset(&members), &SubBootstrap { all, members: &members });
            for sharing in Sharing::WAYS {
                let request = Request { sharing, bytes, multicast: false, detach_flags: None };
                outcome = SymmetricMemory::connect(
                    Ranks { device: &self.device, bootstrap, topology },
                    request,
                )
                .and_then(|symmetric| symmetric.exchange_addresses(bootstrap))
                .map(|(symmetric, views)| (symmetric, views, members.clone()));
                if !matches!(outcome, Err(SetupError::Refused(_))) {
                    return outcome;
                }
            }
        }
        outcome
    }
}

/// A domain's memory, the address at which each of its ranks sees this rank's copy, and those ranks.
type Connected = (SymmetricMemory, Vec<u64>, Vec<usize>);

/// The bootstrap of one domain, on top of the bootstrap of all ranks.
///
/// Every rank must take part in every underlying all-gather, but domains differ in how many they
/// need. So a byte before each record says whether its sender is still setting up.
struct SubBootstrap<'a> {
    all: &'a dyn Bootstrap,
    members: &'a [usize],
}

impl SubBootstrap<'_> {
    /// Takes part in the other domains' all-gathers until they too have finished.
    fn wait_for_others(all: &dyn Bootstrap) -> Result<()> {
        loop {
            let records = all.all_gather(&[0; 1 + RECORD_BYTES]).map_err(Error::bootstrap)?;
            if records.chunks(1 + RECORD_BYTES).all(|record| record[0] == 0) {
                return Ok(());
            }
        }
    }
}

impl Bootstrap for SubBootstrap<'_> {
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
