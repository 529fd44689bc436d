//! Making a group: try multicast, then each way of sharing, all ranks together.

use warpweld_kernels::collective::workspace::DEPARTURES;

use super::roster::Topology;
use super::symmetric::{Ranks, Request, Symmetric};
use super::{Bootstrap, Group, GroupOptions, Shared, Sharing, Transport, agree, teardown};
use crate::backend::share::{Attempt, Refusal, SetupError};
use crate::ops::collective::{Collectives, Workspaces};
use crate::{Device, Error, Result};

pub(super) const WAYS: [Sharing; 4] =
    [Sharing::InProcess, Sharing::Fabric, Sharing::Descriptors, Sharing::LegacyIpc];

pub(super) fn join(
    device: &Device,
    bootstrap: &dyn Bootstrap,
    options: &GroupOptions,
) -> Result<Group> {
    let roster = Topology::gather(device, bootstrap, options)?;
    teardown::free_orphans(device);
    let ranks = Ranks { device, bootstrap, roster: &roster };
    let mut search = Search { ranks, options, passed_over: Vec::new() };
    let multicast = (options.transport != Transport::PeerToPeer).then(|| search.with_multicast());
    let (shared, no_multicast) = match multicast {
        None => (search.peer_to_peer()?, Some("the options turn it off".into())),
        Some(Ok(shared)) => (Ok(shared), None),
        Some(Err(setback)) if agree::is_cut_off(&setback) => return Err(setback.into()),
        Some(Err(setback)) if options.transport == Transport::Multicast => {
            return Err(Error::Unavailable { wanted: "multicast", cause: setback.to_string() });
        }
        Some(Err(setback)) => (search.peer_to_peer()?, Some(setback.to_string())),
    };
    let describe = |(way, setback): &(Sharing, SetupError)| (*way, setback.to_string());
    let passed_over = search.passed_over.iter().map(describe).collect();
    let (device, options) = (device.clone(), options.clone());
    let (holds, executors, refusals) = Default::default();
    let stale = device.watch(Default::default());
    let group = Group {
        shared,
        holds,
        executors,
        refusals,
        stale,
        device,
        roster,
        options,
        passed_over,
        no_multicast,
    };
    tracing::debug!(?group, sharing = ?group.sharing(), ?group.passed_over, ?group.no_multicast, "joined");
    Ok(group)
}

struct Search<'a> {
    ranks: Ranks<'a>,
    options: &'a GroupOptions,
    /// The ways that did not work in the latest round.
    passed_over: Vec<(Sharing, SetupError)>,
}

impl Search<'_> {
    fn with_multicast(&mut self) -> Attempt<Shared> {
        self.ranks.roster.allows_multicast()?;
        let workspaces = self.connect(true)?.add_multicast(self.ranks)?;
        let Shared { workspaces, collectives } = self.initialise(workspaces)?;
        // Allocating could wait for a peer's kernel, so none is launched before all have done it.
        let trial = collectives.trial().map(|trial| (trial, collectives)).map_err(Into::into);
        let (workspaces, (mut trial, mut collectives)) =
            workspaces.settle(self.ranks.bootstrap, trial)?;
        let tested = if self.options.tests_multicast {
            collectives.test_multicast(&mut trial)
        } else {
            Ok(())
        };
        // No kernel of the test may still be running if the workspaces are to go.
        let tested = tested.and(self.ranks.device.backend().synchronize_device());
        let verdict = tested.map(|()| collectives).map_err(|error| {
            SetupError::refused(format!("the comparison with peer to peer failed: {error}"))
        });
        let (workspaces, collectives) = workspaces.settle(self.ranks.bootstrap, verdict)?;
        Ok(Shared { workspaces, collectives })
    }

    /// The inner error leaves a group with no shared memory, and the outer one no group.
    fn peer_to_peer(&mut self) -> Result<Result<Shared>> {
        match (self.connect(false), self.options.sharing) {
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
        let (bytes, wanted) = (self.ranks.roster.workspace_bytes(), self.options.sharing);
        let mut verdict = SetupError::refused("legacy IPC cannot carry multicast");
        for sharing in WAYS {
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

    fn initialise(&self, workspaces: Symmetric) -> Attempt<Shared> {
        let Ranks { device, bootstrap, roster } = self.ranks;
        let view = Workspaces {
            rank: roster.rank,
            addresses: &workspaces.addresses(),
            multicast: workspaces.multicast(),
            ranks_per_device: roster.ranks_per_device(),
        };
        let made = Collectives::new(device, &self.options.collectives, self.options.timeout, view);
        let (workspaces, collectives) = workspaces.settle(bootstrap, made.map_err(Into::into))?;
        Ok(Shared { workspaces, collectives })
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
