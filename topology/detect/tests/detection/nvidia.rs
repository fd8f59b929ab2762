//! NVIDIA's machines, and NCCL_TOPO_FILE.

use crate::pose::{Gpu, Machine, TO_SWITCH};
use crate::{NIC_CLASS, assert_mentions, dgx1, four_on_pcie, nics, notes, row, topology};
use msccl_topology::Host;

#[test]
fn a_dgx1_is_its_preset_with_an_old_driver_or_a_new() {
    let preset = Host::preset("dgx1", 0).unwrap().cluster(None).unwrap();
    let mut machine = dgx1();
    for old_driver in [false, true] {
        machine.old_driver = old_driver;
        let inventory = machine.detector(&[]).detect();
        let detected = topology(&inventory);
        for rank in 0..8 {
            // Only the preset knows how slow the link between these CPUs is.
            assert_eq!(row(&detected, rank), row(&preset, rank).replace("SYS 9", "SYS 16"));
        }
        assert_eq!(detected.parameters, preset.parameters);
        assert_eq!(nics(&inventory)[1..3], [("mlx5_9", Some(100.0)), ("mlx5_10", Some(100.0))]);
        let facts = detected.graph()[detected.gpus()[0]].hardware.facts();
        assert!(facts.eq(["Stand-in 70", "sm_70", "0000:1d:00.0"]));
        let assumed =
            ["25 GB/s for each NVLink or xGMI link", "typical latencies, and 20 GB/s between CPUs"];
        assert_eq!(notes(&inventory), assumed.map(|it| format!("assumed {it}")).join("\n"));
    }
}

#[test]
fn nvswitches_are_found_by_type_by_class_or_by_being_hidden() {
    for (old_driver, bus) in [(false, None), (true, Some(0xc0)), (true, None)] {
        let mut machine = four_on_pcie(90);
        machine.old_driver = old_driver;
        machine.plug(0, &[0xbf, 0xc0], "0x068000", 8);
        machine.gpus.iter_mut().for_each(|gpu| gpu.links = vec![(bus, TO_SWITCH, true); 18]);
        machine.gpus[3].links[5].2 = false;
        let inventory = machine.detector(&[]).detect();
        assert_eq!(row(&topology(&inventory), 0), "NVL 450, NVL 450, NVL 425");
        assert_eq!(notes(&inventory).contains("hidden devices"), old_driver && bus.is_none());
    }
}

#[test]
fn two_nvlink_pairs_meet_through_their_cpus() {
    let mut machine = four_on_pcie(80);
    machine.join(0, 2, 12);
    machine.join(1, 3, 12);
    assert_eq!(row(&topology(&machine.detector(&[]).detect()), 1), "PHB 32, SYS 20, NVL 300");
}

#[test]
fn four_gpus_on_pcie_may_lack_peer_access() {
    let mut machine = four_on_pcie(89);
    machine.gpus.iter_mut().for_each(|gpu| gpu.peer_access = false);
    let inventory = machine.detector(&[]).detect();
    assert_eq!(row(&topology(&inventory), 2), "SYS 20, SYS 20, PHB 32");
    assert_mentions(&notes(&inventory), &["no peer access: gpu0 and gpu1, gpu0 and gpu2"]);
}

#[test]
fn a_grace_cpu_is_reached_chip_to_chip() {
    let mut machine = Machine::new();
    machine.add_gpu(0, &[1, 2], 2, 90);
    machine.gpus[0].c2c_links = 10;
    machine.add_rdma("ib0", &machine.plug(0, &[3, 4], NIC_CLASS, 32), "4: ACTIVE", "400 Gb/sec");
    assert_eq!(row(&topology(&machine.detector(&[]).detect()), 0), "PHB 63");
}

#[test]
fn the_drivers_variable_chooses_and_orders_the_gpus() {
    let machine = dgx1();
    let mut detector = machine.detector(&[]);
    for (list, buses) in [
        ("3, 0", &["3f", "1d"][..]),
        ("GPU-5D,1", &["5d", "1f"]),
        ("0,2,-1,1", &["1d", "3d"]),
        ("1,GPU-3", &["1f"]),
        ("", &[]),
    ] {
        detector.variables.insert("CUDA_VISIBLE_DEVICES".into(), list.into());
        let inventory = detector.detect();
        assert!(
            inventory.gpus.iter().map(|gpu| &gpu.bus_id[5..7]).eq(buses.iter().copied()),
            "{list}"
        );
        assert_mentions(&notes(&inventory), &[&format!("chose {} of the 8 GPUs", buses.len())]);
    }
}

