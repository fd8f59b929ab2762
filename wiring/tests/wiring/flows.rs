//! The check of flows passes what is wired for the built-ins, and refuses mutants of that.

use super::*;
use msccl_kernels::records::*;
use msccl_wiring::flows::*;
use msccl_wiring::{ArenaLayout, Processor};

const FLOW_RANKS: usize = 6;
const SCHEDULES: [&str; 5] = [
    "alltoall_direct",
    "alltoall_bruck",
    "alltoall_pivot",
    "alltoall_three_step",
    "tests/by_the_next_rank.msccl",
];

/// Two hosts of three ranks. On the first, one pair has no peer access and one has no whole lines.
fn mixed_paths() -> Paths {
    let mut paths = Paths::new([0, 0, 0, 1, 1, 1], Path::IDEAL, Path::Network(Crossing::Staged));
    paths.set(Rank(0), Rank(1), Path::HostMemory);
    paths.set(Rank(1), Rank(2), Path::Peer { whole_lines: false, coherent: true });
    paths
}

fn gpu(warp_lanes: u32, line_lanes: u32) -> Processor {
    Processor::Gpu(launches::gpu(132, warp_lanes, line_lanes).unwrap())
}

fn wired(name: &str, paths: &Paths, processor: Processor, lengths: Lengths) -> Flows {
    let layout = ArenaLayout::new(
        FLOW_RANKS,
        paths.on_host_of(Rank(0)).count(),
        processor,
        Crossing::Staged,
    );
    let rules = if processor == Processor::Cpu { CarrierRules::SIMPLE } else { CarrierRules::ALL };
    wire_flows(&routes::routes(name, FLOW_RANKS).into(), paths, &layout, rules, lengths).unwrap()
}

fn all_flows() -> &'static [Flows] {
    static ALL: std::sync::LazyLock<Vec<Flows>> = std::sync::LazyLock::new(|| {
        let mut all = Vec::new();
        for (name, paths) in SCHEDULES
            .into_iter()
            .flat_map(|it| [(it, Paths::one_host(FLOW_RANKS)), (it, mixed_paths())])
        {
            for processor in [gpu(32, 8), gpu(64, 4), Processor::Cpu] {
                all.extend(
                    [Lengths::Short, Lengths::Any].map(|it| wired(name, &paths, processor, it)),
                );
                let may_be_eager = name == "alltoall_direct" && processor != Processor::Cpu;
                all.extend(may_be_eager.then(|| wired(name, &paths, processor, Lengths::Eager)));
            }
        }
        all
    });
    &ALL
}

/// `mutate` gets the flows, and a sender and the index of one of its links to another rank. It gives `None` where it
/// does not apply. Every mutant is refused under one of `rules`.
fn refused(rules: &[Rule], mutate: impl Fn(&mut Flows, usize, usize) -> Option<()>) {
    let mut mutants = 0;
    for flows in all_flows() {
        for (from, links) in flows.links.iter().enumerate() {
            for index in (0..links.len()).filter(|&it| links[it].to.index() != from) {
                let mut mutant = flows.clone();
                if mutate(&mut mutant, from, index).is_some() {
                    let fault = check_flows(mutant).err();
                    assert!(
                        fault.as_ref().is_some_and(|it| rules.contains(&it.rule)),
                        "{:?} from {from}: {fault:?}",
                        links[index]
                    );
                    mutants += 1;
                }
            }
        }
    }
    assert!(mutants >= 10, "only {mutants} mutants");
}

