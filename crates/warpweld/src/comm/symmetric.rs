//! Memory of which every rank has a copy, and can reach every other rank's.

use std::sync::{Arc, OnceLock};

use warpweld_kernels::collective::workspace::MAX_RANKS;

use super::agree;
use super::bootstrap::Bootstrap;
use super::farewell::{DEPARTURE_BYTES, Departures, Farewell, SHARED_FOLDER};
use super::offer::{Offer, Standing};
use super::options::Sharing;
use super::replica::{Mapping, Replica};
use super::roster::Topology;
use crate::Device;
use crate::backend::DEFAULT_STREAM;
use crate::backend::share::{AllocProps, Attempt, SetupError};

/// The ranks that set something up together.
#[derive(Clone, Copy)]
pub(crate) struct Ranks<'a> {
    pub device: &'a Device,
    pub bootstrap: &'a dyn Bootstrap,
    pub roster: &'a Topology,
}

#[derive(Clone, Copy)]
pub(crate) struct Request {
    pub sharing: Sharing,
    pub bytes: usize,
    /// Whether [`Symmetric::add_multicast`] will follow.
    pub multicast: bool,
    /// Where in those bytes there is room for multicast's goodbyes. If there is none, it is added at the end.
    pub departures: Option<u64>,
}

pub(crate) struct Symmetric {
    /// By rank, and empty once this rank has let go of them.
    pub mappings: Vec<Mapping>,
    pub own: Arc<Replica>,
    pub props: AllocProps,
    /// Absent if the driver's reference counts keep the memory safe.
    pub farewell: Option<Farewell>,
}

impl Symmetric {
    /// Allocates a copy on every rank and maps them all. After a setback no rank holds anything.
    pub fn connect(ranks: Ranks<'_>, request: Request) -> Attempt<Self> {
        let Ranks { device, bootstrap, roster } = ranks;
        roster.allows(request.sharing)?;
        let (props, farewell) = measure(ranks, request)?;
        let offered = allocate(ranks, &props, farewell.as_ref());
        let exported = offered.as_ref().ok().map(|((own, _), _)| Arc::clone(own));
        let ((own, standing), offers) = match (agree::gather(bootstrap, offered), exported) {
            (Err(setback), Some(own))
                if agree::is_cut_off(&setback) && request.sharing == Sharing::LegacyIpc =>
            {
                // The others may have got the handle, so the copy must wait for their goodbyes.
                drop(Self { mappings: Vec::new(), own, props, farewell });
                return Err(setback);
            }
            (gathered, _) => gathered?,
        };
        let mut symmetric = Self { mappings: Vec::new(), own, props, farewell };
        // Each rank starts with itself, so that they do not all queue at rank 0.
        let mut order = (roster.rank..roster.size()).chain(0..roster.rank);
        let mapped = order.try_for_each(|rank| {
            let mapping = map(device, &props, &offers[rank], roster.is_distant(rank));
            symmetric.mappings.push(mapping.map_err(|setback| setback.about(rank))?);
            Ok(())
        });
        let (mut symmetric, ()) = symmetric.settle(bootstrap, mapped)?;
        drop(standing);
        symmetric.mappings.rotate_right(roster.rank);
        Ok(symmetric)
    }

    /// Agrees on how a step of set-up went. After a setback on any rank, all free the memory.
    pub fn settle<K>(self, bootstrap: &dyn Bootstrap, mine: Attempt<K>) -> Attempt<(Self, K)> {
        match agree::all(bootstrap, mine) {
            Ok(kept) => Ok((self, kept)),
            Err(setback) => Err(self.abandon(bootstrap, setback)),
        }
    }

    /// Frees the memory after a setback that all ranks know of.
    pub fn abandon(mut self, bootstrap: &dyn Bootstrap, setback: SetupError) -> SetupError {
        // The others may have got through, and so must be said goodbye to, as a drop does.
        if agree::is_cut_off(&setback) {
            return setback;
        }
        self.mappings.clear();
        // No copy may be freed while another process still has it open.
        let closed = agree::all(bootstrap, Ok(()));
        if closed.is_ok() || self.props.sharing != Sharing::LegacyIpc {
            self.farewell = None;
        }
        closed.err().unwrap_or(setback)
    }

