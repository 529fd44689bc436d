//! Hands a file descriptor to the group's other processes, and to nobody else.
//!
//! The descriptor's owner listens on an abstract Unix socket, which leaves nothing in the file system. Anybody on
//! the host can see that name and connect. So each side checks that the other has its user id, and
//! knows a secret that travelled through the bootstrap.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

/// How long a client tries. The owner listens before any client knows its name, so this time only has
/// to cover a busy host.
const TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// The most connections that have not sent a request yet. Beyond this the oldest is closed, and if it
/// was a rank's, that rank connects again.
const MOST_WAITING: usize = 64;
const BACKLOG: i32 = 128;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

type Secret = [u8; 24];

/// All that a rank needs to fetch the descriptor.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Endpoint {
    /// The random part of the socket's name.
    name: [u8; 16],
    /// The secret that the client sends.
    request: Secret,
    /// The secret that the server answers with. It is another, so that an impostor cannot echo it.
    reply: Secret,
}

/// Serves a descriptor until it is dropped.
pub(super) struct Server {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(descriptor: OwnedFd) -> io::Result<(Self, Endpoint)> {
        let endpoint = Endpoint::random()?;
        let listener = endpoint.listen()?;
        let (stop, stopped) = UnixStream::pair()?;
        let thread =
            std::thread::Builder::new().name("warpweld-share".into()).spawn(move || {
                if let Err(error) = serve(&endpoint, &descriptor, &listener, &stopped) {
                    tracing::warn!(%error, "a descriptor is no longer served");
                }
            })?;
        Ok((Self { stop, thread: Some(thread) }, endpoint))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Unlike closing the socket, sending a byte also works while a forked child has a copy of the socket.
        let _ = net::send(&self.stop, &[0], SendFlags::NOSIGNAL);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Answers clients until `stopped` becomes readable.
fn serve(
    endpoint: &Endpoint,
    descriptor: &OwnedFd,
    listener: &OwnedFd,
    stopped: &UnixStream,
) -> io::Result<()> {
    let mut waiting = VecDeque::<OwnedFd>::new();
    loop {
        let all = [stopped.as_fd(), listener.as_fd()].into_iter();
        let all = all.chain(waiting.iter().map(AsFd::as_fd));
        let mut events: Vec<_> =
            all.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut events, None))?;
        if !events[0].revents().is_empty() {
            return Ok(());
        }
        waiting.retain(|client| answer(endpoint, descriptor, client) == Err(Errno::AGAIN));
        match net::accept_with(listener, FLAGS) {
            Ok(client) if is_own_user(&client) => waiting.push_back(client),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            // Silent clients may have used up the process's descriptors.
            Err(error) => drop(waiting.pop_front().ok_or(error)?),
        }
        if waiting.len() > MOST_WAITING {
            waiting.pop_front();
        }
    }
}

/// Sends the descriptor if the client has sent the secret. `AGAIN` means that it has sent nothing yet.
fn answer(endpoint: &Endpoint, descriptor: &OwnedFd, client: &OwnedFd) -> Result<(), Errno> {
    let mut request = Secret::default();
    let (_, length) = net::recv(client, &mut request, RecvFlags::TRUNC)?;
    if length != request.len() || !equal(&request, &endpoint.request) {
        return Err(Errno::ACCESS);
    }
    send(client, &endpoint.reply, descriptor)
}

fn send(socket: &OwnedFd, reply: &Secret, descriptor: &OwnedFd) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [descriptor.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(socket, &[IoSlice::new(reply)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

impl Endpoint {
    fn random() -> io::Result<Self> {
        let mut bytes = [0u8; size_of::<Self>()];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(bytemuck::cast(bytes))
    }

    fn address(&self) -> Result<SocketAddrUnix, Errno> {
        let name = format!("warpweld-{:032x}", u128::from_le_bytes(self.name));
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    fn listen(&self) -> io::Result<OwnedFd> {
        let listener = socket()?;
        net::bind(&listener, &self.address()?)?;
        net::listen(&listener, BACKLOG)?;
        Ok(listener)
    }

    /// Fetches the descriptor from its owner.
    pub fn fetch(&self) -> io::Result<OwnedFd> {
        self.fetch_by(Instant::now() + TIMEOUT)
    }

    fn fetch_by(&self, deadline: Instant) -> io::Result<OwnedFd> {
        use ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
        while Instant::now() < deadline {
            match self.call(deadline) {
                // Other clients have filled the backlog or pushed this one out, or a signal came.
                Err(error)
                    if matches!(
                        error.kind(),
                        WouldBlock | Interrupted | BrokenPipe | ConnectionReset
                    ) => {}
                outcome => return outcome,
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        Err(ErrorKind::TimedOut.into())
    }

    fn call(&self, deadline: Instant) -> io::Result<OwnedFd> {
        let owner = socket()?;
        net::connect(&owner, &self.address()?)?;
        if !is_own_user(&owner) {
            return Err(io::Error::other("it belongs to another user"));
        }
        net::send(&owner, &self.request, SendFlags::NOSIGNAL)?;
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
        poll(&mut [PollFd::new(&owner, PollFlags::IN)], Some(&left.unwrap_or_default()))?;

        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut reply, mut control) = (Secret::default(), RecvAncillaryBuffer::new(&mut space));
        let parts = &mut [IoSliceMut::new(&mut reply)];
        if net::recvmsg(&owner, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
            return Err(ErrorKind::ConnectionReset.into());
        }
        if !equal(&reply, &self.reply) {
            return Err(io::Error::other("the answer did not come from the group"));
        }
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        descriptor.ok_or_else(|| io::Error::other("this process may have too many files open"))
    }
}

/// Opens a packet socket. Packets arrive whole, so nobody can stall the other side with half a message.
fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// Whether the other end has this process's user id. `rustix` cannot be used to ask, because its
/// result cannot hold the pid 0 that a process in another namespace has.
fn is_own_user(socket: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (to, mut size) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `size` bytes to `peer`.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut size)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

/// Compares two secrets in constant time.
fn equal(one: &Secret, other: &Secret) -> bool {
    one.iter().zip(other).fold(0, |differ, (a, b)| std::hint::black_box(differ | (a ^ b))) == 0
}
