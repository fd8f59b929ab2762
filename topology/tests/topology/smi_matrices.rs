//! The output of `nvidia-smi topo -m`.

use crate::{assert_mentions, assert_written_whole, rate, route};
use msccl_topology::{Host, Topology};

/// Four GPUs behind NVSwitches. Each two share a tree of PCIe switches with a NIC, and the last NIC is at a CPU.
const SWITCHED: &str = "\
\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tNIC1\tNIC2\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV12\tNV12\tNV12\tPIX\tSYS\tNODE\t0-15,32-47\t0\t\tN/A
GPU1\tNV12\t X \tNV12\tNV12\tPXB\tSYS\tNODE\t0-15,32-47\t0\t\tN/A
GPU2\tNV12\tNV12\t X \tNV12\tSYS\tPXB\tSYS\t16-31,48-63\t1\t\tN/A
GPU3\tNV12\tNV12\tNV12\t X \tSYS\tPXB\tSYS\t16-31,48-63\t1\t\tN/A
NIC0\tPIX\tPXB\tSYS\tSYS\t X \tSYS\tNODE\t\t\t
NIC1\tSYS\tSYS\tPXB\tPXB\tSYS\t X \tSYS\t\t\t
NIC2\tNODE\tNODE\tSYS\tSYS\tNODE\tSYS\t X \t\t\t

Legend:

  X    = Self
  NV#  = Connection traversing a bonded set of # NVLinks

NIC Legend:

  NIC0: mlx5_0
  NIC1: mlx5_1
  NIC2: mlx5_2
";

/// Two GPUs with a bridge, and two without.
const BRIDGED: &str = "\
        GPU0    GPU1    GPU2    GPU3    CPU Affinity    NUMA Affinity
GPU0     X      NV4     SYS     SYS     0-7             0
GPU1    NV4      X      SYS     SYS     0-7             0
GPU2    SYS     SYS      X      PHB     8-15            1
GPU3    SYS     SYS     PHB      X      8-15            1
";

fn read(text: &str, nodes: usize) -> Topology {
    Host::parse(text).unwrap().cluster(Some(nodes)).unwrap()
}

fn toml(text: &str) -> String {
    read(text, 1).to_toml_with_places().0
}

#[test]
fn equal_counts_to_all_gpus_mean_a_switch() {
    let (one, two) = (read(SWITCHED, 1), read(SWITCHED, 2));
    assert_eq!(route(&one, 0, 3), "gpu0 nvswitch gpu3");
    assert_eq!(rate(&one, "gpu0 -> nvswitch"), Some(300.0));
    let across = route(&two, 1, 6).replace("node0/", "").replace("node1/", "");
    assert_eq!(across, "gpu1 pcie0 pcie1 mlx5_0 network mlx5_1 pcie2 gpu2");
    assert_eq!(rate(&one, "mlx5_2 -> cpu0").map(f64::round), Some(32.0));
    let host = Host::parse(SWITCHED).unwrap();
    assert_mentions(&host.notes()[0], &["no rates", "A100", "PCIe 4", "200 Gb/s"]);
    assert_written_whole(&host, 2);
}

#[test]
fn fewer_links_join_gpus_directly() {
    let bridged = read(BRIDGED, 1);
    assert_eq!(rate(&bridged, "gpu0 -> gpu1"), Some(100.0));
    assert_eq!(route(&bridged, 2, 3), "gpu2 cpu1 gpu3");
    assert_eq!(route(&bridged, 1, 2), "gpu1 cpu0 cpu1 gpu2");
    let meshed = read(&SWITCHED.replace("NV12", "NV6"), 1);
    assert_eq!(
        (route(&meshed, 0, 3), rate(&meshed, "gpu0 -> gpu3")),
        ("gpu0 gpu3".into(), Some(150.0))
    );
}

#[test]
fn a_pasted_matrix_gives_the_same() {
    for pasted in [
        format!("user@box:~$ nvidia-smi topo -m\n{SWITCHED}user@box:~$ "),
        format!("```\n{}\n```", SWITCHED.replace('\t', "    ").trim()),
        SWITCHED.replace('\n', "\r\n"),
        SWITCHED.replace('\n', "\n\n"),
        SWITCHED.replace('\t', "\u{a0}"),
        SWITCHED.replace('\x1b', ""),
        SWITCHED.replace("NV12", "\x1b[1;32mNV12\x1b[m"),
    ] {
        assert_eq!(toml(&pasted), toml(SWITCHED), "{pasted}");
    }
}

#[test]
fn a_damaged_matrix_is_refused_with_the_place() {
    for (from, to, cause) in [
        (
            "GPU3    SYS     SYS     PHB      X      8-15            1\n",
            "",
            "the row of GPU3 is missing",
        ),
        (
            "GPU1    NV4      X      SYS     SYS ",
            "GPU1    NV4      X\nSYS     SYS ",
            "the row of GPU1 ends before GPU2",
        ),
        ("GPU1    NV4 ", "GPU1    NV2 ", "GPU0 and GPU1 differ"),
        ("X      PHB", "X      OK", "`OK` is no path from GPU2 to GPU3"),
        ("X      NV4", "X      NV99", "`NV99` is no path from GPU0 to GPU1"),
        ("GPU2    GPU3    CPU", "GPU2\nGPU3    CPU", "its heading"),
        ("GPU2    GPU3    CPU", "GPU2    GPU2    CPU", "each once"),
    ] {
        let refusal = Host::parse(&BRIDGED.replacen(from, to, 1)).unwrap_err();
        assert_mentions(&refusal, &["nvidia-smi topo -m", cause]);
    }
}
