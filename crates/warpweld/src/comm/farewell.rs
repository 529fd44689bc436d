//! How ranks in different processes tell each other that they have let go of symmetric memory.
//!
//! The bootstrap is gone by then, and a wait on it could not be given a deadline.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use warpweld_kernels::collective::workspace::MAX_RANKS;

use super::agree;
use super::bootstrap::Bootstrap;
use super::replica::{Mapping, Replica};
use crate::Device;
use crate::backend::share::{Attempt, SetupError};
use crate::backend::{DEFAULT_STREAM, unique_number};

/// A word from each rank, set when it will touch the memory no more.
type Words = [u32; MAX_RANKS as usize];
pub(crate) const DEPARTURE_BYTES: usize = size_of::<Words>();

/// Where the processes of one host share memory.
pub(crate) const SHARED_FOLDER: &str = "/dev/shm";

pub(crate) struct Farewell {
    pub departures: Departures,
    pub rank: usize,
    /// The ranks in other address spaces.
    pub awaited: Vec<usize>,
}

/// Where the ranks' words are.
pub(crate) enum Departures {
    /// At this offset in every copy. That serves multicast, where a copy only has to be out of use.
    InCopies(u64),
    /// In a nameless file that all ranks have open. Legacy IPC wants every handle closed before the
    /// memory is freed, and a rank cannot say so through a mapping that it has closed.
    InFile(File),
    /// The ranks share no file system, so none can learn that its copy may be freed.
    Nowhere,
}

impl Departures {
    /// Rank 0 makes the file, and removes its name once all have tried to open it.
    pub fn in_file(bootstrap: &dyn Bootstrap, folder: &Path) -> Attempt<Self> {
        let path = |name| -> PathBuf {
            folder.join(format!("warpweld-{:032x}", u128::from_le_bytes(name)))
        };
        let refused = |error| SetupError::refused(format!("{folder:?} cannot be used: {error}"));
        let (name, is_maker) = (unique_number().to_le_bytes(), bootstrap.rank() == 0);
        let made = if is_maker { create(&path(name)) } else { Ok(()) };
        let opened = agree::gather(bootstrap, made.map(|()| ((), name)).map_err(refused)).and_then(
            |((), names)| {
                let file = File::options().read(true).write(true).open(path(names[0]));
                agree::all(bootstrap, file.map_err(refused))
            },
        );
        if is_maker {
            // It is not there if making it failed, which all ranks have heard of.
            let _ = fs::remove_file(path(name));
        }
        match opened {
            Err(setback @ SetupError::Refused(_)) => {
                tracing::warn!(%setback, "memory shared by legacy IPC will stay until the process ends");
                Ok(Self::Nowhere)
            }
            opened => opened.map(Self::InFile),
        }
    }
}

fn create(path: &Path) -> io::Result<()> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?
        .write_all(&[0; DEPARTURE_BYTES])
}

impl Farewell {
    /// Closes the mappings, which no kernel may be using, and tells the other ranks. If telling them
    /// fails, they keep their copies.
    pub fn say(&self, device: &Device, mappings: Vec<Mapping>) {
        let (word, place) = ([1; 4], 4 * self.rank as u64);
        for mapping in mappings {
            if let (Mapping::Imported(memory), Departures::InCopies(offset)) =
                (&mapping, &self.departures)
            {
                let address = memory.address() + offset + place;
                // SAFETY: that rank keeps its copy until it has seen this word.
                let _ = unsafe { device.backend().write(DEFAULT_STREAM, address, &word) };
            }
        }
        if let Departures::InFile(file) = &self.departures {
            let _ = file.write_all_at(&word, place);
        }
    }

    /// Whether all the others have let go of this rank's copy, or `None` if that cannot be told.
    pub fn is_over(&self, Replica { memory, device, .. }: &Replica) -> Option<bool> {
        let mut words: Words = [0; _];
        let bytes = bytemuck::cast_slice_mut(&mut words);
        match &self.departures {
            Departures::InCopies(offset) => {
                let address = memory.address() + offset;
                // SAFETY: the copy is still allocated, and has room for the words there.
                unsafe { device.backend().read(DEFAULT_STREAM, address, bytes) }.ok()?;
            }
            Departures::InFile(file) => file.read_exact_at(bytes, 0).ok()?,
            Departures::Nowhere => return None,
        }
        Some(self.awaited.iter().all(|&rank| words[rank] != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ThreadBootstrap;

    #[test]
    fn the_file_serves_only_if_all_ranks_find_it_and_leaves_no_name() {
        let folder = std::env::temp_dir().join(format!("warpweld-{:x}", unique_number()));
        fs::create_dir(&folder).unwrap();
        let (here, elsewhere) = (folder.as_path(), &*folder.join("missing"));
        for folders in [[here, here], [here, elsewhere], [elsewhere, here]] {
            let made = ThreadBootstrap::run(2, |it| Departures::in_file(&it, folders[it.rank()]));
            for departures in made.unwrap() {
                let has_file = matches!(departures.unwrap(), Departures::InFile(_));
                assert_eq!(has_file, folders[0] == folders[1]);
            }
        }
        fs::remove_dir(&folder).expect("the folder is empty");
    }
}
