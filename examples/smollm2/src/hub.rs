//! Downloads from Hugging Face, into the cache that its own clients use.
//!
//! curl does the transfer: it knows the system's certificates and proxies, and costs no build time.

use std::env;
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// How many seconds the server may stay silent. A mirror may fetch a whole file before it answers.
const PATIENCE: &str = "300";
const QUIET: [&str; 2] = ["--silent", "--show-error"];

pub struct Repository {
    url: String,
    /// Holds `refs/main`, which names a commit, and that commit's files in `snapshots/COMMIT`.
    cache: PathBuf,
}

impl Repository {
    pub fn new(name: &str) -> Result<Self> {
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let cache =
            cache_root().context("there is no home folder; set HF_HOME, or use --folder")?;
        Ok(Self {
            url: format!("{}/{name}", endpoint.trim_end_matches('/')),
            cache: cache.join(format!("models--{}", name.replace('/', "--"))),
        })
    }

    /// A file that is in the cache needs no network.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.cached(name).map_or_else(|| self.fetch(name), Ok).with_context(|| {
            format!("cannot download {name} from {} to {}", self.url, self.cache.display())
        })
    }

    fn commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.cache.join("refs/main")).ok()?;
        Some(commit.trim().into()).filter(|commit: &String| is_commit(commit))
    }

    fn cached(&self, name: &str) -> Option<PathBuf> {
        let path = self.cache.join("snapshots").join(self.commit()?).join(name);
        path.is_file().then_some(path)
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        // Under a launcher every process comes here. One downloads, and the others wait for it.
        fs::create_dir_all(self.cache.join("refs"))?;
        let lock = File::open(&self.cache)?;
        lock.lock()?;
        if let Some(path) = self.cached(name) {
            return Ok(path);
        }
        // All files come from one commit, even if the branch moves between them.
        let commit = self.commit().map_or_else(|| self.resolve_main(name), Ok)?;
        let snapshot = self.cache.join("snapshots").join(&commit);
        fs::create_dir_all(&snapshot)?;

        // Renamed when whole, so that a broken download is never taken for the file.
        let (incomplete, path) =
            (self.cache.join(format!("{name}.incomplete")), snapshot.join(name));
        // The curl of a killed run may still be writing to the old one.
        let _ = fs::remove_file(&incomplete);
        crate::note(&format!("Downloading {name}"));
        download(&format!("{}/resolve/{commit}/{name}", self.url), &incomplete)
            .inspect_err(|_| drop(fs::remove_file(&incomplete)))?;
        fs::rename(&incomplete, &path)?;
        Ok(path)
    }

    /// Asks which commit the branch is at, and records it.
    fn resolve_main(&self, name: &str) -> Result<String> {
        // The hub names the commit, and the storage that it redirects to does not.
        let url = format!("{}/resolve/main/{name}", self.url);
        let headers = run(curl(&url).arg("--head").args(QUIET))?.to_lowercase();
        let commit = headers.lines().find_map(|line| line.strip_prefix("x-repo-commit:"));
        let commit = commit.unwrap_or_default().trim();
        ensure!(is_commit(commit), "the server's answer names no commit");
        fs::write(self.cache.join("refs/main"), commit)?;
        Ok(commit.into())
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn cache_root() -> Option<PathBuf> {
    let folder =
        |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let caches = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = || folder("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    folder("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")))
}

/// Fails on an HTTP error or a short body.
fn curl(url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--connect-timeout", PATIENCE, "--speed-time", PATIENCE, "--url", url]);
    curl.stdin(Stdio::null());
    curl
}

/// Gives its standard output.
fn run(curl: &mut Command) -> Result<String> {
    let end = curl.output().context("cannot run curl; install it, or use --folder")?;
    let complaint = String::from_utf8_lossy(&end.stderr);
    let cause =
        complaint.lines().next().map_or(format!("curl ended with {}", end.status), Into::into);
    ensure!(end.status.success(), cause);
    Ok(String::from_utf8_lossy(&end.stdout).into())
}

fn download(url: &str, to: &Path) -> Result<()> {
    let mut curl = curl(url);
    curl.args(["--location", "--output"]).arg(to);
    if io::stderr().is_terminal() {
        curl.arg("--progress-bar").stderr(Stdio::inherit());
    } else {
        curl.args(QUIET);
    }
    run(&mut curl).map(drop)
}
