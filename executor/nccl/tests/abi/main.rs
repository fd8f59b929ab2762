//! The library as C sees it, on the CPU back end. The checks are in the C files beside this one.

#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

const HEADER: &str = include_str!("../../include/nccl.h");

/// What PyTorch 2.11's `libtorch_cuda.so` imports, less the prefix.
const PYTORCH: &str = "GetVersion GetUniqueId GetErrorString GetLastError CommInitRank \
    CommInitRankConfig CommInitRankScalable CommInitAll CommSplit CommShrink CommFinalize \
    CommDestroy CommAbort CommGetAsyncError CommCount CommUserRank AllReduce AllGather \
    ReduceScatter Broadcast Bcast Reduce AlltoAll Send Recv GroupStart GroupEnd GroupSimulateEnd \
    RedOpCreatePreMulSum RedOpDestroy MemAlloc MemFree CommRegister CommDeregister \
    CommWindowRegister CommWindowDeregister DevCommCreate DevCommDestroy";
/// What nccl-tests 2.19 and rccl-tests import besides.
const BENCHMARKS: &str =
    "Gather Scatter CommQueryProperties TeamLsa AllToAll AllToAllv AlltoAllv AllReduceWithBias";

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnccl.so")
}

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("abi");
    let draft = program.with_extension(std::process::id().to_string());
    let mut compile = Command::new("cc");
    compile.current_dir(env!("CARGO_MANIFEST_DIR"));
    compile.args(["-std=gnu11", "-Wall", "-Wextra", "-Werror", "-pthread", "-Iinclude"]);
    compile.args(
        ["ranks", "calls", "faults", "lifecycle", "resources", "uneven"]
            .map(|it| format!("tests/abi/{it}.c")),
    );
    assert!(compile.arg(library()).arg("-o").arg(&draft).status().unwrap().success());
    std::fs::rename(draft, &program).unwrap();
    program
});

fn run(check: &str, ranks: &str, kind: &str) {
    let mut command = Command::new(&*PROGRAM);
    // The program asks for libnccl.so.2, which no file is called: only the soname satisfies that.
    command.args([check, ranks, kind]).env_clear().env("LD_PRELOAD", library());
    command.env("MSCCL_BACKEND", "cpu").env("NCCL_SOCKET_IFNAME", "lo");
    command.env("MSCCL_CACHE_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("abi-cache"));
    let output = command.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "as {kind}: {}\n{printed}", output.status);
    assert_eq!(printed, "", "as {kind}");
}

macro_rules! checks {
    ($($check:ident: $ranks:literal as $($kind:ident),+;)*) => {$(
        #[test]
        fn $check() {
            $(run(stringify!($check), stringify!($ranks), stringify!($kind));)+
        }
    )*};
}

checks! {
    collectives_are_right: 3 as threads, processes;
    transfers_are_right: 3 as threads, processes;
    counts_on_the_device_are_right: 3 as threads, processes;
    a_loaded_all_to_all_carries_uneven_shares: 4 as threads, processes;
    tokens_go_to_their_experts_and_back: 3 as threads, processes;
    rows_by_expert_follow_a_table_in_two_halves: 3 as threads, processes;
    passing_the_capacity_is_an_error: 1 as threads;
    ops_and_types_have_their_numbers: 2 as processes;
    a_loaded_schedule_runs: 3 as threads, processes;
    split_orders_by_key: 3 as threads, processes;
    registered_memory_is_right: 2 as threads, processes;
    one_thread_drives_all_ranks: 1 as threads;
    bad_arguments_are_errors: 1 as threads;
    the_properties_show_no_device_api: 2 as threads;
    unsupported_calls_say_so: 1 as threads;
    groups_work_during_exit: 1 as threads;
    another_count_is_an_asynchronous_error: 2 as threads, processes;
    abort_frees_a_waiting_call: 2 as threads, processes;
    a_rank_that_cannot_start_tells_the_others: 2 as processes;
    a_mismatch_says_what_differs: 2 as processes;
    a_refused_call_is_not_answered_by_the_next: 2 as processes;
    a_call_of_no_elements_needs_no_peer: 3 as threads, processes;
    overlapping_buffers_are_right_or_refused: 3 as processes;
    a_loaded_schedule_refuses_what_it_would_not_obey: 2 as processes;
    a_non_blocking_start_can_be_aborted: 2 as processes;
    non_blocking_communicators_work: 3 as threads, processes;
    survivors_shrink_past_a_dead_rank: 4 as processes;
    a_revoked_communicator_still_splits: 2 as processes;
    new_ranks_join_a_grown_communicator: 4 as threads, processes;
    suspending_frees_the_arena: 2 as processes;
    ranks_meet_at_nccl_comm_id: 3 as processes;
    a_forked_child_harms_nobody: 2 as processes;
    configured_calls_are_the_plain_ones: 2 as processes;
    unused_ids_cost_no_thread_or_descriptor: 1 as threads;
    many_communicators_hold_no_descriptors: 64 as threads, processes;
    later_calls_allocate_nothing: 8 as threads, processes;
    loading_and_unloading_schedules_leaks_nothing: 2 as processes;
    a_thousand_communicators_leak_nothing: 2 as processes;
}

#[test]
#[ignore = "needs UCX"]
fn hosts_survive_a_fork_and_leave_signals_alone() {
    run("hosts_survive_a_fork_and_leave_signals_alone", "2", "processes");
}

#[test]
#[ignore = "needs UCX"]
fn hosts_share_sockets_among_communicators() {
    run("hosts_share_sockets_among_communicators", "6", "processes");
}

#[test]
fn all_that_is_imported_or_declared_is_exported() {
    assert_eq!(PYTORCH.split(' ').count(), 38);
    let imported = PYTORCH.split(' ').chain(BENCHMARKS.split(' ')).map(|it| format!("nccl{it}"));
    let declaration =
        |line: &str| Some(line.strip_prefix("ncclResult_t ")?.split_once('(')?.0.into());
    let declared: Vec<String> = HEADER.lines().filter_map(declaration).collect();
    assert!(declared.contains(&"mscclRunAlgo".into()));
    // SAFETY: the library has no initialisers, and nothing in it is called.
    unsafe {
        let library = libloading::Library::new(library()).unwrap();
        for name in imported.chain(declared) {
            assert!(library.get::<*const ()>(name.as_bytes()).is_ok(), "{name} is missing");
        }
    }
}
