use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::{Bootstrap, BootstrapError, Messenger};
use crate::comm::options::check_world;
use crate::{Error, Result, lock};

/// One of several ranks that are threads of this process.
///
/// If a rank drops its bootstrap, the others get an error in place of waiting for it.
pub struct ThreadBootstrap {
    rank: usize,
    table: Arc<Table>,
}

struct Table {
    size: usize,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    brought: Vec<Option<Vec<u8>>>,
    rounds: u64,
    /// The last round's result. It stands until every rank has come back for the next.
    gathered: Vec<u8>,
    gone: Option<usize>,
    /// Of the ranks' newest messengers.
    inboxes: Vec<Option<Sender<Letter>>>,
}

type Letter = (usize, Vec<u8>);

struct ThreadMessenger {
    rank: usize,
    inboxes: Vec<Sender<Letter>>,
    inbox: Receiver<Letter>,
}

impl ThreadBootstrap {
    /// One bootstrap for each of `ranks` threads, in rank order.
    pub fn create(ranks: usize) -> Result<Vec<Self>> {
        check_world(ranks)?;
        let (brought, inboxes) = (vec![None; ranks], vec![None; ranks]);
        let state = State { brought, rounds: 0, gathered: Vec::new(), gone: None, inboxes };
        let table =
            Arc::new(Table { size: ranks, state: Mutex::new(state), changed: Condvar::new() });
        Ok((0..ranks).map(|rank| Self { rank, table: Arc::clone(&table) }).collect())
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
        self.table.size
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<u8>, BootstrapError> {
        let mut state = lock(&self.table.state);
        let round = state.rounds;
        state.brought[self.rank] = Some(bytes.into());
        if state.gone.is_none() && state.brought.iter().all(Option::is_some) {
            state.gathered = state.brought.iter_mut().filter_map(Option::take).flatten().collect();
            state.rounds += 1;
            self.table.changed.notify_all();
        }
        let open = |state: &mut State| state.rounds == round && state.gone.is_none();
        let state =
            self.table.changed.wait_while(state, open).unwrap_or_else(PoisonError::into_inner);
        match state.gone {
            Some(rank) if state.rounds == round => Err(format!("rank {rank} has left").into()),
            _ => Ok(state.gathered.clone()),
        }
    }

    fn messenger(&self) -> Result<Box<dyn Messenger>, BootstrapError> {
        let (sender, inbox) = channel();
        lock(&self.table.state).inboxes[self.rank] = Some(sender);
        self.all_gather(&[0])?;
        let inboxes = lock(&self.table.state).inboxes.iter().flatten().cloned().collect();
        self.all_gather(&[0])?;
        Ok(Box::new(ThreadMessenger { rank: self.rank, inboxes, inbox }))
    }
}

impl Messenger for ThreadMessenger {
    fn send(&mut self, rank: usize, message: Vec<u8>) -> Result<(), BootstrapError> {
        let inbox = self.inboxes.get(rank).ok_or_else(|| format!("there is no rank {rank}"))?;
        inbox.send((self.rank, message)).map_err(|_| format!("rank {rank} has left").into())
    }

    fn receive(&mut self) -> Result<Option<Letter>, BootstrapError> {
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
        lock(&self.table.state).gone.get_or_insert(self.rank);
        self.table.changed.notify_all();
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
