//! NCCL's logs and PyTorch's traces, which are written here as their sources write them.

use super::{calls_of, folder_of, job_of, ranked};
use crate::assert_refused;
use msccl::{Advice, Job};
use serde_json::{Value, json};
use std::io::Write;

/// Two hosts of two ranks. Each process has a communicator of all four, and one of its host's two.
fn log(with_init: bool) -> String {
    let mut text = String::new();
    for rank in 0..4 {
        let (host, local) = (rank / 2, rank % 2);
        let mut line = |rest: String| {
            text += &format!("node{host}:{}:77 [{local}] NCCL INFO {rest}\n", 100 + rank)
        };
        if with_init {
            line(format!(
                "comm 0xa0 rank {rank} nRanks 4 nNodes 2 localRanks 2 localRank {local} MNNVL 0"
            ));
            line(format!(
                "ncclCommInitRank comm 0xa0 rank {rank} nranks 4 cudaDev {local} nvmlDev {local} busId 3b000 commId 0x9f - Init COMPLETE"
            ));
            line(format!(
                "comm 0xb0 rank {local} nranks 2 cudaDev {local} busId 3b000 commId 0x7{host} - Init COMPLETE"
            ));
        }
        let mut call = |name: &str,
                        buffers: [&str; 2],
                        (count, datatype): (u64, u8),
                        root: u64,
                        comm: &str| {
            let [input, output] = buffers;
            line(format!(
                "{name}: opCount 1f sendbuff {input} recvbuff {output} count {count} datatype {datatype} op 0 root {root} comm {comm} stream 0x56"
            ));
        };
        let (all, pair) = ("0xa0 [nranks=4]", "0xb0 [nranks=2]");
        for _ in 0..3 {
            call("AllReduce", ["0x1000", "0x1000"], (1 << 24, 9), 0, all);
            call("AllGather", ["0x1000", "0x9000"], (256, 7), 0, pair);
        }
        call("Broadcast", ["0x1000", "0x1000"], (100, 0), 3, all);
        for peer in 0..4 {
            call("Send", ["0x1000", "(nil)"], (1000 * (1 + peer) + rank, 1), peer, all);
            call("Recv", ["(nil)", "0x9000"], (1000 * (1 + rank) + peer, 1), peer, all);
        }
        call("Send", ["0x1000", "(nil)"], (3000, 1), 1 - local, pair);
    }
    text
}

fn sorted_calls(advice: &Advice) -> Vec<(&str, u64, u64)> {
    let mut calls = calls_of(advice);
    calls.sort();
    calls
}

#[test]
fn a_log_gives_each_call_once_with_its_communicators_shape() {
    let advice = ranked(folder_of([log(true)]));
    let expected = [
        ("allgather", 2048, 6),
        ("allreduce", 32 << 20, 3),
        ("alltoallv", 16006, 1),
        ("broadcast", 100, 1),
        ("sendrecv", 4096, 2),
    ];
    assert_eq!(sorted_calls(&advice), expected);
    let of = |kind| advice.entries.iter().find(|it| it.kind.name() == kind).unwrap();
    let shape = |kind| (of(kind).ranks, of(kind).nodes, of(kind).communicators, of(kind).in_place);
    assert_eq!((shape("allreduce"), shape("allgather")), ((4, 2, 1, true), (2, 1, 2, false)));
    assert_eq!((of("broadcast").root, of("sendrecv").share), (Some(3), None));
    assert!(advice.entries[0].kind.name() == "allreduce" && advice.entries[0].share > Some(0.9));

    // Without the lines of INIT, no rank is known, and so no matrix of shares.
    let bare = ranked(folder_of([log(false)]));
    assert_eq!(
        sorted_calls(&bare),
        expected.map(|it| if it.0 == "alltoallv" { (it.0, 4 << 20, 1) } else { it })
    );
    assert_eq!((bare.entries[0].ranks, bare.entries[0].nodes), (4, 2));
}

#[test]
fn a_log_gives_the_same_however_it_was_captured() {
    let (text, folder) = (log(true), tempfile::tempdir().unwrap());
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    zipped.write_all(text.as_bytes()).unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(folder.path().join("job.out"), bytes).unwrap();
        serde_json::to_value(ranked(folder.path().join("job.out")).entries).unwrap()
    };
    let expected = read(text.as_bytes());
    for captured in [
        text.replace("node", "[rank3]: [2026-01-02 03:04:05] node").into_bytes(),
        text.replace('\n', "\r\nstep 1: loss 0.5 \u{fffd}\r\n").into_bytes(),
        text.replacen("node", "\x1b[36m(worker)\x1b[0m \x1b[1mnode", 5).into_bytes(),
        text.replace("0x56\n", "0x56 ").into_bytes(),
        [b"\xef\xbb\xbf", text.as_bytes(), b"\xff\n"].concat(),
        [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
        zipped.finish().unwrap(),
    ] {
        assert_eq!(read(&captured), expected);
    }
    let cut = ranked(folder_of([
        text + "node0:100:77 [0] NCCL INFO AllReduce: opCount 2 sendbuff 0x1000 recvbuff 0x10"
    ]));
    assert!(cut.notes[0].contains("damaged or unknown: 1"), "{:?}", cut.notes);
    assert_refused(
        Job::open([folder_of(["node0:100:77 [0] NCCL INFO Bootstrap: Using eth0"])]),
        "NCCL_DEBUG_SUBSYS=INIT,COLL",
    );
}

