//! A bootstrap and a messenger for ranks that are threads of one process.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::traits::{Bootstrap, BootstrapError, Messenger};
use crate::comm::options::check_world;
use crate::error::{Error, Result};
use crate::sync::lock;

/// A [`Bootstrap`] for one of several ranks that are threads of this process.
///
/// If a rank drops its bootstrap, the others get an error instead of waiting for it.
pub struct ThreadBootstrap {
    rank: usize,
    rendezvous: Arc<Rendezvous>,
}

struct Rendezvous {
    size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// Each rank's bytes for the current all-gather, once that rank has arrived.
    contributions: Vec<Option<Vec<u8>>>,
    /// The number of all-gathers that have finished.
    rounds: u64,
    /// The last all-gather's result. It stays until every rank has arrived at the next.
    gathered: Vec<u8>,
    /// The first rank that dropped its bootstrap.
    departed: Option<usize>,
    /// The inbox of each rank's newest messenger.
    inboxes: Vec<Option<Sender<Message>>>,
}

/// The sender's rank, and its bytes.
type Message = (usize, Vec<u8>);

struct ThreadMessenger {
    rank: usize,
    inboxes: Vec<Sender<Message>>,
    inbox: Receiver<Message>,
}

impl ThreadBootstrap {
    /// Creates a bootstrap for each of `ranks` threads, in rank order.
    pub fn create(ranks: usize) -> Result<Vec<Self>> {
        check_world(ranks)?;
        let (contributions, inboxes) = (vec![None; ranks], vec![None; ranks]);
        let state =
            State { contributions, rounds: 0, gathered: Vec::new(), departed: None, inboxes };
        let rendezvous =
            Arc::new(Rendezvous { size: ranks, state: Mutex::new(state), changed: Condvar::new() });
        Ok((0..ranks).map(|rank| Self { rank, rendezvous: Arc::clone(&rendezvous) }).collect())
    }

    /// Runs `body` on a thread for each rank, and returns the results in rank order.
    /// A panic in `body` is passed on.
    pub fn run<R: Send>(ranks: usize, body: impl Fn(Self) -> R + Sync) -> Result<Vec<R>> {
        let (bootstraps, body) = (Self::create(ranks)?, &body);
        std::thread::scope(|scope| {
            let spawn = |bootstrap: Self| {
                let thread = std::thread::Builder::new().name(format!("rank {}", bootstrap.rank));
                thread.spawn_scoped(scope, move || body(bootstrap))
            };
            let threads = bootstraps.into_iter().map(spawn).collect::<Result<Vec<_>, _>>();
            let threads = threads.map_err(|error| Error::Bootstrap { cause: error.to_string() })?;
            let joined = threads.into_iter().map(std::thread::ScopedJoinHandle::join);
            Ok(joined
                .map(|end| end.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect())
        })
    }
}

impl Bootstrap for ThreadBootstrap {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.rendezvous.size
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let mut state = lock(&self.rendezvous.state);
        let round = state.rounds;
        state.contributions[self.rank] = Some(bytes.into());
        if state.departed.is_none() && state.contributions.iter().all(Option::is_some) {
            state.gathered =
                state.contributions.iter_mut().filter_map(Option::take).flatten().collect();
            state.rounds += 1;
            self.rendezvous.changed.notify_all();
        }
        let open = |state: &mut State| state.rounds == round && state.departed.is_none();
        let state =
            self.rendezvous.changed.wait_while(state, open).unwrap_or_else(PoisonError::into_inner);
        match state.departed {
            Some(rank) if state.rounds == round => Err(format!("rank {rank} has left").into()),
            _ => Ok(state.gathered.clone()),
        }
    }

    fn messenger(&self) -> Result<Box<dyn Messenger>, BootstrapError> {
        let (sender, inbox) = channel();
        lock(&self.rendezvous.state).inboxes[self.rank] = Some(sender);
        self.all_gather(&[0])?;
        let inboxes = lock(&self.rendezvous.state).inboxes.iter().flatten().cloned().collect();
        self.all_gather(&[0])?;
        Ok(Box::new(ThreadMessenger { rank: self.rank, inboxes, inbox }))
    }
}

impl Messenger for ThreadMessenger {
    fn send(&mut self, rank: usize, message: Vec<u8>) -> Result<(), BootstrapError> {
        let inbox = self.inboxes.get(rank).ok_or_else(|| format!("there is no rank {rank}"))?;
        inbox.send((self.rank, message)).map_err(|_| format!("rank {rank} has left").into())
    }

    fn receive(&mut self) -> Result<Option<Message>, BootstrapError> {
        Ok(self.inbox.try_recv().ok())
    }
}

impl std::fmt::Debug for ThreadBootstrap {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("ThreadBootstrap").finish_non_exhaustive()
    }
}

impl Drop for ThreadBootstrap {
    fn drop(&mut self) {
        lock(&self.rendezvous.state).departed.get_or_insert(self.rank);
        self.rendezvous.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_do_not_mix() {
        let rounds = |bootstrap: ThreadBootstrap| {
            let gather = |round| bootstrap.all_gather(&[round, bootstrap.rank() as u8]).unwrap();
            (0..200).all(|round| gather(round) == [round, 0, round, 1, round, 2])
        };
        assert_eq!(ThreadBootstrap::run(3, rounds).unwrap(), [true; 3]);
    }

    #[test]
    fn a_rank_that_leaves_is_named() {
        let mut ranks = ThreadBootstrap::create(2).unwrap();
        ranks.pop();
        assert_eq!(ranks[0].all_gather(&[0]).unwrap_err().to_string(), "rank 1 has left");
    }
}
