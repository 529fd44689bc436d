//! Writes an output file. It appears whole or not at all, and never replaces an input.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::{flag, low_level};

/// The bytes that are written between two checks for a signal.
const CHUNK_BYTES: usize = 8 << 20;

static STDOUT_IS_TAKEN: AtomicBool = AtomicBool::new(false);

/// Whether a result goes to standard output, so that nothing else may be printed there.
pub fn is_stdout_taken() -> bool {
    STDOUT_IS_TAKEN.load(SeqCst)
}

/// A checked path to which a file will be written.
pub struct Destination {
    /// The path as the user spelled it.
    path: PathBuf,
    kind: Kind,
    /// The identity of the file that is already at that path.
    identity: Option<Identity>,
}

/// A device and an inode, which every link to a file and every spelling of its path share.
type Identity = (u64, u64);

fn identity(file: &Metadata) -> Identity {
    (file.dev(), file.ino())
}

#[derive(PartialEq)]
enum Kind {
    /// Standard output. Opening its path again would lose the position that the shell gave it.
    Stdout,
    /// A pipe, a device, or an open file that has no name. It is written directly, because a rename
    /// cannot replace it.
    Stream,
    /// A regular file, which is replaced by a rename. The path has no links in it.
    File(PathBuf),
}

impl Destination {
    /// Refuses a path that is one of `inputs`, or that is protected against writing.
    pub fn new<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let old = fs::metadata(path).ok();
        let kind = Self::kind(path, old.as_ref(), inputs);
        let kind = kind.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.into(), kind, identity: old.as_ref().map(identity) })
    }

    fn kind<'a>(
        path: &Path,
        old: Option<&Metadata>,
        inputs: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Kind> {
        let Some(old) = old else { return new_file(path).map(Kind::File) };
        let is_output =
            |file: io::Result<Metadata>| file.is_ok_and(|file| identity(&file) == identity(old));
        ensure!(!old.is_dir(), "it is a folder");
        let mut inputs = inputs.into_iter().filter(|_| old.is_file());
        if let Some(input) = inputs.find(|input| is_output(fs::metadata(input))) {
            bail!("it is the input {}; choose another output", input.display());
        }
        if is_output(
            io::stdout().as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata()),
        ) {
            STDOUT_IS_TAKEN.store(true, SeqCst);
            return Ok(Kind::Stdout);
        }
        if !old.is_file() {
            return Ok(Kind::Stream);
        }
        // Protection needs both checks: a rename ignores the file's permissions, and root can open
        // any file.
        ensure!(!old.permissions().readonly(), "it is read-only");
        File::options().write(true).open(path)?;
        Ok(fs::canonicalize(path).map_or(Kind::Stream, Kind::File))
    }

    /// Whether both would write the same file.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.identity == other.identity && (self.identity.is_some() || self.kind == other.kind)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        match &self.kind {
            Kind::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
            Kind::Stream => fs::write(&self.path, bytes),
            Kind::File(path) => Signals::defer(|is_stopped| replace(path, bytes, is_stopped)),
        }
        .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The real path of a file that does not exist yet. `path` may be a dangling link.
fn new_file(path: &Path) -> Result<PathBuf> {
    match fs::metadata(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        _ => ensure!(!path.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a folder"),
    }
    let path = std::path::absolute(path)?;
    let (folder, name) = path.parent().zip(path.file_name()).context("it names no file")?;
    match fs::read_link(&path) {
        Ok(target) => new_file(&folder.join(target)),
        Err(_) => Ok(fs::canonicalize(folder)?.join(name)),
    }
}

/// Writes a temporary file beside `path`, and renames it. It gives up as soon as `is_stopped`.
fn replace(path: &Path, bytes: &[u8], is_stopped: &dyn Fn() -> bool) -> io::Result<()> {
    let permissions =
        path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let mut file =
        tempfile::Builder::new().permissions(permissions).tempfile_in(path.with_file_name(""))?;
    let check_signals = || if is_stopped() { Err(io::ErrorKind::Interrupted) } else { Ok(()) };
    for chunk in bytes.chunks(CHUNK_BYTES) {
        check_signals()?;
        file.write_all(chunk)?;
    }
    file.as_file().sync_all()?;
    check_signals()?;
    file.persist(path)?;
    Ok(())
}

/// Keeps signals from ending the process while it has a temporary file.
#[derive(Default)]
struct Signals {
    may_end_at_once: Arc<AtomicBool>,
    received: Arc<AtomicUsize>,
}

impl Signals {
    fn register() -> io::Result<Self> {
        let signals = Self::default();
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, Arc::clone(&signals.received), signal as usize)?;
            flag::register_conditional_default(signal, Arc::clone(&signals.may_end_at_once))?;
        }
        // These two are ignored. After a hang-up the file is finished, as under `nohup`. Beyond
        // `ulimit -f`, the write fails with an error.
        for signal in [SIGHUP, SIGXFSZ] {
            flag::register(signal, Arc::default())?;
        }
        Ok(signals)
    }

    /// Runs `work`, which can ask whether a signal has come. Afterwards, that signal ends the process.
    fn defer(work: impl FnOnce(&dyn Fn() -> bool) -> io::Result<()>) -> io::Result<()> {
        static SIGNALS: LazyLock<io::Result<Signals>> = LazyLock::new(Signals::register);
        let signals = SIGNALS.as_ref().map_err(io::Error::kind)?;
        signals.may_end_at_once.store(false, SeqCst);
        let outcome = work(&|| signals.received.load(SeqCst) != 0);
        signals.may_end_at_once.store(true, SeqCst);
        match signals.received.load(SeqCst) {
            0 => outcome,
            signal => low_level::emulate_default_handler(signal as i32),
        }
    }
}
