//! A channel's or semaphore's count, and the order that it gives under every matching.
//!
//! Each add and each take has a *latest turn*: the last place that it can have among its kind, which
//! is all of them less those known to follow it. A take is sure to succeed once the count covers its
//! latest turn. A take that knows of `k - 1` others has seen every add whose latest turn is `k` or less.
//!
//! Latest turns depend on the order that they help to prove. A walk assumes some, at first the turns
//! that it happens to meet, and is repeated with later ones until it bears them out. That is sound: the
//! first turn to come later than assumed would contradict order derived from turns that did not.

use std::collections::BTreeMap;

use super::budget::Budget;
use super::clock::{Stamp, View};
use crate::error::Result;

/// An event, and a position in its list of channels or semaphores.
pub(super) type Use = (u32, u32);

/// Latest turns that an earlier walk found to be later than it had assumed.
pub(super) type LatestTurns = BTreeMap<Use, u32>;

#[derive(Default)]
pub(super) struct Counter {
    adds: Turns,
    takes: Turns,
    /// What each add publishes.
    views: Vec<View>,
    /// Blocks that wait for it to grow.
    pub sleepers: Vec<u32>,
}

impl Counter {
    pub fn add(
        &mut self,
        at: Use,
        view: View,
        turns: &LatestTurns,
        budget: &mut Budget,
    ) -> Result<()> {
        self.adds.push(at, &view, turns, budget)?;
        self.views.push(view);
        Ok(())
    }

    pub fn can_take(&self, at: Use, initial: u32, turns: &LatestTurns) -> bool {
        self.takes.latest(at, turns) <= initial + self.views.len() as u32
    }

    /// Adds to `seen` what the taker learns.
    pub fn take(
        &mut self,
        (at, initial): (Use, u32),
        view: &View,
        turns: &LatestTurns,
        seen: &mut Vec<View>,
        budget: &mut Budget,
    ) -> Result<()> {
        let adds = (self.takes.push(at, view, turns, budget)? + 1).saturating_sub(initial);
        if self.adds.is_tangled {
            budget.hold(self.views.len() as u64, size_of::<View>() as u64)?;
            let certain = self.adds.list.iter().zip(&self.views).filter(|x| x.0.latest <= adds);
            seen.extend(certain.map(|(_, view)| view.clone()));
        } else if adds > 0 {
            seen.push(self.views[adds as usize - 1].clone());
        }
        Ok(())
    }

    /// Records the turns that may come later than this walk assumed, and says whether there are any.
    pub fn revise(&self, turns: &mut LatestTurns) -> bool {
        let mut is_revised = false;
        for side in [&self.adds, &self.takes].into_iter().filter(|side| side.is_tangled) {
            for turn in &side.list {
                let latest = side.list.len() as u32 - turn.followers;
                is_revised |= latest > turn.latest;
                turns.insert(turn.at, latest.max(turn.latest));
            }
        }
        is_revised
    }
}

/// A counter's adds, or its takes, as the walk met them.
#[derive(Default)]
struct Turns {
    list: Vec<Turn>,
    /// Until this is set, each follows all before it, and `followers` is not kept.
    is_tangled: bool,
}

struct Turn {
    at: Use,
    thread: u32,
    latest: u32,
    followers: u32,
}

impl Turns {
    fn latest(&self, at: Use, turns: &LatestTurns) -> u32 {
        turns.get(&at).map_or(0, |&turn| turn).max(self.list.len() as u32 + 1)
    }

    /// Gives the number of turns that the new one is known to follow.
    fn push(
        &mut self,
        at: Use,
        view: &View,
        turns: &LatestTurns,
        budget: &mut Budget,
    ) -> Result<u32> {
        let (thread, latest, count) =
            (view.own.thread, self.latest(at, turns), self.list.len() as u32);
        let is_known = |turn: &Turn| {
            turn.thread == thread || view.knows(Stamp::through(turn.thread, turn.at.0))
        };
        if !self.is_tangled && (latest > count + 1 || !self.list.last().is_none_or(is_known)) {
            self.is_tangled = true;
            (0..count).rev().zip(&mut self.list).for_each(|(after, turn)| turn.followers = after);
        }
        let mut known = count;
        if self.is_tangled {
            budget.spend(4 * u64::from(count))?;
            let earlier = self.list.iter_mut().filter(|turn| is_known(turn));
            known = earlier.map(|turn| turn.followers += 1).count() as u32;
        }
        // Most counters are used once or twice in a call.
        self.list.reserve_exact(self.list.is_empty().into());
        self.list.push(Turn { at, thread, latest, followers: 0 });
        Ok(known)
    }
}
