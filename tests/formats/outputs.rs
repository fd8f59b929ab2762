//! Files that commands write: never over an input, and never in part.

use crate::msccl;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

const MSCCL: &str = env!("CARGO_BIN_EXE_msccl");

#[test]
fn no_command_writes_over_its_own_input() {
    let folder = tempfile::tempdir().unwrap();
    let run = |line: &str| msccl(folder.path(), &line.split(' ').collect::<Vec<_>>());
    let source = "import \"size.msccl\"\nalgorithm mine: broadcast {\n ranks size\n root 0\n \
                  for r in 0..ranks { output[r] = input[0] }\n}\n";
    let machine = format!("{}/tests/selection/data/nccl-dump.xml", env!("CARGO_MANIFEST_DIR"));
    let mut npy = b"\x93NUMPY\x01\x00\x3a\x00".to_vec();
    npy.extend(b"{'descr': '|u1', 'fortran_order': False, 'shape': (2, 1)}\n\x01\x02");
    for (name, bytes) in [
        ("mine.msccl", source.into()),
        ("size.msccl", "let size = 2\n".into()),
        ("faulty.msccl", "algorithm faulty: allreduce { ranks 2 }\n".into()),
        ("machine.xml", fs::read(machine).unwrap()),
        ("in.npy", npy),
    ] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    std::os::unix::fs::symlink("mine.msccl", folder.path().join("link")).unwrap();
    assert_eq!(run("run mine.msccl --backend cpu --trace trace.json").status, 0);
    let contents = || {
        let paths = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        paths
            .map(|path| (fs::read(&path).unwrap(), path))
            .collect::<std::collections::BTreeSet<_>>()
    };
    let before = contents();
    for line in [
        "compile mine.msccl -o mine.msccl",
        "compile mine.msccl -o ./link",
        "compile mine.msccl -o size.msccl",
        "view mine.msccl -o mine.msccl",
        "view faulty.msccl -o faulty.msccl",
        "view mine.msccl --topology machine.xml -o machine.xml",
        "view mine.msccl --trace trace.json -o trace.json",
        "run mine.msccl --backend cpu --trace mine.msccl",
        "run mine.msccl --backend cpu --input in.npy --output in.npy",
        "tune allreduce --backend cpu --ranks 2 -o t.json --measurements t.json",
    ] {
        let run = run(line);
        assert!(run.status == 2 && run.stderr.contains("cannot write"), "{line}: {}", run.stderr);
        assert!(contents() == before, "{line}");
    }
}

#[test]
fn a_signal_during_writing_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let names =
        || fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect::<Vec<_>>();
    let compile = "compile allreduce_ring -D ranks=128 --out-of-place -o plan.json";

    // The limit on a file's size raises its signal in the middle of the writing, every time.
    let script = format!("ulimit -c 0; ulimit -f 8; exec '{MSCCL}' {compile}");
    let status = Command::new("sh").args(["-c", &script]).current_dir(&folder).status().unwrap();
    assert_eq!((status.signal(), names()), (Some(libc::SIGXFSZ), Vec::new()));

    let mut command = Command::new(MSCCL);
    let mut child = command.args(compile.split(' ')).current_dir(&folder).spawn().unwrap();
    while names().is_empty() && child.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    if child.try_wait().unwrap().is_none() {
        let kill = format!("kill {}", child.id());
        Command::new("sh").args(["-c", &kill]).stderr(Stdio::null()).status().unwrap();
    }
    child.wait().unwrap();
    // On a busy machine the signal may come after the file is whole.
    assert!(names().iter().all(|name| name == "plan.json"), "{:?}", names());
}
