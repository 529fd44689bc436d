//! Hands a file descriptor to the group's other processes, and to nobody else.
//!
//! Its owner listens on an abstract Unix socket, which leaves nothing in the file system. Anybody on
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

/// The owner is listening before anybody hears of it, so this only has to cover a busy host.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(1);
/// Callers that have not spoken yet. Beyond this the oldest is dropped, and a member calls again.
const MOST_WAITING: usize = 64;
const BACKLOG: i32 = 128;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

type Secret = [u8; 24];

/// All that a member needs to fetch the descriptor.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Invitation {
    name: [u8; 16],
    request: Secret,
    /// Differs from the request, so that an impostor cannot echo it.
    reply: Secret,
}

/// Serves a descriptor until it is dropped.
pub(super) struct Server {
    stop: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Server {
    pub fn start(descriptor: OwnedFd) -> io::Result<(Self, Invitation)> {
        let invitation = Invitation::random()?;
        let listener = invitation.listen()?;
        let (stop, stopped) = UnixStream::pair()?;
        let thread =
            std::thread::Builder::new().name("warpweld-share".into()).spawn(move || {
                if let Err(error) = serve(&invitation, &descriptor, &listener, &stopped) {
                    tracing::warn!(%error, "a descriptor is no longer served");
                }
            })?;
        Ok((Self { stop, thread: Some(thread) }, invitation))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Unlike closing, this also works while a forked child has a copy of the socket.
        let _ = net::send(&self.stop, &[0], SendFlags::NOSIGNAL);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn serve(
    invitation: &Invitation,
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
        waiting.retain(|caller| answer(invitation, descriptor, caller) == Err(Errno::AGAIN));
        match net::accept_with(listener, FLAGS) {
            Ok(caller) if is_own_user(&caller) => waiting.push_back(caller),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            // Silent callers may have used up the process's descriptors.
            Err(error) => drop(waiting.pop_front().ok_or(error)?),
        }
        if waiting.len() > MOST_WAITING {
            waiting.pop_front();
        }
    }
}

fn answer(invitation: &Invitation, descriptor: &OwnedFd, caller: &OwnedFd) -> Result<(), Errno> {
    let mut request = Secret::default();
    let (_, length) = net::recv(caller, &mut request, RecvFlags::TRUNC)?;
    if length != request.len() || !equal(&request, &invitation.request) {
        return Err(Errno::ACCESS);
    }
    send(caller, &invitation.reply, descriptor)
}

fn send(socket: &OwnedFd, reply: &Secret, descriptor: &OwnedFd) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [descriptor.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(socket, &[IoSlice::new(reply)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

impl Invitation {
    fn random() -> io::Result<Self> {
        let mut bytes = [0u8; size_of::<Self>()];
        // A request this short is never filled only in part.
        rustix::io::retry_on_intr(|| {
            rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        })?;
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

    pub fn fetch(&self) -> io::Result<OwnedFd> {
        self.fetch_by(Instant::now() + PATIENCE)
    }

    fn fetch_by(&self, deadline: Instant) -> io::Result<OwnedFd> {
        use ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, WouldBlock};
        while Instant::now() < deadline {
            match self.call(deadline) {
                // A crowd of strangers has filled the backlog or pushed this call out, or a signal came.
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

/// Packets arrive whole, so nobody can hold up the other side with half a message.
fn socket() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

/// `rustix` cannot ask this, because its answer has no room for the pid 0 of another namespace.
fn is_own_user(socket: &OwnedFd) -> bool {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (to, mut size) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the call writes at most `size` bytes to `peer`.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, to, &mut size)
    };
    status == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

/// Takes the same time wherever they differ.
fn equal(one: &Secret, other: &Secret) -> bool {
    one.iter().zip(other).fold(0, |differ, (a, b)| std::hint::black_box(differ | (a ^ b))) == 0
}
