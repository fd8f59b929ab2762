//! The check against a model of the hardware, and against mutants of the built-ins' wiring.

mod chunks;
mod flows;
mod launches;
mod model;
mod mutation;
mod routes;

use msccl_algorithms::{Builtin, LoadOptions, load};
use msccl_compiler::{Form, Placement, Protocol, Rank, Variant, optimize};
use msccl_wiring::wired::Headers;
use msccl_wiring::{Connection, Crossing, Executable, Path, Paths, Rule, Wired, check, wire};
use std::sync::Arc;

const RANKS: usize = 4;

fn variant(name: &str, form: Form, instances: Option<u16>) -> Arc<Variant> {
    let options =
        LoadOptions { ranks: Some(RANKS), nodes: Some(2), instances, ..LoadOptions::default() };
    let schedule = load(name, &options).unwrap().schedule;
    Arc::new(optimize(&schedule.proofs()[0], form, &Placement::ALL).unwrap())
}

fn two_hosts() -> Paths {
    Paths::new([0, 0, 1, 1], Path::IDEAL, Path::Network(Crossing::ZeroCopy))
}

/// A built-in in every form, with and without flags in the data, on one host and on two.
fn wirings(name: &str) -> Vec<(String, Wired)> {
    let mut all = Vec::new();
    for form in Form::ALL {
        let variant = variant(name, form, None);
        let of_gpus = two_hosts().with_crossing(Crossing::GpuDirect);
        for (hosts, paths) in [(1, Paths::one_host(RANKS)), (2, two_hosts()), (2, of_gpus)] {
            for protocol in [Protocol::Ll, Protocol::Simple] {
                // GPUDirect wires Simple as any other crossing does.
                let is_new = protocol == Protocol::Ll || !paths.any(|it| it == Path::GPU_DIRECT);
                if is_new && (form != Form::Direct || (hosts, protocol) == (1, Protocol::Simple)) {
                    all.push((
                        format!("{name}, {form}, {protocol}, {hosts} hosts"),
                        wire(&variant, protocol, &paths),
                    ));
                }
            }
        }
    }
    all
}

#[test]
fn every_builtin_passes_the_check_and_is_safe_in_the_model() {
    for (name, wired) in Builtin::all().iter().flat_map(|builtin| wirings(builtin.name)) {
        assert_eq!(model::hazard(&wired), None, "{name}");
        assert_eq!(check(wired).err(), None, "{name}");
    }
}

#[test]
fn a_hosts_own_sum_leaves_before_the_headers_of_other_hosts_have_come() {
    for protocol in [Protocol::Ll, Protocol::Simple] {
        let wired =
            wire(&variant("reducescatter_rails", Form::Staged, None), protocol, &two_hosts());
        let crossing: Vec<_> =
            wired.messages.iter().filter(|it| it.outbox_slot.is_some()).collect();
        assert_eq!(crossing.len(), RANKS);
        for at in crossing.into_iter().map(|it| it.from.at) {
            let until_sent = &wired.block(at).steps[..=at.step as usize];
            let awaited = until_sent.iter().map(|it| it.awaits_headers).max();
            assert_eq!(awaited, Some(Headers::OfArenaPeers), "{protocol}, {at}");
        }
    }
}

#[test]
fn each_connection_has_the_best_protocol_that_its_path_allows() {
    let mut paths = Paths::new([0, 0, 0, 1], Path::IDEAL, Path::Network(Crossing::Staged));
    paths.set(Rank(2), Rank(0), Path::Peer { whole_lines: false, coherent: true });
    let variant = variant("allreduce_allpairs", Form::Staged, None);
    for (wanted, expected) in [
        (Protocol::Ll, [Protocol::Ll; 3]),
        (Protocol::Ll128, [Protocol::Ll128, Protocol::Simple, Protocol::Simple]),
    ] {
        let executable = check(wire(&variant, wanted, &paths)).unwrap().encode(Rank(0));
        let expected = (1..).map(Rank).zip(expected.map(Connection::Messages));
        assert_eq!(executable.connections, expected.collect::<Vec<_>>());
    }
}

#[test]
fn host_memory_carries_ll_and_simple_and_no_visit() {
    let mut paths = Paths::one_host(RANKS);
    paths.set(Rank(0), Rank(1), Path::HostMemory);
    let staged = variant("allreduce_allpairs", Form::Staged, None);
    for (wanted, carried) in [(Protocol::Ll, Protocol::Ll), (Protocol::Ll128, Protocol::Simple)] {
        let executable = check(wire(&staged, wanted, &paths)).unwrap().encode(Rank(0));
        let expected = [(Rank(1), carried), (Rank(2), wanted)];
        assert_eq!(
            executable.connections[..2],
            expected.map(|it| (it.0, Connection::Messages(it.1)))
        );
    }
    let direct = variant("allreduce_allpairs", Form::Direct, None);
    assert_eq!(check(wire(&direct, Protocol::Simple, &paths)).unwrap_err().rule, Rule::Path);
}

#[test]
fn a_peer_out_of_reach_cannot_be_touched() {
    let variant = variant("allreduce_allpairs", Form::Direct, None);
    for (protocol, paths) in
        [(Protocol::Simple, two_hosts()), (Protocol::Ll, Paths::one_host(RANKS))]
    {
        assert_eq!(check(wire(&variant, protocol, &paths)).unwrap_err().rule, Rule::Path);
    }
}

#[test]
fn gpu_direct_has_the_same_routes_and_moves_only_their_slots() {
    let variant = variant("allreduce_allpairs", Form::Staged, None);
    let layout =
        msccl_wiring::ArenaLayout::new(RANKS, 2, msccl_wiring::Processor::Cpu, Crossing::Staged);
    let arenas: Vec<_> = (0..RANKS as u64 + 3).map(|it| it << 40).collect();
    let [staged, direct] = [Crossing::Staged, Crossing::GpuDirect].map(|it| {
        let wired = wire(&variant, Protocol::Simple, &two_hosts().with_crossing(it));
        assert_eq!(model::hazard(&wired), None);
        check(wired).unwrap().encode(Rank(0))
    });
    assert_eq!(staged.routes, direct.routes);
    let mut moved = std::collections::BTreeSet::new();
    for (one, other) in
        staged.place(&layout, &arenas).into_iter().zip(direct.place(&layout, &arenas))
    {
        let crosses = one.kind == msccl_kernels::records::KIND_STAGING && one.peer >= 2;
        assert_eq!(
            (one.address != other.address, one.address as u32),
            (crosses, other.address as u32)
        );
        moved.extend(crosses.then_some((one.address >> 40, other.address >> 40)));
    }
    // Two peers' places in the outbox, and the inbox.
    assert_eq!(Vec::from_iter(moved), [(2, 6), (3, 6), (4, 5)]);
}

#[test]
fn an_executable_can_be_stored() {
    let wired = wire(&variant("allreduce_ring", Form::Staged, None), Protocol::Ll, &two_hosts());
    let executable = check(wired).unwrap().encode(Rank(1));
    assert!(!executable.routes.is_empty());
    let stored = serde_json::to_vec(&executable).unwrap();
    assert_eq!(serde_json::from_slice::<Executable>(&stored).unwrap(), executable);
}