#[test]
fn both_ends_of_each_hop_name_the_same_ring() {
    let arenas: Vec<_> = (1..=FLOW_RANKS as u64 + 1).map(|it| it << 40).collect();
    for flows in all_flows() {
        let checked = check_flows(flows.clone()).unwrap();
        let mut ends = [Vec::new(), Vec::new()];
        for rank in 0..FLOW_RANKS as u32 {
            let table = checked.encode(Rank(rank as u16), &arenas).unwrap();
            for Leg { part, incoming, outgoing, .. } in &table.legs {
                for (side, (ring, pair)) in
                    [(incoming, (incoming.peer, rank)), (outgoing, (rank, outgoing.peer))]
                        .into_iter()
                        .enumerate()
                {
                    // Across a network, each end has the ring at offsets of its own, and the sender's proxy knows the receiver's.
                    let is_it = |it: &&NetworkRing| {
                        it.is_outgoing
                            && side == 1
                            && ring.header != 0
                            && (
                                it.part.source,
                                it.part.destination,
                                it.part.first_chunk,
                                it.local.peer,
                            ) == (part.source, part.destination, part.first_chunk, ring.peer)
                    };
                    let there =
                        table.network_rings.iter().find(is_it).map_or(*ring, |it| it.remote);
                    let offsets = [there.header, there.slots].map(|it| it as u32);
                    let ring = (
                        offsets,
                        there.slot_bytes,
                        there.slot_count,
                        there.protocol,
                        part.pieces.bytes,
                    );
                    ends[side].extend((there.header != 0).then_some((
                        pair,
                        part.source,
                        part.destination,
                        part.first_chunk,
                        ring,
                    )));
                }
            }
        }
        ends.iter_mut().for_each(|it| it.sort_unstable());
        assert!(!ends[0].is_empty() && ends[0] == ends[1]);
    }
}

#[test]
fn gpu_direct_moves_only_the_slots_of_rings_across_the_network() {
    let arenas: Vec<_> = (1..=FLOW_RANKS as u64 + 3).map(|it| it << 40).collect();
    let ends = |paths: Paths| {
        let flows = wired("alltoall_three_step", &paths, gpu(32, 8), Lengths::Any);
        let legs = check_flows(flows).unwrap().encode(Rank(1), &arenas).unwrap().legs;
        legs.into_iter().flat_map(|it| [(it.incoming, 1), (it.outgoing, 2)])
    };
    let mut moved = 0;
    for ((staged, side), (direct, _)) in
        ends(mixed_paths()).zip(ends(mixed_paths().with_crossing(Crossing::GpuDirect)))
    {
        let on_gpu = arenas[FLOW_RANKS + side] + u64::from(staged.slots as u32);
        let slots = if staged.peer >= 3 { on_gpu } else { staged.slots };
        assert_eq!(
            [direct.header, direct.slots, direct.flags, direct.credits],
            [staged.header, slots, staged.flags, staged.credits]
        );
        moved += usize::from(slots != staged.slots);
    }
    assert!(moved >= 2, "only {moved} rings cross the network");
}

#[test]
fn a_slow_pair_or_a_second_host_takes_nothing_from_other_pairs() {
    use {Carrier::*, Protocol::*};
    for (lengths, poor) in [(Lengths::Short, Ll), (Lengths::Any, Simple)] {
        let flows = wired("alltoall_direct", &mixed_paths(), gpu(32, 8), lengths);
        let carriers = [(0, 1), (1, 2), (0, 2), (0, 3), (4, 5)]
            .map(|it| flows.link(Rank(it.0), Rank(it.1)).unwrap().carrier);
        assert_eq!(
            carriers,
            [Ring(poor), Window(poor), Window(Ll128), Ring(Simple), Window(Ll128)]
        );
    }
}

#[test]
fn eager_calls_land_only_what_slow_pairs_bring() {
    let flows = wired("alltoall_direct", &mixed_paths(), gpu(32, 8), Lengths::Eager);
    let flows = check_flows(flows).unwrap();
    assert!(flows.eager_rings().is_some_and(|(_, packets)| packets >= 256));
    for (rank, slow) in [(0, vec![1, 3, 4, 5]), (1, vec![0, 2, 3, 4, 5]), (4, vec![0, 1, 2])] {
        let table = flows.encode(Rank(rank), &[1 << 40; FLOW_RANKS + 1]).unwrap();
        let peers = |end: fn(&Leg) -> RingEnd| {
            table.slow_pairs().iter().map(|it| end(it).peer).collect::<Vec<_>>()
        };
        assert_eq!([peers(|it| it.incoming), peers(|it| it.outgoing)], [slow.clone(), slow]);
    }
}

