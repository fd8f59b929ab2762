//! One topology from what each rank of a job sees.

use crate::{assert_mentions, dgx1, four_on_pcie, row, topology};
use msccl_topology::inventory::{Inventory, Member, pool};

/// As it arrives at another rank.
fn sent(inventory: &Inventory) -> Inventory {
    serde_json::from_str(&serde_json::to_string(inventory).unwrap()).unwrap()
}

#[test]
fn processes_that_each_see_one_gpu_find_the_whole_host() {
    let mut machine = dgx1();
    let whole = topology(&machine.detector(&[]).detect());
    let gpus = std::mem::take(&mut machine.gpus);
    let alone = gpus.into_iter().zip(0..).map(|(gpu, rank)| {
        (machine.gpus, machine.old_driver) = (vec![gpu], rank % 2 == 0);
        sent(&machine.detector(&[]).detect())
    });
    let inventories: Vec<_> = alone.collect();
    let members =
        inventories.iter().map(|it| Member { host: "a", gpu: &it.gpus[0].bus_id, inventory: it });
    let (pooled, _) = pool(&members.collect::<Vec<_>>()).unwrap();
    (0..8).for_each(|rank| assert_eq!(row(&pooled, rank), row(&whole, rank)));
}

#[test]
fn hosts_may_differ_and_ranks_may_lie_anywhere() {
    let small = four_on_pcie(89);
    small.add_interface("eth0", None, "up", 25_000);
    let [large, small] = [dgx1(), small].map(|machine| sent(&machine.detector(&[]).detect()));
    let on_large = |gpu| Member { host: "large", gpu, inventory: &large };
    let on_small = |gpu| Member { host: "small", gpu, inventory: &small };
    let members = [
        on_large("0000:3F:00.0"),
        on_small("0000:02:00.0"),
        on_large("0000:1d:00.0"),
        on_large("0000:3f:00.0"),
        on_small("0000:99:00.0"),
    ];
    let (topology, notes) = pool(&members).unwrap();
    assert_eq!((topology.nodes(), topology.ranks(), topology.ranks_per_gpu()), (2, 5, 2));
    assert_eq!([0usize, 1, 2, 3, 4].map(|rank| topology.gpu_of(rank)), [0, 2, 1, 0, 3]);
    assert_eq!(row(&topology, 0), "NVL 50, NET 3, NET 3, PHB 16, PIX 16, SYS 16, SYS 16");
    assert_mentions(&notes[1].join("\n"), &["0000:99:00.0, which no rank detected"]);
}
