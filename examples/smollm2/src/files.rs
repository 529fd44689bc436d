//! Finds the model's files, in a folder or on Hugging Face.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hf_hub::{HFClient, HFClientSync};

use crate::console::note;
use crate::progress::DownloadBar;

const OWNER: &str = "HuggingFaceTB";
const MODEL: &str = "SmolLM2-135M-Instruct";

pub enum Files {
    Folder(PathBuf),
    Hub(HFClient),
}

impl Files {
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        let Some(folder) = folder else { return Ok(Self::Hub(HFClient::new()?)) };
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        Ok(Self::Folder(folder.into()))
    }

    /// Finds or downloads a file, and passes it to `read`. An error of `read` gets the file's path.
    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let (path, advice) = match self {
            Self::Folder(folder) => (folder.join(name), ""),
            Self::Hub(client) => {
                let path = download(client, name).with_context(|| {
                    format!("cannot download {name} of {OWNER}/{MODEL}; --folder needs no network")
                })?;
                // The cache links to a blob, and deleting only the link would bring that back.
                (fs::canonicalize(path)?, " (delete it to download it again)")
            }
        };
        ensure!(path.is_file(), "there is no file {}", path.display());
        read(&path).with_context(|| format!("cannot read {}{advice}", path.display()))
    }
}

/// Returns the file's path in Hugging Face's cache. A file that is there already needs no network.
fn download(client: &HFClient, name: &str) -> Result<PathBuf> {
    let model = HFClientSync::from_inner(client.clone())?.model(OWNER, MODEL);
    let cached = || model.download_file().filename(name).local_files_only(true).send();
    if let Ok(path) = cached() {
        return Ok(path);
    }
    // Under a launcher every process comes here, and hf-hub's own lock gives up after ten seconds.
    fs::create_dir_all(client.cache_dir())?;
    let lock = File::open(client.cache_dir())?;
    lock.lock()?;
    Ok(cached().or_else(|_| {
        note(&format!("Downloading {name}"));
        model.download_file().filename(name).progress(DownloadBar::new()).send()
    })?)
}
