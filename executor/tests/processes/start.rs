//! The rendezvous, what the ranks compare, and what they share.

use crate::*;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;

const RING: &str = include_str!("../../../tests/formats/plans/ring.xml");

/// The secret lies after the eight bytes that mark an id.
fn with_another_secret(id: &UniqueId) -> UniqueId {
    let mut bytes = id.to_bytes();
    bytes[8] ^= 1;
    UniqueId::from_bytes(&bytes).unwrap()
}

#[test]
fn connections_without_the_secret_are_dropped_and_stall_nothing() {
    on_ranks(2, |me| {
        let id = me.id("id");
        let mut silent = Vec::new();
        if me.rank == 1 {
            let address = format!("{id:?}").replace("UniqueId at ", "");
            assert!(address.starts_with("127.0.0.1:"), "{address}");
            let connect = || TcpStream::connect(&address).unwrap();
            let mut talker = connect();
            talker.set_read_timeout(Some(TIMEOUT)).unwrap();
            talker.write_all(&[7; 48]).unwrap();
            assert_eq!(talker.read(&mut [0]).unwrap(), 0, "it was answered, not dropped");

            let impostor =
                Communicator::join(&with_another_secret(&id), 1, 2, &cpu(), &options(&[]));
            assert_says(impostor, &["refused this rank's id"]);

            // More than the listener keeps, some of them half-way through a header.
            silent.extend(std::iter::repeat_with(connect).take(300));
            silent.iter().step_by(7).for_each(|mut it| drop(it.write_all(&[1; 20])));
        }
        me.meet("crowded");
        let comm = Communicator::join(&id, me.rank, 2, &cpu(), &options(&[])).unwrap();
        small_sum(&comm, 100).unwrap();
    });
}

#[test]
fn ranks_that_differ_fail_at_start_up() {
    on_ranks(3, |me| {
        let file = |name: &str, text: &str| {
            let path = format!("{name}-{}.xml", me.rank);
            std::fs::write(&path, text).unwrap();
            path
        };
        let (ring, narrower) =
            (file("ring", RING), file("narrower", &RING.replace("\"1024\"", "\"2048\"")));
        let broken = file("broken", &RING.replacen("type=\"rrc", "type=\"nonsense", 1));
        for (turn, (name, usual, odd, complaint)) in [
            ("NCCL_PROTO", "", "^LL", "NCCL_PROTO"),
            ("NCCL_ALGO", "Ring", "Tree", "NCCL_ALGO"),
            ("MSCCL_ALGO", "", "allreduce_ring", "MSCCL_ALGO"),
            ("MSCCL_MAX_BLOCKS", "4", "8", "MSCCL_MAX_BLOCKS: rank 0 has `4`, and rank 2 has `8`"),
            ("MSCCL_XML_FILES", &ring, "", "the number of loaded schedules"),
            ("MSCCL_XML_FILES", &ring, &narrower, "the ranks differ"),
            ("MSCCL_XML_FILES", &ring, &broken, "nonsense"),
        ]
        .into_iter()
        .enumerate()
        {
            let options = options(&[(name, if me.rank == 2 { odd } else { usual })]);
            assert_says(me.join(&turn.to_string(), &options), &[complaint]);
        }
        // Only the paths differ.
        small_sum(&me.join("alike", &options(&[("MSCCL_XML_FILES", &ring)])).unwrap(), 999)
            .unwrap();
    });
}

#[test]
fn a_rank_that_never_joins_or_joins_twice_is_named() {
    on_ranks(2, |me| {
        let hasty = options(&[("MSCCL_TIMEOUT", "0.3")]);
        if me.rank == 0 {
            let alone = Communicator::join(&UniqueId::new().unwrap(), 0, 2, &cpu(), &hasty);
            assert_says(alone, &["rank 1 did not join within 300ms (MSCCL_TIMEOUT)"]);
        }
        let twins = Communicator::join(&me.id("twins"), 1, 2, &cpu(), &options(&[]));
        assert_says(twins, &["both say that they are rank 1"]);
        me.meet("end");
    });
}

/// A file without a name is gone with the last process that holds it, however that ends.
#[test]
fn shared_memory_is_private_and_has_no_name() {
    on_ranks(2, |me| {
        let comm = me.join("id", &options(&[])).unwrap();
        let buffer = cpu().allocate_shared(1 << 20).unwrap();
        let window = comm.register_window(buffer.address(), buffer.len()).unwrap();
        sum(&comm, &buffer, 1 << 18).unwrap();

        let shared_mappings = || -> Vec<String> {
            let all = std::fs::read_to_string("/proc/self/maps").unwrap();
            all.lines().filter(|line| line.contains(" rw-s ")).map(str::to_owned).collect()
        };
        let files = || -> Vec<_> {
            let open = std::fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| it.path());
            let is_ours = |to: PathBuf| to.to_string_lossy().starts_with("/memfd:msccl");
            let ours = open.filter(|it| it.read_link().is_ok_and(is_ours));
            ours.map(|it| it.metadata().unwrap()).collect()
        };
        // Each rank has an arena, a presence, a directory and a buffer, of which only the last stays open.
        assert_eq!((shared_mappings().len(), files().len()), (8, 1));
        assert!(shared_mappings().iter().all(|it| it.ends_with("/memfd:msccl (deleted)")));
        assert!(files().iter().all(|it| it.nlink() == 0 && it.mode() & 0o777 == 0o600));

        me.meet("looked");
        if me.rank == 1 {
            me.die();
        }
        assert_says(comm.split(None, 0), &["rank 1 has left"]);
        drop((comm, window, buffer));
        assert_eq!((shared_mappings().len(), files().len()), (0, 0));
    });
}

#[test]
fn the_log_shows_each_distinct_choice_once() {
    on_ranks(3, |me| {
        let (schedule, log) = (format!("{}.xml", me.rank), format!("{}.log", me.rank));
        std::fs::write(&schedule, RING).unwrap();
        let variables =
            [("MSCCL_XML_FILES", &*schedule), ("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_FILE", &log)];
        let comm = me.join("id", &options(&variables)).unwrap();
        // The file serves 1 KiB to 1 MiB.
        [3, 1000, 3, 1001, 3].into_iter().for_each(|count| small_sum(&comm, count).unwrap());

        let log = std::fs::read_to_string(&log).unwrap();
        let choices: Vec<_> =
            log.lines().filter(|it| it.contains("MSCCL INFO allreduce")).collect();
        let [small, loaded] = choices[..] else { panic!("{log}") };
        assert!(small.contains("of 12 bytes, in-place: allreduce_"), "{small}");
        assert!(small.contains("(built-in)"), "{small}");
        assert!(loaded.contains("of 4000 bytes") && loaded.contains(&schedule), "{loaded}");
        assert!(log.lines().all(|it| it.contains(&format!(" [{}] ", me.rank))), "{log}");
    });
}
