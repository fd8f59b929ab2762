//! AMD's machines, as the kernel's compute driver shows them.

use crate::pose::Machine;
use crate::{notes, row, topology};
use msccl_topology::inventory::{Member, pool};

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";

/// A CPU and four MI250 dies in a chain, with four links, one and four. Only the nodes of the
/// `readable` dies have properties.
fn chain(readable: &[u8]) -> Machine {
    let machine = Machine::new();
    machine.write(format!("{NODES}/0/properties"), "cpu_cores_count 64\nsimd_count 0");
    for die in 0..4u8 {
        // The order of the nodes is not that of the buses.
        let (node, bus) = (8 + die, 0xc8 - 2 * die);
        machine.plug(0, &[bus - 1, bus], "0x038000", 16);
        machine.write(format!("{NODES}/{node}/gpu_id"), "1");
        if !readable.contains(&die) {
            continue;
        }
        let location = u32::from(bus) << 8;
        let properties = format!(
            "cpu_cores_count 0\nsimd_count 416\ngfx_target_version 90010\nlocation_id {location}\ndomain 0"
        );
        machine.write(format!("{NODES}/{node}/properties"), &properties);
        let link = |index, text: String| {
            machine.write(format!("{NODES}/{node}/io_links/{index}/properties"), &text)
        };
        link(die, "type 2\nnode_to 0\nweight 20\nmax_bandwidth 32000".into());
        for other in (0..4).filter(|&other| other != die) {
            let hops = die.abs_diff(other);
            let mb_per_s =
                if die / 2 == other / 2 { 200_000 } else { u32::from(hops == 1) * 50_000 };
            link(
                other,
                format!(
                    "type 11\nnode_to {}\nweight {}\nmax_bandwidth {mb_per_s}",
                    8 + other,
                    15 * hops
                ),
            );
        }
    }
    machine
}

#[test]
fn only_xgmi_links_of_one_hop_are_links() {
    let machine = chain(&[0, 1, 2, 3]);
    let inventory = machine.detector(&[]).detect();
    assert_eq!(row(&topology(&inventory), 1), "NVL 200, NVL 50, PHB 32");
    assert_eq!(inventory.gpus[0].arch.as_deref(), Some("gfx90a"));
    assert_eq!(notes(&inventory), "assumed typical latencies");

    let chosen = [("ROCR_VISIBLE_DEVICES", "3,2,1"), ("HIP_VISIBLE_DEVICES", "2,1")];
    let inventory = machine.detector(&chosen).detect();
    assert!(inventory.gpus.iter().map(|gpu| &gpu.bus_id).eq(["0000:c6:00.0", "0000:c4:00.0"]));
}

#[test]
fn containers_that_each_read_one_die_find_the_links_between_them() {
    let inventories = [0, 1, 2].map(|die| chain(&[die]).detector(&[]).detect());
    let members = inventories.each_ref().map(|it| Member {
        host: "a",
        gpu: &it.gpus[0].bus_id,
        inventory: it,
    });
    assert_eq!(row(&pool(&members).unwrap().0, 1), "NVL 200, NVL 50");
}