#[test]
fn a_landing_is_misplaced_or_lacks_ll128() {
    refused(&[Rule::Slots], |flows, from, index| {
        let to = flows.links[from][index].to;
        let own_ring = flows.link(to, to)?.receiver.slots;
        flows.links[from][index].landing.as_mut().map(|it| *it = own_ring)
    });
    refused(&[Rule::Slots], |flows, from, index| {
        let link = &mut flows.links[from][index];
        link.landing.as_mut().map(|it| *it = link.receiver.slots)
    });
    refused(&[Rule::Path], |flows, from, index| {
        let Link { to, landing, .. } = flows.links[from][index];
        flows.paths.set(to, to, Path::Peer { whole_lines: false, coherent: true });
        flows.links[to.index()].iter_mut().find(|it| it.to == to)?.carrier =
            Carrier::Ring(Protocol::Simple);
        landing.map(drop)
    });
}

#[test]
fn an_eager_call_gets_pieces_that_are_no_packets() {
    refused(&[Rule::Tiles], |flows, from, index| {
        let is_simple = flows.links[from][index].carrier.protocol() == Protocol::Simple;
        (is_simple && flows.lengths == Lengths::Any).then(|| flows.lengths = Lengths::Eager)
    });
}

#[test]
fn windows_need_few_ranks_on_a_host_and_not_in_the_job() {
    const RANKS: usize = 72;
    let routes = routes::routes("alltoall_direct", RANKS).into();
    let wire = |hosts: usize| {
        let paths = Paths::new(
            (0..RANKS).map(|it| it % hosts),
            Path::IDEAL,
            Path::Network(Crossing::Staged),
        );
        let layout = ArenaLayout::new(RANKS, RANKS / hosts, gpu(32, 8), Crossing::Staged);
        wire_flows(&routes, &paths, &layout, CarrierRules::ALL, Lengths::Any).unwrap()
    };
    let table = check_flows(wire(9)).unwrap().encode(Rank(71), &[1 << 40; RANKS + 1]).unwrap();
    let offered =
        table.legs.iter().filter(|it| it.part.source == 71 && it.part.flags & LEG_HAS_WINDOW != 0);
    let readers: Vec<_> = offered.map(|it| (it.part.destination, it.reader)).collect();
    assert_eq!(readers, Vec::from_iter((0..7).map(|it| (8 + 9 * it, u64::from(it)))));

    let mut crowded = wire(1);
    assert_eq!(crowded.readers_of(Rank(0)).count(), 0);
    check_flows(crowded.clone()).unwrap();
    let last = crowded.links[0].last_mut().unwrap();
    last.carrier = Carrier::Window(last.carrier.protocol());
    assert_eq!(check_flows(crowded).unwrap_err().rule, Rule::Path);
}

#[test]
fn under_a_relayed_schedule_a_share_of_one_hop_keeps_its_window() {
    let arenas = [1 << 40; FLOW_RANKS + 1];
    let flows = wired("alltoall_three_step", &mixed_paths(), gpu(32, 8), Lengths::Any);
    let legs = check_flows(flows).unwrap().encode(Rank(4), &arenas).unwrap().legs;
    let with_window = legs.iter().filter(|it| it.part.flags & LEG_HAS_WINDOW != 0);
    let mut pairs: Vec<_> = with_window.map(|it| (it.part.source, it.part.destination)).collect();
    pairs.sort_unstable();
    assert_eq!(pairs, [(3, 4), (4, 3), (4, 5), (5, 4)]);
}

#[test]
fn a_link_or_one_of_its_rings_is_dropped() {
    refused(&[Rule::Moves], |flows, from, index| {
        flows.links[from].remove(index);
        Some(())
    });
    refused(&[Rule::Slots], |flows, from, index| {
        flows.links[from][index].rings -= 1;
        Some(())
    });
}

#[test]
fn a_rank_writes_without_a_credit() {
    refused(&[Rule::Credit, Rule::Handshake], |flows, from, index| {
        let pair = [Rank::new(from), flows.links[from][index].to];
        pair.into_iter().for_each(|rank| {
            flows.peers[rank.index()].retain(|it| *it == rank || !pair.contains(it))
        });
        Some(())
    });
}