#[test]
fn what_nvml_withholds_is_said() {
    let mut machine = four_on_pcie(89);
    machine.gpus[1].denied = true;
    machine.gpus.push(Gpu { bus: 0x70, sm: 75, peer_access: true, ..Gpu::default() });
    let inventory = machine.detector(&[]).detect();
    assert_eq!(inventory.gpus.len(), 4);
    assert_mentions(
        &notes(&inventory),
        &["GPU 1: no permission", "PCI tree lacks: gpu3", "fastest first", "GPUs differ"],
    );

    machine.init_status = 18;
    let inventory = machine.detector(&[]).detect();
    assert_eq!(inventory.gpus, []);
    assert_mentions(
        &notes(&inventory),
        &["GPUs at 0000:02:00.0, ", "the driver has another version"],
    );
}

/// A virtual machine that shows two GPUs, joined by NVLink, and a NIC as parts of one CPU.
fn flat_machine() -> Machine {
    let mut machine = Machine::new();
    machine.add_gpu(-1, &[1], 32, 80);
    machine.add_gpu(-1, &[2], 32, 80);
    machine.join(0, 1, 4);
    machine.add_rdma("efa0", &machine.plug(-1, &[3], NIC_CLASS, 32), "4: ACTIVE", "100 Gb/sec");
    machine
}

const CORRECTION: &str =
    "\u{feff}<system version='1'><cpu numaid='0'><pci busid='0000:01:00.0'/></cpu>
    <cpu numaid='1'><pci busid='ffff:ff:01.0' link_speed='16 GT/s' link_width='16'>
        <pci busid='0000:02:00.0' link_speed='8 GT/s'>GPU</pci>
        <pci busid='0000:03:00.0'>NIC</pci><pci busid='0000:04:00.0' class='0x030200'/>
    </pci></cpu></system>";

#[test]
fn nccls_file_corrects_the_tree_and_detection_supplies_the_rest() {
    let machine = flat_machine();
    assert_eq!(row(&topology(&machine.detector(&[]).detect()), 1), "NVL 100, PHB 63");
    let corrected = |text: &str| {
        let path = machine.write("correction.xml", text);
        machine.detector(&[("NCCL_TOPO_FILE", path.to_str().unwrap())]).detect()
    };
    let inventory = corrected(CORRECTION);
    let rows = [0, 1].map(|rank| row(&topology(&inventory), rank));
    assert_eq!(rows, ["NVL 100, SYS 20", "NVL 100, PIX 16"]);
    assert_eq!(nics(&inventory), [("efa0", Some(100.0))]);
    assert_mentions(&notes(&inventory), &["corrected by NCCL_TOPO_FILE", "not here: 0000:04:00.0"]);

    let linked_to = |target| {
        let gpu = format!("<gpu><nvlink target='0000:{target}:00.0' count='12'/></gpu>");
        corrected(
            &CORRECTION
                .replace("GPU", &gpu)
                .replace("NIC", "<nic><net name='efa0' speed='50000'/></nic>"),
        )
    };
    assert_eq!(row(&topology(&linked_to("01")), 1), "NVL 300, PIX 16");
    assert_eq!(row(&topology(&linked_to("02")), 1), "NVL 100, PIX 16");
    assert_eq!(nics(&linked_to("01")), [("efa0", Some(50.0))]);

    machine.write("var/run/nvidia-topologyd/virtualTopology.xml", CORRECTION);
    assert_eq!(row(&topology(&machine.detector(&[]).detect()), 1), rows[1]);
}

#[test]
fn a_faulty_file_of_nccls_stops_nothing() {
    let machine = flat_machine();
    let cut = machine.write("cut.xml", &CORRECTION[..90]);
    for (path, complaint) in
        [(cut.clone(), "line 2"), (cut.with_file_name("none.xml"), "No such file")]
    {
        let inventory = machine.detector(&[("NCCL_TOPO_FILE", path.to_str().unwrap())]).detect();
        assert_eq!(row(&topology(&inventory), 1), "NVL 100, PHB 63");
        assert_mentions(&notes(&inventory), &["ignored NCCL_TOPO_FILE", complaint]);
    }
}
