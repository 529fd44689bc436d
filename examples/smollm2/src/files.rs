//! Where the model's files come from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::hub::Repository;

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub enum Files {
    Folder(PathBuf),
    Hub(Repository),
}

impl Files {
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        let Some(folder) = folder else { return Repository::new(MODEL).map(Self::Hub) };
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        Ok(Self::Folder(folder.into()))
    }

    /// Finds or downloads a file, and names it in any error of `read`.
    pub fn read<T>(&self, name: &str, read: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let (path, advice) = match self {
            Self::Folder(folder) => (folder.join(name), ""),
            Self::Hub(repository) => (repository.file(name)?, " (delete it to download it again)"),
        };
        ensure!(path.is_file(), "there is no file {}", path.display());
        read(&path).with_context(|| format!("cannot read {}{advice}", path.display()))
    }
}
