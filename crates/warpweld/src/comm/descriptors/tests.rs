//! Every stranger here calls a socket that the test itself has made.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::{Bootstrap, ThreadBootstrap};

fn file_of(byte: u8) -> OwnedFd {
    let file = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(&[byte], 0).unwrap();
    file.into()
}

fn byte_in(descriptor: OwnedFd) -> u8 {
    assert!(rustix::io::fcntl_getfd(&descriptor).unwrap().contains(rustix::io::FdFlags::CLOEXEC));
    let mut byte = [0];
    File::from(descriptor).read_exact_at(&mut byte, 0).unwrap();
    byte[0]
}

fn wait_for(socket: &OwnedFd) {
    let patience = Timespec::try_from(PATIENCE).unwrap();
    assert_eq!(poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&patience)), Ok(1));
}

fn stranger(invitation: &Invitation) -> OwnedFd {
    let socket = socket().unwrap();
    while net::connect(&socket, &invitation.address().unwrap()) == Err(Errno::AGAIN) {
        std::thread::sleep(RETRY_INTERVAL);
    }
    socket
}

#[test]
fn each_of_64_ranks_gets_every_descriptor() {
    ThreadBootstrap::run(64, |bootstrap| {
        let (_server, invitation) = Server::start(file_of(bootstrap.rank() as u8)).unwrap();
        let all = bootstrap.all_gather(bytemuck::bytes_of(&invitation)).unwrap();
        let all: &[Invitation] = bytemuck::cast_slice(&all);
        assert!(all.iter().map(|invitation| byte_in(invitation.fetch().unwrap())).eq(0..64));
        bootstrap.all_gather(&[0]).unwrap();
    })
    .unwrap();
}

#[test]
fn a_caller_without_the_secret_gets_nothing() {
    let (_server, invitation) = Server::start(file_of(7)).unwrap();
    let mut nearly = invitation.request;
    nearly[23] ^= 1;
    let longer = [&invitation.request[..], &[0]].concat();
    for words in [&nearly[..], &invitation.request[..23], &longer, &invitation.reply, &[]] {
        let socket = stranger(&invitation);
        net::send(&socket, words, SendFlags::NOSIGNAL).unwrap();
        wait_for(&socket);
        assert_eq!(net::recv(&socket, &mut [0; 64], RecvFlags::empty()), Ok((0, 0)));
    }
    assert_eq!(byte_in(invitation.fetch().unwrap()), 7);
}

#[test]
fn silent_callers_hold_up_neither_members_nor_the_end() {
    let (server, invitation) = Server::start(file_of(7)).unwrap();
    let _crowd: Vec<_> = (0..3 * MOST_WAITING).map(|_| stranger(&invitation)).collect();
    drop(stranger(&invitation));
    assert_eq!(byte_in(invitation.fetch().unwrap()), 7);
    drop(server);
    assert_eq!(invitation.fetch().unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn nothing_is_taken_from_an_impostor() {
    let invitation = Invitation::random().unwrap();
    let listener = invitation.listen().unwrap();
    let member = std::thread::spawn(move || invitation.fetch());
    wait_for(&listener);
    let caller = net::accept_with(&listener, FLAGS).unwrap();
    wait_for(&caller);
    let mut echo = Secret::default();
    net::recv(&caller, &mut echo, RecvFlags::empty()).unwrap();
    send(&caller, &echo, &file_of(7)).unwrap();
    assert!(member.join().unwrap().unwrap_err().to_string().contains("not come from the group"));
}

#[test]
fn a_silent_owner_is_given_up_on() {
    let invitation = Invitation::random().unwrap();
    let _listener = invitation.listen().unwrap();
    let outcome = invitation.fetch_by(Instant::now() + Duration::from_millis(50));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
}
