//! What start-up leaves open to the network, and what it sends there.

use crate::*;
use msccl_executor::internal::{Interrupt, Lifecycle, Start};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::ops::Range;

/// Where an id's bytes have its secret and its port.
const SECRET: Range<usize> = 8..40;
const PORT: Range<usize> = 56..58;
/// The bytes with which a caller opens, and those with which a listener that knows it answers.
const HELLO: usize = 48;
const CHALLENGE_AND_PROOF: usize = 49;

/// The local addresses of this process's listening TCP sockets, as the kernel writes them.
fn open_ports() -> Vec<String> {
    let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> = descriptors.filter_map(|it| it.path().read_link().ok()).collect();
    let read = |name| std::fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default();
    let listening = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_own = own.contains(&format!("socket:[{}]", fields[9]).into());
        (fields[3] == "0A" && is_own).then(|| fields[1].to_owned())
    };
    (read("tcp") + &read("tcp6")).lines().filter_map(listening).collect()
}

#[test]
fn a_job_on_one_host_closes_its_ports_and_still_meets() {
    on_ranks(3, |me| {
        let id = me.id("id");
        if me.rank == 0 {
            assert_eq!(open_ports().len(), 1, "an id's rendezvous must be open to other hosts");
        }
        let start = Start { options: options(&[]), interrupt: Interrupt::default() };
        let comm = Communicator::join(&id, me.rank, 3, &cpu(), &start.options).unwrap();
        assert_eq!(open_ports(), [""; 0]);

        let buffer = cpu().allocate_shared(4096).unwrap();
        let _window = comm.register_window(buffer.address(), buffer.len()).unwrap();
        comm.suspend().and_then(|()| comm.resume()).unwrap();
        let split = comm.split(Some(0), -(me.rank as i32)).unwrap().unwrap();
        let id = me.id("growth");
        let grown = match me.rank {
            2 => Communicator::join(&id, 2, 3, &cpu(), &start.options),
            _ => comm.shrink(&[2], &start).and_then(|it| it.grow(Some(id), 3, &start)),
        };
        for comm in [&comm, &split, &grown.unwrap()] {
            sum(comm, &buffer, 1000).unwrap();
            assert_eq!(open_ports(), [""; 0]);
        }
    });
}

/// The same id, but for a listener of the test's own.
fn redirected(id: &UniqueId) -> (UniqueId, TcpListener) {
    let (mut bytes, listener) = (id.to_bytes(), TcpListener::bind("127.0.0.1:0").unwrap());
    bytes[PORT].copy_from_slice(&listener.local_addr().unwrap().port().to_le_bytes());
    (UniqueId::from_bytes(&bytes).unwrap(), listener)
}

fn connect_to(id: &UniqueId) -> TcpStream {
    let port = u16::from_le_bytes(id.to_bytes()[PORT].try_into().unwrap());
    TcpStream::connect(("127.0.0.1", port)).unwrap()
}

/// Passes bytes on until the sender closes, and gives them.
fn relay(mut from: &TcpStream, mut to: &TcpStream) -> Vec<u8> {
    let (mut all, mut part) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = from.read(&mut part) {
        all.extend(&part[..count]);
        let _ = to.write_all(&part[..count]);
    }
    let _ = to.shutdown(Shutdown::Write);
    all
}

fn holds(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|it| it == part)
}

/// Rank 1 joins through a relay in rank 0's process.
#[test]
fn a_recorded_join_shows_no_key_and_cannot_be_played_again() {
    on_ranks(2, |me| {
        let join = |id| Communicator::join(&id, me.rank, 2, &cpu(), &options(&[])).unwrap();
        if me.rank == 1 {
            let id = UniqueId::from_bytes(&me.await_post("id").try_into().unwrap()).unwrap();
            return small_sum(&join(id), 10).unwrap();
        }
        let id = UniqueId::new().unwrap();
        let (by_relay, listener) = redirected(&id);
        me.post("id", &by_relay.to_bytes());
        let (caller, rendezvous) = (listener.accept().unwrap().0, connect_to(&id));
        let (sent, answered) = std::thread::scope(|scope| {
            let answered = scope.spawn(|| relay(&rendezvous, &caller));
            (relay(&caller, &rendezvous), answered.join().unwrap())
        });
        for bytes in [&sent, &answered] {
            assert!(!holds(bytes, &id.to_bytes()[SECRET][..8]), "the secret was sent");
            assert!(!holds(bytes, b"\"key\""), "a mailbox's key was sent in the clear");
        }
        let mut again = connect_to(&id);
        again.write_all(&sent[..HELLO]).unwrap();
        again.read_exact(&mut [0; CHALLENGE_AND_PROOF]).unwrap();
        again.write_all(&sent[HELLO..]).unwrap();
        assert!(!matches!(again.read(&mut [0]), Ok(1)), "the recorded proof was accepted");
        small_sum(&join(id), 10).unwrap();
    });
}

#[test]
fn a_listener_that_cannot_prove_the_secret_is_told_nothing() {
    on_ranks(1, |_| {
        // With another secret, the id is not that of this process's own rendezvous.
        let mut bytes = UniqueId::new().unwrap().to_bytes();
        bytes[SECRET.start] ^= 1;
        let (id, listener) = redirected(&UniqueId::from_bytes(&bytes).unwrap());
        let accept_anyone = std::thread::spawn(move || {
            let (mut caller, mut heard) = (listener.accept().unwrap().0, Vec::new());
            caller.write_all(&[1; CHALLENGE_AND_PROOF]).unwrap();
            caller.read_to_end(&mut heard).map(|_| heard)
        });
        let joined = Communicator::join(&id, 1, 2, &cpu(), &options(&[]));
        let heard = accept_anyone.join().unwrap().unwrap();
        assert!(heard.len() == HELLO && !holds(&heard, &bytes[SECRET][..8]), "{heard:?}");
        assert_says(joined, &["lost the process that made the unique id"]);
    });
}
