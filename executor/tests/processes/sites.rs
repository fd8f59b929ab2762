//! The networks and settings of real sites, on two hosts that are network namespaces. Each test makes its
//! own, within the namespace of `scripts/cluster/hosts 0`.

use crate::*;
use msccl_executor::internal::id_at;

const COUNT: usize = 1 << 20;

/// Shell functions for a test's wiring. `$a` and `$b` are its hosts.
const WIRING: &str = r#"
# A link between the hosts, with its address on each.
cable() {
    ip link add "$1" netns $a type veth peer name "$1" netns $b
    addresses "$@"
}
# An interface on each host that is up, and leads nowhere.
dead_end() {
    for host in $a $b; do
        ip -n $host link add "$1" type veth peer name "$1-end"
        ip -n $host link set "$1-end" up
    done
    addresses "$@"
}
addresses() {
    ip -n $a address add $2 dev "$1" && ip -n $a link set "$1" up
    ip -n $b address add $3 dev "$1" && ip -n $b link set "$1" up
    for host in $a $b; do
        until ip -n $host link show "$1" | grep -q 'state UP'; do sleep 0.1; done
    done
}
for host in $a $b; do ip netns add $host && ip -n $host link set lo up; done
"#;

const ETHERNET: &str = "cable eth0 192.0.2.1/24 192.0.2.2/24\n";
const CONTAINER_BRIDGE: &str = "dead_end cni0 198.51.100.1/24 203.0.113.1/24\n";

