//! Where chunks end, and that tiles keep within the arena.

use super::*;
use msccl_kernels::records::Launch;
use msccl_wiring::launch::{Elements, LaunchPrograms, Loaded, Site, plan_launch};
use msccl_wiring::{ArenaLayout, Budget, Crossing, Processor, Tile};

fn executable(name: &str, form: Form, instances: Option<u16>, protocol: Protocol) -> Executable {
    check(wire(&variant(name, form, instances), protocol, &two_hosts())).unwrap().encode(Rank(0))
}

#[test]
fn instances_keep_the_borders_of_the_authors_chunks() {
    let of = |form, instances| executable("allreduce_ring", form, instances, Protocol::Simple);
    let (plain, staged, written) =
        (of(Form::Staged, None), of(Form::Staged, Some(3)), of(Form::Written, Some(3)));
    let mut moved = 0;
    for count in (1..200).chain([4099, 1 << 20, 3 << 20]) {
        let expected = plain.chunking(count, 4).chunk_bytes;
        assert_eq!(staged.chunking(count, 4).chunk_bytes, expected, "{count}");
        let split = written.chunking(count, 4);
        assert_eq!(split.moves_borders, expected % 12 != 0, "{count}");
        assert!(split.moves_borders || split.chunk_bytes * 3 == expected, "{count}");
        moved += u32::from(split.moves_borders);
    }
    assert!((1..200).contains(&moved));
}

#[test]
fn more_tiles_are_in_flight_across_the_network_while_they_stay_long() {
    let gpu = Processor::Gpu(Budget::of_gpu(132, 32, 8));
    let footprint = executable("allreduce_ring", Form::Staged, None, Protocol::Simple).footprint;
    let in_flight = |(host_ranks, processor, slots)| {
        let capacity = ArenaLayout::new(RANKS, host_ranks, processor, Crossing::Staged).capacity();
        let grid = msccl_wiring::Grid { workers: 4, threads: 1024, is_gated: true };
        msccl_wiring::Footprint { slots, ..footprint }.tiles(1 << 30, grid, &capacity).in_flight
    };
    let cases = [(2, gpu, 4), (2, gpu, 64), (RANKS, gpu, 4), (2, Processor::Cpu, 4)];
    assert_eq!(cases.map(in_flight), [4, 2, 2, 4]);
}

#[test]
fn tiles_cover_each_chunk_once_and_their_slots_stay_in_their_half() {
    let gpu = Budget::of_gpu(132, 32, 8);
    let mut random = fastrand::Rng::with_seed(1);
    let ways =
        Protocol::ALL.map(|it| (Some(gpu), it)).into_iter().chain([(None, Protocol::Simple)]);
    for (budget, protocol) in ways {
        let executable = executable("allreduce_hierarchical", Form::Staged, None, protocol);
        let layout = ArenaLayout::new(
            RANKS,
            2,
            budget.map_or(Processor::Cpu, Processor::Gpu),
            Crossing::Staged,
        );
        let site = Site { layout: &layout, arenas: &[0; RANKS + 1], may_withhold: false };
        let programs = LaunchPrograms {
            first: Loaded { executable: &executable, pages: 0 },
            fallback: None,
            peers: (&executable.peers, 0),
        };
        for _ in 0..200 {
            let most = 1 << random.u32(1..28);
            let count = random.u64(1..most) * u64::from(executable.segment_chunks());
            let elements = Elements { count, bytes_each: 1, ..Elements::default() };
            let launch = plan_launch(
                Launch { ranks: RANKS as u32, ..Launch::default() },
                programs,
                &site,
                elements,
            )
            .unwrap()
            .launch;
            let (tiling, chunk_bytes) = (launch.first, launch.chunk_bytes);
            let launch = Launch { segment_bytes: chunk_bytes, ..launch };
            let (mut covered, mut slots) = (0, Vec::new());
            for (index, slice) in
                (0..tiling.tiles).flat_map(|it| (0..tiling.slices).map(move |slice| (it, slice)))
            {
                let tile = Tile::cut(&launch, &tiling, slice, index);
                assert_eq!(tile.extent(0) > 0, index < Tile::count(&launch, &tiling, slice));
                assert!(tile.extent(0) == 0 || tile.buffer_offset(0, 0) == covered);
                covered += tile.extent(0);
                slots.extend(
                    (index < tiling.in_flight.into())
                        .then(|| tile.slot_offset(0)..tile.slot_offset(tiling.slots)),
                );
            }
            assert_eq!(covered, chunk_bytes);
            assert!(slots.windows(2).all(|it| it[0].end <= it[1].start));
            for room in [layout.slots(protocol), layout.slots(Protocol::Simple)] {
                assert!(
                    room.start + slots[slots.len() - 1].end <= room.end
                        && room.end <= layout.half_bytes
                );
            }
            assert!(
                layout.progress.start + Tile::word_offset(&tiling, tiling.slices, 0)
                    <= layout.progress.end
            );
        }
    }
}

#[test]
fn a_call_over_tcp_has_only_the_slices_that_repay_their_messages() {
    let gpu = Processor::Gpu(Budget::of_gpu(132, 32, 8));
    for protocol in [Protocol::Ll, Protocol::Simple] {
        let footprint = executable("allreduce_rails", Form::Staged, None, protocol).footprint;
        let slices = |(crossing, chunk_bytes)| {
            let layout = ArenaLayout::new(RANKS, 2, gpu, crossing);
            footprint.grid(chunk_bytes, &layout.capacity()).unwrap().workers / footprint.blocks
        };
        let [small, over_rdma, large] =
            [(Crossing::Tcp, 64 << 10), (Crossing::Staged, 64 << 10), (Crossing::Tcp, 64 << 20)]
                .map(slices);
        assert!(
            small == 1 && over_rdma > 4 && large < over_rdma,
            "{protocol}: {large}, {over_rdma}"
        );
        // LL's room is too small for tiles that would repay a second slice.
        assert_eq!(large > 1, protocol == Protocol::Simple);
    }
}
