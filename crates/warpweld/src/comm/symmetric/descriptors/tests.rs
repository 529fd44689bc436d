//! Tests of passing descriptors. Every client here connects to a socket that the test itself has made.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

use super::*;
use crate::comm::bootstrap::{Bootstrap, ThreadBootstrap};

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
    let timeout = Timespec::try_from(TIMEOUT).unwrap();
    assert_eq!(poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&timeout)), Ok(1));
}

fn outsider(endpoint: &Endpoint) -> OwnedFd {
    let socket = socket().unwrap();
    while net::connect(&socket, &endpoint.address().unwrap()) == Err(Errno::AGAIN) {
        std::thread::sleep(RETRY_INTERVAL);
    }
    socket
}

#[test]
fn each_of_64_ranks_gets_every_descriptor() {
    ThreadBootstrap::run(64, |bootstrap| {
        let (_server, endpoint) = Server::start(file_of(bootstrap.rank() as u8)).unwrap();
        let all = bootstrap.all_gather(bytemuck::bytes_of(&endpoint)).unwrap();
        let all: &[Endpoint] = bytemuck::cast_slice(&all);
        assert!(all.iter().map(|endpoint| byte_in(endpoint.fetch().unwrap())).eq(0..64));
        bootstrap.all_gather(&[0]).unwrap();
    })
    .unwrap();
}

#[test]
fn a_caller_without_the_secret_gets_nothing() {
    let (_server, endpoint) = Server::start(file_of(7)).unwrap();
    let mut nearly = endpoint.request;
    nearly[23] ^= 1;
    let longer = [&endpoint.request[..], &[0]].concat();
    for words in [&nearly[..], &endpoint.request[..23], &longer, &endpoint.reply, &[]] {
        let socket = outsider(&endpoint);
        net::send(&socket, words, SendFlags::NOSIGNAL).unwrap();
        wait_for(&socket);
        assert_eq!(net::recv(&socket, &mut [0; 64], RecvFlags::empty()), Ok((0, 0)));
    }
    assert_eq!(byte_in(endpoint.fetch().unwrap()), 7);
}

#[test]
fn silent_callers_hold_up_neither_members_nor_the_end() {
    let (server, endpoint) = Server::start(file_of(7)).unwrap();
    let _crowd: Vec<_> = (0..3 * MOST_WAITING).map(|_| outsider(&endpoint)).collect();
    drop(outsider(&endpoint));
    assert_eq!(byte_in(endpoint.fetch().unwrap()), 7);
    drop(server);
    assert_eq!(endpoint.fetch().unwrap_err().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn nothing_is_taken_from_an_impostor() {
    let endpoint = Endpoint::random().unwrap();
    let listener = endpoint.listen().unwrap();
    let member = std::thread::spawn(move || endpoint.fetch());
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
    let endpoint = Endpoint::random().unwrap();
    let _listener = endpoint.listen().unwrap();
    let outcome = endpoint.fetch_by(Instant::now() + Duration::from_millis(50));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
}