/// Runs `body` on both hosts. Each rank's shell first runs `settings`, in the ranks' folder, which is their home.
/// Gives what they printed.
fn on_site(wiring: &[&str], settings: &str, body: impl FnOnce(Rank)) -> String {
    let site = std::thread::current().name().unwrap().replace(':', "");
    if std::env::var("TEST_RANK").is_err() {
        let script =
            format!("a={site}0 b={site}1 PATH=$PATH:/usr/sbin\n{WIRING}{}", wiring.concat());
        assert!(Command::new("bash").args(["-ec", &script]).status().unwrap().success());
    }
    let enter =
        format!(r#"PATH=$PATH:/usr/sbin exec ip netns exec {site}$TEST_RANK bash -ec "$@""#);
    let start = format!(
        r#"unset NCCL_SOCKET_IFNAME; export HOME=$PWD NCCL_HOSTID=host$TEST_RANK MSCCL_TIMEOUT=60
        {settings}
        exec "$@""#
    );
    on_ranks_under(&["bash", "-c", &enter, "bash", &start, "bash"], 2, body)
}

fn join_at(me: &Rank, id: &UniqueId) -> Result<Communicator> {
    Communicator::join(id, me.rank, me.ranks, &cpu(), &Options::from_env()?)
}

fn sum_at(me: &Rank, id: &UniqueId) {
    small_sum(&join_at(me, id).unwrap(), COUNT).unwrap();
}

fn sum_across(me: Rank) {
    sum_at(&me, &me.id("id"));
}

fn bytes_sent_on(interface: &str) -> usize {
    let counter = format!("/sys/class/net/{interface}/statistics/tx_bytes");
    std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn nccl_conf_is_read_behind_the_environment() {
    // As an editor on Windows saves it.
    let settings = r"
        printf '\xef\xbb\xbfNCCL_SOCKET_IFNAME==eth0\r\nNCCL_DEBUG=NONE\r\nNCCL_ALGO\r\n' >draft$TEST_RANK
        mv draft$TEST_RANK .nccl.conf
        export NCCL_DEBUG=INFO";
    let printed = on_site(&[CONTAINER_BRIDGE, ETHERNET], settings, sum_across);
    assert!(printed.contains("connected to rank 1 on host1 by tcp/eth0\n"), "{printed}");
    assert!(printed.contains(".nccl.conf:3: the line is not NAME=VALUE"), "{printed}");
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn nccl_conf_file_takes_the_place_of_the_users_file() {
    let settings = "echo NCCL_SOCKET_IFNAME=none >.nccl.conf; export NCCL_CONF_FILE=absent";
    let printed = on_site(&[ETHERNET], settings, sum_across);
    assert!(printed.contains("cannot read absent: No such file"), "{printed}");
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn data_takes_the_interface_on_which_the_ranks_met() {
    on_site(&[CONTAINER_BRIDGE, ETHERNET], "", |me| {
        sum_at(&me, &id_at("192.0.2.1:23456").unwrap())
    });
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn a_link_local_address_is_passed_over() {
    on_site(&["dead_end usb0 169.254.3.1/24 169.254.3.1/24\n", ETHERNET], "", sum_across);
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn nccl_socket_family_picks_the_addresses() {
    let wiring = [
        "cable eth0 '2001:db8::1/64 nodad' '2001:db8::2/64 nodad'\n",
        "addresses eth0 198.51.100.1/32 203.0.113.1/32\n",
    ];
    on_site(&wiring, "export NCCL_SOCKET_FAMILY=AF_INET6", sum_across);
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn all_interfaces_that_are_named_carry_data() {
    let wiring = [ETHERNET, "cable eth1 198.51.100.1/24 198.51.100.2/24\n"];
    let printed = on_site(&wiring, "export NCCL_SOCKET_IFNAME=eth NCCL_DEBUG=INFO", |me| {
        sum_across(me);
        // A rank sends four bytes for each element.
        let sent = ["eth0", "eth1"].map(bytes_sent_on);
        assert!(sent.iter().all(|&it| it > COUNT), "{sent:?}");
    });
    assert_eq!(printed.matches("by tcp/eth0, tcp/eth1\n").count(), 2, "{printed}");
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn ucx_variables_that_are_meant_for_mpi_do_not_steer_the_data() {
    let wiring = ["cable mgmt0 198.51.100.1/24 198.51.100.2/24\n", ETHERNET];
    let settings = "export UCX_TLS=rc UCX_NET_DEVICES=mgmt0 NCCL_SOCKET_IFNAME=eth NCCL_DEBUG=WARN";
    let printed = on_site(&wiring, settings, |me| {
        sum_across(me);
        assert!(bytes_sent_on("eth0") > 4 * COUNT && bytes_sent_on("mgmt0") < COUNT);
    });
    assert!(printed.contains("no effect on msccl: UCX_NET_DEVICES, UCX_TLS\n"), "{printed}");
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn our_own_ucx_variables_steer_it() {
    let wiring = [ETHERNET, "cable fast0 198.51.100.1/24 198.51.100.2/24\n"];
    on_site(&wiring, "export MSCCL_UCX_NET_DEVICES=fast0", |me| {
        sum_across(me);
        assert!(bytes_sent_on("fast0") > 4 * COUNT && bytes_sent_on("eth0") < COUNT);
    });
}

/// Adds a port that is only in sysfs, so UCX has no transport for it, as without its verbs module. It is near the last
/// of the rank's cores.
const RDMA_PORT_WITHOUT_VERBS: &str = r"
    mkdir net$TEST_RANK && mount --bind /sys/class/net net$TEST_RANK
    mount -t tmpfs none /sys/class
    mkdir -p /sys/class/{net,infiniband/mlx5_0/{ports/1,device}}
    mount --move net$TEST_RANK /sys/class/net
    echo '4: ACTIVE' >/sys/class/infiniband/mlx5_0/ports/1/state
    grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*$' >/sys/class/infiniband/mlx5_0/device/local_cpulist
    export NCCL_IB_GID_INDEX=3 NCCL_IB_TC=106";

#[test]
#[ignore = "needs UCX and network namespaces"]
fn the_proxy_runs_near_its_port() {
    on_site(&[ETHERNET], RDMA_PORT_WITHOUT_VERBS, |me| {
        let _comm = join_at(&me, &me.id("id")).unwrap();
        let read = |path: PathBuf| std::fs::read_to_string(path).unwrap_or_default();
        let core = read("/sys/class/infiniband/mlx5_0/device/local_cpulist".into());
        let has_moved = || {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            threads.map(|it| read(it.path().join("status"))).any(|status| {
                status.contains("msccl-network")
                    && status.contains(&format!("Cpus_allowed_list:\t{core}"))
            })
        };
        let start = Instant::now();
        while !has_moved() {
            assert!(start.elapsed() < TIMEOUT / 4, "the proxy is not on core {core}");
            std::thread::sleep(Duration::from_millis(10));
        }
    });
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn a_fall_from_rdma_to_tcp_is_a_warning() {
    let printed = on_site(&[ETHERNET], RDMA_PORT_WITHOUT_VERBS, sum_across);
    let warnings = printed.matches("WARN TCP carries data between hosts, though RDMA ports");
    assert_eq!(warnings.count(), 2, "{printed}");
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn the_soft_limit_on_descriptors_is_raised() {
    on_site(&[ETHERNET], "ulimit -Sn 14", sum_across);
}

#[test]
#[ignore = "needs UCX and network namespaces"]
fn the_hard_limit_on_descriptors_is_named_to_all() {
    on_site(&[ETHERNET], "((TEST_RANK == 0)) || ulimit -n 14", |me| {
        assert_says(join_at(&me, &me.id("id")), &["too few descriptors", "their limit of 14"]);
    });
}
