//! Gives symmetric memory a view through which one access reaches every copy.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::agree;
use super::offer::{Offer, Standing};
use super::symmetric::{Ranks, Symmetric};
use crate::backend::share::{AllocProps, Attempt, MulticastObject};

const CREATOR: usize = 0;

impl Symmetric {
    /// After a setback no rank holds anything.
    pub fn add_multicast(self, ranks: Ranks<'_>) -> Attempt<Self> {
        let object = match join(ranks, &self.props) {
            Ok(object) => object,
            Err(setback) => return Err(self.abandon(ranks.bootstrap, setback)),
        };
        let (backend, own) = (ranks.device.backend(), &*self.own.memory);
        let view = backend.bind_multicast(&self.props, object, own, &self.addresses());
        // No rank may use the view before all have bound their copies.
        let (symmetric, view) = self.settle(ranks.bootstrap, view)?;
        symmetric.own.multicast.get_or_init(|| view);
        Ok(symmetric)
    }
}

/// Gives the object only once every rank's device is in it, because binding would otherwise block.
fn join(ranks: Ranks<'_>, props: &AllocProps) -> Attempt<Arc<dyn MulticastObject>> {
    let Ranks { device, bootstrap, roster } = ranks;
    let (_standing, offers) = agree::gather(bootstrap, create(ranks, props))?;
    let object = if roster.is_distant(CREATOR) {
        offers[CREATOR].ticket().and_then(|ticket| device.backend().import_multicast(props, ticket))
    } else {
        offers[CREATOR].value()
    };
    let object: Arc<dyn MulticastObject> = agree::all(bootstrap, object)?;
    agree::all(bootstrap, device.backend().join_multicast(&*object))?;
    Ok(object)
}

fn create(ranks: Ranks<'_>, props: &AllocProps) -> Attempt<(Option<Standing>, Offer)> {
    if ranks.roster.rank != CREATOR {
        return Ok((None, Offer::zeroed()));
    }
    let object = ranks.device.backend().create_multicast(props)?;
    let exported = !ranks.roster.distant_ranks().is_empty();
    let ticket = exported.then(|| object.export()).transpose()?;
    Offer::make(object, ticket).map(|(standing, offer)| (Some(standing), offer))
}