    /// The address of every rank's copy, as this rank's kernels see it.
    pub fn addresses(&self) -> Vec<u64> {
        let address = |mapping: &Mapping| match mapping {
            Mapping::Direct(replica) => replica.memory.address(),
            Mapping::Imported(memory) => memory.address(),
        };
        self.mappings.iter().map(address).collect()
    }

    /// Also gives the address at which each rank's kernels see this rank's copy.
    pub fn with_views(self, bootstrap: &dyn Bootstrap) -> Attempt<(Self, Vec<u64>)> {
        let mut mine = [0; MAX_RANKS as usize];
        mine[..self.mappings.len()].copy_from_slice(&self.addresses());
        match agree::gather(bootstrap, Ok(((), mine))) {
            Ok(((), all)) => Ok((self, all.iter().map(|seen| seen[bootstrap.rank()]).collect())),
            Err(setback) => Err(self.abandon(bootstrap, setback)),
        }
    }

    /// The copies of this process's ranks, if it has several.
    pub fn neighbours(&self) -> Vec<Arc<Replica>> {
        let direct = |mapping: &Mapping| match mapping {
            Mapping::Direct(replica) => Some(Arc::clone(replica)),
            Mapping::Imported(_) => None,
        };
        Some(self.mappings.iter().filter_map(direct).collect::<Vec<_>>())
            .filter(|all| all.len() > 1)
            .unwrap_or_default()
    }

    /// The address at which an access reaches all copies.
    pub fn multicast(&self) -> Option<u64> {
        self.own.multicast.get().map(|view| view.address())
    }
}

/// Settles on a size that suits every rank's device.
fn measure(ranks: Ranks<'_>, request: Request) -> Attempt<(AllocProps, Option<Farewell>)> {
    let Request { sharing, mut bytes, multicast, departures } = request;
    let (rank, awaited) = (ranks.roster.rank, ranks.roster.distant_ranks());
    let departures = if awaited.is_empty() {
        None
    } else if sharing == Sharing::LegacyIpc {
        Some(Departures::in_file(ranks.bootstrap, SHARED_FOLDER.as_ref())?)
    } else if multicast {
        let offset = departures.unwrap_or(bytes.next_multiple_of(DEPARTURE_BYTES) as u64);
        bytes = bytes.max(offset as usize + DEPARTURE_BYTES);
        Some(Departures::InCopies(offset))
    } else {
        None
    };
    let farewell = departures.map(|departures| Farewell { departures, rank, awaited });
    let multicast = multicast.then_some(ranks.roster.size());
    let draft = AllocProps { sharing, bytes, granule: 1, multicast };
    let mine = ranks.device.backend().granule(&draft).map(|granule| ((), granule));
    let granule = agree::gather(ranks.bootstrap, mine)?.1.into_iter().fold(1, usize::max);
    Ok((AllocProps { bytes: bytes.next_multiple_of(granule), granule, ..draft }, farewell))
}

fn allocate(
    Ranks { device, roster, .. }: Ranks<'_>,
    props: &AllocProps,
    farewell: Option<&Farewell>,
) -> Attempt<((Arc<Replica>, Standing), Offer)> {
    let backend = device.backend();
    let memory = backend.allocate_shared(props)?;
    if let Some(Farewell { departures: Departures::InCopies(offset), .. }) = farewell {
        let address = memory.address() + offset;
        // SAFETY: `measure` left this room.
        unsafe { backend.fill(DEFAULT_STREAM, address, 0, DEPARTURE_BYTES / 4) }?;
    }
    let ticket = (props.sharing != Sharing::InProcess).then(|| memory.export()).transpose()?;
    let own = Arc::new(Replica { multicast: OnceLock::new(), memory, device: device.clone() });
    let (standing, offer) = Offer::make(Arc::clone(&own), ticket)?;
    let can_import_own = matches!(props.sharing, Sharing::Fabric | Sharing::Descriptors);
    if can_import_own && roster.distant_ranks().is_empty() {
        // Nobody needs the ticket, but a way that was asked for is only granted if it works.
        backend.import(props, offer.ticket()?)?;
    }
    Ok(((own, standing), offer))
}

fn map(device: &Device, props: &AllocProps, offer: &Offer, distant: bool) -> Attempt<Mapping> {
    if distant {
        return device.backend().import(props, offer.ticket()?).map(Mapping::Imported);
    }
    let replica: Arc<Replica> = offer.value()?;
    device.backend().reach(&*replica.memory)?;
    Ok(Mapping::Direct(replica))
}