#[test]
fn a_pair_gets_more_than_its_path_allows() {
    for better in [Carrier::Ring(Protocol::Ll128), Carrier::Window(Protocol::Simple)] {
        refused(&[Rule::Path], |flows, from, index| {
            let link = &mut flows.links[from][index];
            let is_poor = flows.layout.processor == Processor::Cpu
                || flows.paths.between(Rank::new(from), link.to).uses_inbox();
            is_poor.then(|| link.carrier = better)
        });
    }
    refused(&[Rule::Path], |flows, from, index| {
        let link = &mut flows.links[from][index];
        let mut is_relayed = false;
        flows.routes.each_flow(|flow| {
            is_relayed |= flow.pair() == (from as u16, link.to.0) && flow.ranks.len() > 2
        });
        is_relayed.then(|| link.carrier = Carrier::Window(link.carrier.protocol()))
    });
}

#[test]
fn two_links_share_memory() {
    let parts: [fn(&mut Area) -> &mut u32; 2] = [|it| &mut it.header, |it| &mut it.slots];
    for part in parts {
        refused(&[Rule::Slots], |flows, from, index| {
            let to = flows.links[from][index].to;
            let mut other = (0..FLOW_RANKS)
                .filter(|&it| it != from)
                .find_map(|it| flows.link(Rank::new(it), to))?
                .receiver;
            *part(&mut flows.links[from][index].receiver) = *part(&mut other);
            Some(())
        });
    }
    refused(&[Rule::Slots], |flows, from, index| {
        flows.links[from][index].sender.words =
            flows.links[from][index.checked_sub(1)?].sender.words;
        Some(())
    });
}

#[test]
fn flags_and_credits_are_further_apart_than_they_have_room_for() {
    refused(&[Rule::Slots], |flows, _, _| {
        (flows.mark_bytes == 8).then(|| flows.mark_bytes = SECTOR_BYTES)
    });
}

#[test]
fn a_ring_leaves_its_half() {
    refused(&[Rule::Slots], |flows, from, index| {
        flows.links[from][index].receiver.slots = flows.layout.half_bytes as u32 - 128;
        Some(())
    });
}

#[test]
fn a_ring_does_not_suit_its_pieces() {
    let each_cut = |rule, change: fn(&mut Pieces, &mut RingShape)| {
        refused(&[rule], |flows, from, index| {
            let protocol = flows.links[from][index].carrier.protocol() as usize;
            flows
                .cuts
                .iter_mut()
                .for_each(|(pieces, shapes)| change(pieces, &mut shapes[protocol]));
            Some(())
        });
    };
    each_cut(Rule::Tiles, |pieces, _| pieces.bytes *= 2);
    each_cut(Rule::Tiles, |pieces, _| pieces.packet_frames = PACKET_FRAMES as u16 + 1);
    each_cut(Rule::Slots, |_, shape| shape.slot_count *= 2);
    each_cut(Rule::Slots, |pieces, _| pieces.most_growth = 11);
}

#[test]
fn an_ll_ring_carries_shares_of_any_length() {
    refused(&[Rule::Flag], |flows, from, index| {
        (flows.links[from][index].carrier.protocol() == Protocol::Ll)
            .then(|| flows.lengths = Lengths::Any)
    });
}

#[test]
fn the_memory_for_sends_passes_and_its_mutants_do_not() {
    let changes: [fn(&mut SendRing); 5] = [
        |it| it.offsets.mark_bytes = 0,
        |it| it.offsets.slot_count *= 2,
        |it| it.offsets.credits = it.offsets.flags,
        |it| it.half_bytes /= 2,
        |it| it.pieces.bytes *= 2,
    ];
    for (processor, (ranks, host_ranks)) in [gpu(32, 8), gpu(64, 4), Processor::Cpu]
        .into_iter()
        .flat_map(|it| [(1, 1), (8, 8), (256, 8), (1024, 1024)].map(|ranks| (it, ranks)))
    {
        let [layout, over_tcp] = [Crossing::Staged, Crossing::Tcp]
            .map(|it| ArenaLayout::new(ranks, host_ranks, processor, it));
        for memory in [layout.host_pair, layout.network_pair, over_tcp.network_pair] {
            assert_eq!(memory.check(processor), Ok(()));
            for (index, change) in (0..3)
                .filter(|&it| memory.rings[it].half_bytes != 0)
                .flat_map(|it| changes.map(|change| (it, change)))
            {
                let mut mutant = memory;
                change(&mut mutant.rings[index]);
                assert!(mutant.check(processor).is_err(), "{mutant:?}");
            }
        }
    }
}
