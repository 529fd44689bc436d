//! Making a group: try multicast, then each way of sharing, all ranks together.

use warpweld_kernels::collective::workspace::DEPARTURES;

use super::options::GroupOptions;
use super::self_test::{Trial, test_multicast};
use crate::backend::share::{Attempt, Refusal, SetupError};
use crate::comm::bootstrap::Bootstrap;
use crate::comm::communicator::{Communicator, Shared};
use crate::comm::options::{Sharing, Transport};
use crate::comm::roster::Topology;
use crate::comm::symmetric::{Ranks, Request, Symmetric};
use crate::comm::workspace::Workspace;
use crate::comm::{agree, teardown};
use crate::ops::collective::Collectives;
use crate::{Device, Error, Result};

/// The parts of a new group.
pub(super) struct Joined {
    pub comm: Communicator,
    pub collectives: Collectives,
    /// The ways of sharing that were tried and did not work, with the reasons.
    pub passed_over: Vec<(Sharing, String)>,
    /// Why multicast is off, if it is.
    pub no_multicast: Option<String>,
}

pub(super) fn join(
    device: &Device,
    bootstrap: &dyn Bootstrap,
    options: &GroupOptions,
) -> Result<Joined> {
    let summary = options.collectives.summary(&options.comm, bootstrap.size());
    let roster = Topology::gather(device, bootstrap, &options.comm, summary)?;
    let collectives = Collectives::new(device, &roster, &options.collectives, &options.comm)?;
    teardown::free_orphans(device);
    let ranks = Ranks { device, bootstrap, roster: &roster };
    let mut search = Search { ranks, options, collectives: &collectives, passed_over: Vec::new() };
    let multicast =
        (options.comm.transport != Transport::PeerToPeer).then(|| search.with_multicast());
    let (shared, no_multicast) = match multicast {
        None => (search.peer_to_peer()?, Some("the options turn it off".into())),
        Some(Ok(shared)) => (Ok(shared), None),
        Some(Err(setback)) if agree::is_cut_off(&setback) => return Err(setback.into()),
        Some(Err(setback)) if options.comm.transport == Transport::Multicast => {
            return Err(Error::Unavailable { wanted: "multicast", cause: setback.to_string() });
        }
        Some(Err(setback)) => (search.peer_to_peer()?, Some(setback.to_string())),
    };
    let describe = |(way, setback): &(Sharing, SetupError)| (*way, setback.to_string());
    let passed_over = search.passed_over.iter().map(describe).collect();
    let comm = Communicator::new(device, roster, &options.comm, shared);
    Ok(Joined { comm, collectives, passed_over, no_multicast })
}

struct Search<'a> {
    ranks: Ranks<'a>,
    options: &'a GroupOptions,
    collectives: &'a Collectives,
    /// The ways that did not work in the latest round.
    passed_over: Vec<(Sharing, SetupError)>,
}

impl Search<'_> {
    fn with_multicast(&mut self) -> Attempt<Shared> {
        self.ranks.roster.allows_multicast()?;
        let workspaces = self.connect(true)?.add_multicast(self.ranks)?;
        let Shared { memory, workspace } = self.initialise(workspaces)?;
        // Allocating could wait for a peer's kernel, so none is launched before all have done it.
        let trial = Trial::new(self.ranks.device, self.collectives);
        let trial = trial.map(|trial| (trial, workspace)).map_err(Into::into);
        let (memory, (mut trial, mut workspace)) = memory.settle(self.ranks.bootstrap, trial)?;
        let tested = if self.options.tests_multicast {
            test_multicast(&mut workspace, self.collectives, &mut trial)
        } else {
            Ok(())
        };
        // No kernel of the test may still be running if the workspaces are to go.
        let tested = tested.and(self.ranks.device.backend().synchronize_device());
        let verdict = tested.map(|()| workspace).map_err(|error| {
            SetupError::refused(format!("the comparison with peer to peer failed: {error}"))
        });
        let (memory, workspace) = memory.settle(self.ranks.bootstrap, verdict)?;
        Ok(Shared { memory, workspace })
    }

    /// The inner error leaves a group with no shared memory, and the outer one no group.
    fn peer_to_peer(&mut self) -> Result<Result<Shared>> {
        match (self.connect(false), self.options.comm.sharing) {
            (Ok(workspaces), _) => Ok(Ok(self.initialise(workspaces)?)),
            (Err(SetupError::Failed(error)), _) => Err(error),
            (Err(SetupError::Refused(_)), Sharing::Auto) => Ok(Err(self.unreachable())),
            (Err(refusal), way) => {
                Err(Error::Unavailable { wanted: described(way), cause: refusal.to_string() })
            }
        }
    }

    /// Takes the first way that works. If none does, a failure counts for more than a refusal.
    fn connect(&mut self, multicast: bool) -> Attempt<Symmetric> {
        self.passed_over.clear();
        let (bytes, wanted) = (self.ranks.roster.workspace_bytes(), self.options.comm.sharing);
        let mut verdict = SetupError::refused("legacy IPC cannot carry multicast");
        for sharing in Sharing::WAYS {
            let fits = !multicast || sharing != Sharing::LegacyIpc;
            if !fits || ![Sharing::Auto, sharing].contains(&wanted) {
                continue;
            }
            let request = Request { sharing, bytes, multicast, departures: Some(DEPARTURES) };
            let setback = match Symmetric::connect(self.ranks, request) {
                Err(setback) if !agree::is_cut_off(&setback) => setback,
                outcome => return outcome,
            };
            if matches!(verdict, SetupError::Refused(_)) {
                verdict = setback.clone();
            }
            self.passed_over.push((sharing, setback));
        }
        Err(verdict)
    }

    fn initialise(&self, memory: Symmetric) -> Attempt<Shared> {
        let Ranks { device, bootstrap, roster } = self.ranks;
        let ready = self.collectives.initialise(device, &memory.addresses(), roster.rank);
        let made =
            ready.and_then(|()| Workspace::new(device, &memory, roster.rank, &self.options.comm));
        let (memory, workspace) = memory.settle(bootstrap, made.map_err(Into::into))?;
        Ok(Shared { memory, workspace })
    }

    fn unreachable(&self) -> Error {
        let roster = self.ranks.roster;
        let (rank, peer) = match self.passed_over.last() {
            Some((_, SetupError::Refused(Refusal { rank, peer, .. }))) => (*rank, *peer),
            _ => (0, None),
        };
        // A rank that cannot share at all is out of the reach of any other process.
        let distant = || (0..roster.size()).find(|&other| !roster.share_pointers(rank, other));
        let peer = peer.or_else(distant).unwrap_or((rank + 1) % roster.size());
        let reason = |(way, setback): &(Sharing, SetupError)| format!("{way:?}: {setback}");
        let cause = self.passed_over.iter().map(reason).collect::<Vec<_>>().join("; ");
        Error::Unreachable { rank, peer, cause }
    }
}

fn described(sharing: Sharing) -> &'static str {
    match sharing {
        Sharing::Auto | Sharing::InProcess => "sharing in one process",
        Sharing::Fabric => "sharing by fabric handles",
        Sharing::Descriptors => "sharing by file descriptors",
        Sharing::LegacyIpc => "sharing by legacy IPC",
    }
}
