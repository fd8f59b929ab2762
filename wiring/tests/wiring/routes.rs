//! The routes that uneven shares take are those that the schedule was written with.

use super::*;
use msccl_compiler::Schedule;
use msccl_wiring::flows::Routes;

fn schedule(name: &str, ranks: usize, instances: Option<u16>) -> Schedule {
    let options =
        LoadOptions { ranks: Some(ranks), nodes: Some(2), instances, ..LoadOptions::default() };
    load(name, &options).unwrap().schedule
}

pub fn routes(name: &str, ranks: usize) -> Routes {
    Routes::of(&schedule(name, ranks, None).proofs()[0]).unwrap()
}

fn ways(routes: &Routes, pair: (u16, u16)) -> Vec<(std::ops::Range<u32>, Vec<u16>)> {
    let mut found = Vec::new();
    routes.each_flow(|it| {
        found.extend((it.pair() == pair).then(|| (it.chunks.clone(), it.ranks.to_vec())))
    });
    found
}

#[test]
fn each_share_goes_the_way_that_its_chunks_do() {
    assert_eq!(ways(&routes("alltoall_two_step", 8), (1, 6)), [(0..1, vec![1, 2, 6])]);
    assert_eq!(ways(&routes("alltoall_two_step", 8), (1, 3)), [(0..1, vec![1, 3])]);
    assert_eq!(ways(&routes("alltoall_three_step", 8), (2, 7)), [(0..1, vec![2, 1, 4, 7])]);
    assert_eq!(ways(&routes("alltoall_bruck", 8), (6, 5)), [(0..1, vec![6, 7, 1, 5])]);
    assert_eq!(ways(&routes("alltoall_bruck", 8), (6, 6)), [(0..1, vec![6])]);
    let halves = [(0..1, vec![0, 1, 2]), (1..2, vec![0, 3, 2])];
    assert_eq!(ways(&routes("alltoall_pivot", 4), (0, 2)), halves);
    assert!(routes("alltoall_direct", 8).is_one_hop() && !routes("alltoall_pivot", 4).is_one_hop());
}

#[test]
fn placement_and_instances_change_no_way() {
    let plain = routes("alltoall_bruck", 6);
    for proof in schedule("alltoall_bruck", 6, Some(3)).proofs() {
        let cut = Routes::of(proof).unwrap();
        for pair in (0..6).flat_map(|from| (0..6).map(move |to| (from, to))) {
            assert_eq!(ways(&cut, pair), [(0..3, ways(&plain, pair).remove(0).1)]);
        }
    }
}

#[test]
fn ranks_that_touch_each_others_buffers_have_routes_too() {
    let variant = variant("alltoall_direct", Form::Direct, None);
    assert!(variant.program().touches_peers());
    assert!(variant.proofs().iter().all(|proof| Routes::of(proof).unwrap().is_one_hop()));
    let refused = Routes::of(&schedule("allgather_ring", 4, None).proofs()[0]);
    assert_eq!(refused.unwrap_err(), "it computes allgather, not alltoall");
}