/// Of a job of 16 ranks, in which 0 and 8 form a group. Rank 8 is late for the sums.
fn trace(rank: usize, has_host: bool) -> Value {
    let mut events = vec![
        json!({"ph": "M", "name": "process_name", "pid": "Spans", "args": {"name": "python", "dtype": [7]}}),
    ];
    let mut call = |name: &str,
                    dtype: &str,
                    (inputs, outputs): (u64, u64),
                    splits: &str,
                    time_us: Option<u64>| {
        let id = events.len();
        let args = json!({
            "External id": id, "Collective name": name, "dtype": dtype, "In msg nelems": inputs, "Out msg nelems": outputs,
            "In split size": splits, "Out split size": splits, "Group size": 2, "Process Group Name": "3",
            "Process Group Description": "mesh_dp", "Process Group Ranks": "[0, 8]",
        });
        let kernel = |dur| json!({"ph": "X", "cat": "kernel", "name": "ncclDevKernel_Generic", "ts": id, "dur": dur, "args": args});
        events.extend(time_us.map(kernel));
        events.extend(has_host.then(|| json!({"ph": "X", "cat": "cpu_op", "name": "record_param_comms", "ts": id, "dur": 7.5, "args": args})));
    };
    for _ in 0..6 {
        call(
            "allreduce",
            "BFloat16",
            (1 << 20, 1 << 20),
            "[]",
            Some(if rank == 8 { 100 } else { 900 }),
        );
        call("wait", "Byte", (0, 0), "[]", None);
    }
    call("_allgather_base", "Float", (100, 200), "[]", Some(30));
    call("reduce_scatter_tensor_coalesced", "Long", (20, 10), "[]", Some(20));
    call("all_to_allv", "Half", (4000, 4000), "[1, 3]", Some(10));
    json!({"schemaVersion": 1, "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": 16}, "traceEvents": events})
}

#[test]
fn traces_give_the_calls_their_kernels_times_and_the_late_rank() {
    for has_host in [true, false] {
        let advice = ranked(folder_of([trace(0, has_host), trace(8, has_host)]));
        assert_eq!(
            calls_of(&advice),
            [
                ("allreduce", 2 << 20, 6),
                ("allgather", 800, 1),
                ("reducescatter", 160, 1),
                ("alltoallv", 12000, 1)
            ]
        );
        let sums = &advice.entries[0];
        assert_eq!(
            (sums.ranks, sums.nodes, sums.measured_us, sums.waiting_us),
            (2, 2, Some(500.0), Some(400.0))
        );
        assert_eq!(
            (sums.late_ranks[0].rank, &*sums.late_ranks[0].communicator),
            (1, "3 from rank 0 (mesh_dp)")
        );
    }
}

#[test]
fn traces_that_cannot_be_used_say_why() {
    let (whole, refused) = (trace(0, true), |files: &[String], cause| {
        assert_refused(Job::open([folder_of(files)]), cause)
    });
    let text = whole.to_string();
    refused(&[json!({"traceEvents": [{"name": "gloo:all_reduce"}]}).to_string()], "MSCCL_RECORD");
    refused(&[text.clone(), text.clone()], "another trace is of rank 0 too");
    refused(&[text.replace("BFloat16", "Odd")], "`allreduce` has no valid `dtype`");
    refused(&[text.replace("\"Group size\":2", "\"Group size\":0")], "`Group size`");
    refused(&[text[..text.len() - 9].to_owned()], "EOF while parsing");
    let record = job_of((1, 1), |_| vec![]);
    assert_refused(Job::open([folder_of([&text]).path(), record.path()]), "one kind of file");

    let mut replayed = whole;
    replayed["traceEvents"]
        .as_array_mut()
        .unwrap()
        .push(json!({"cat": "kernel", "name": "ncclDevKernel_AllReduce", "dur": 5, "args": {}}));
    assert!(ranked(folder_of([replayed])).notes[0].contains("a graph's replay"));
}
