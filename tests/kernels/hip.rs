//! The HIP back end's host code, over `runtime.cc` and the kernel's own logic with 64 lanes.

use crate::Machine;
use crate::doctor::finding;
use msccl_kernels::{DataType, KernelSpec, Reduction};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

const XGMI: &str = "4";
const PCIE: &str = "2";
const SUM: &str = "run allreduce_allpairs -Dranks=2 --dtype u8 --bytes 5003";

/// With the stand-in built, and a cache that all these tests share.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hip");
    std::fs::create_dir_all(&folder).unwrap();
    let kernel = KernelSpec::general().host_source();
    std::fs::write(folder.join("kernel.cc"), kernel).unwrap();
    let special = KernelSpec::new(DataType::U8, Reduction::Sum).host_source();
    std::fs::write(folder.join("special.cc"), special).unwrap();
    let shim = "-shared -fPIC -fno-strict-aliasing -DSHIM_WARP_LANES=64 -DSHIM_LINE_LANES=4";
    build(&folder, folder.join("special.cc"), &format!("{shim} -Wl,-Bsymbolic -o special.so"));
    build(&folder, "runtime.cc", &format!("{shim} kernel.cc -o libamdhip64.so"));
    let machine = Machine::new().with("MSCCL_CACHE_DIR", folder.join("cache").display());
    machine.printed("kernel --arch gfx942 --dtype u8");
    folder
});

fn build(folder: &Path, source: impl AsRef<Path>, options: &str) {
    let mut compiler = Command::new("c++");
    compiler.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/kernels").join(source));
    compiler.args(["-std=c++17", "-w", "-D__HIP_PLATFORM_AMD__"]).args(options.split(' '));
    assert!(compiler.current_dir(folder).status().unwrap().success());
}

fn two_gpus(link: &str) -> Machine {
    Machine::new()
        .with("LD_PRELOAD", FOLDER.join("libamdhip64.so").display())
        .with("MSCCL_CACHE_DIR", FOLDER.join("cache").display())
        .with("CUDA_VISIBLE_DEVICES", -1)
        .with("FAKE_ARCH", "gfx942:sramecc+:xnack-")
        .with("FAKE_LINK", link)
        .with("FAKE_SPECIAL_MODULE", FOLDER.join("special.so").display())
}

#[test]
#[ignore = "needs HIP 5's headers, clang and lld"]
fn auto_finds_the_gpus_and_runs_every_protocol() {
    let machine = two_gpus(XGMI);
    for protocol in ["LL", "LL128", "Simple"] {
        let report = machine.json(&format!("{SUM} --protocol {protocol}"));
        assert_eq!((&report["backend"], &report["protocol"]), (&"hip".into(), &protocol.into()));
        assert_eq!((&report["checked"], &report["wrong"]), (&10_006.into(), &0.into()));
    }
    let calls = machine.run(SUM).stderr;
    assert!(calls.contains("GPU 1 allocates with flags 3"), "flags are not uncached: {calls}");
}

#[test]
#[ignore = "needs HIP 5's headers, clang and lld"]
fn processes_share_memory() {
    [XGMI, ""].into_iter().for_each(sum_in_processes);
}

fn sum_in_processes(link: &str) {
    let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let machines = [0, 1].map(|rank| {
        let machine = two_gpus(link).with("WORLD_SIZE", 2).with("MASTER_ADDR", "127.0.0.1");
        // The job meets on the port after this one.
        let machine = machine.with("MASTER_PORT", free - 1);
        machine.with("RANK", rank).with("LOCAL_RANK", rank)
    });
    let line = format!("{SUM} --protocol Simple");
    let mut second = machines[1].command(&line).stdout(Stdio::null()).spawn().unwrap();
    let first = machines[0].run(&line);
    assert!(second.wait().unwrap().success(), "{}", first.stderr);
    assert!(first.stdout.contains("all 10006 elements right\nran on Stand-in"), "{}", first.stdout);
}

#[test]
#[ignore = "needs HIP 5's headers, clang and lld"]
fn what_a_link_cannot_carry_is_refused() {
    two_gpus(PCIE).assert_fails(&format!("{SUM} --protocol LL128"), 1, "LL128");
    two_gpus(XGMI).assert_fails(&format!("{SUM} --form direct"), 1, "the direct form needs");
}

#[test]
#[ignore = "needs HIP 5's headers, clang and lld"]
fn gpus_without_peer_access_use_host_memory() {
    let outcome = two_gpus("").with("NCCL_DEBUG", "INFO").run(SUM);
    assert!(outcome.stdout.contains("all 10006 elements right"), "{}", outcome.stderr);
    assert!(outcome.stderr.contains("through host memory"), "{}", outcome.stderr);

    // The stand-in cannot run a kernel of 32 lanes, so this call is one that is refused.
    let radeons = two_gpus(PCIE).with("FAKE_ARCH", "gfx1100").with("NCCL_P2P_LEVEL", "SYS");
    let log = radeons.with("NCCL_DEBUG", "INFO").run(&format!("{SUM} --form direct")).stderr;
    assert!(log.contains("through host memory"), "{log}");
}

#[test]
#[ignore = "needs HIP 5's headers, clang and lld"]
fn the_doctor_tries_each_gpu() {
    let report = two_gpus(XGMI).json("doctor");
    assert_eq!(finding(&report, "hip", "driver"), (true, "HIP 6.3"));
    assert_eq!(finding(&report, "hip", "GPU 1"), (true, "Stand-in (gfx942)"));
    assert_eq!(report["auto"], "hip");

    let old = two_gpus(XGMI).with("FAKE_ARCH", "gfx906").run("doctor");
    assert!(old.stdout.contains("the kernel is not for `gfx906`"), "{}", old.stdout);
    assert_eq!((old.status, old.stderr.trim()), (1, "error: 2 of 2 GPUs cannot be used"));
}

#[test]
#[ignore = "needs HIP 5's headers, clang and lld"]
fn the_library_stands_in_for_rccl() {
    let library = std::env::current_exe().unwrap().with_file_name("librccl.so");
    let preloaded = format!("{}:{}", FOLDER.join("libamdhip64.so").display(), library.display());
    let machine = two_gpus(XGMI).with("LD_PRELOAD", preloaded).with("NCCL_SOCKET_IFNAME", "lo");
    std::os::unix::fs::symlink(library, machine.path("librccl.so")).unwrap();
    build(&machine.path(""), "rccl_user.cc", "-L. -lrccl -lamdhip64 -pthread -o user");
    let program = std::fs::read(machine.path("user")).unwrap();
    assert!(program.split(|&byte| byte == 0).any(|name| name == b"librccl.so.1"));

    let ended = machine.program(machine.path("user")).output().unwrap();
    let [printed, calls] = [ended.stdout, ended.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(ended.status.success() && calls.contains("GPU 1 allocates"), "{calls}");
    assert!(printed.contains("GPU 0 has 41") && printed.contains("GPU 1 has 41"), "{printed}");
}
