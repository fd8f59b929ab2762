//! Imports of the user's own files, and parameters from the command line.

use crate::shell;
use std::path::Path;

#[test]
fn imports_are_found_beside_the_file_that_names_them() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("site/parts")).unwrap();
    for (name, text) in [
        ("site/parts/machine.msccl", "\u{feff}let gpus = 3\r\n"),
        ("site/parts/moves.msccl", "import \"machine.msccl\"\nlet next(r) = (r + 1) % gpus"),
        (
            "site/shift.msccl",
            "import \"parts/moves.msccl\"\nimport \"parts/../parts/machine.msccl\"\n\
             algorithm shift: custom { ranks gpus; for r in 0..ranks {\n\
             ensure output[(r + 1) % 3] == input[r]; output[next(r)] = input[r] } }",
        ),
        (
            "site/hidden.msccl",
            "import \"parts/moves.msccl\"\nalgorithm a: allreduce { ranks gpus }",
        ),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let (status, text) = shell(folder.path(), "msccl check site/shift.msccl");
    assert!(status == 0 && text.contains("custom on 3 ranks"), "{text}");
    let (status, text) = shell(folder.path(), "msccl check site/hidden.msccl");
    assert!(status == 1 && text.contains("`gpus` is not defined"), "{text}");
}

#[test]
fn a_wrong_name_on_the_command_line_is_wrong_usage_and_gets_advice() {
    for (arguments, advice) in [
        ("check allreduce_ring -D rank=4", "did you mean `ranks`?"),
        ("check allreduce_tree -D depth=4", "it has `ranks`, `pieces` and `trees`"),
        ("check alltoall_two_step -D ranks=4", "-D nodes=N -D gpus=G"),
        ("check allreduce_rign", "did you mean `allreduce_ring`?"),
        ("list --source allreduce", "see `msccl list`"),
    ] {
        let (status, text) = shell(Path::new("."), &format!("msccl {arguments}"));
        assert!(status == 2 && text.contains(advice), "{arguments}: {text}");
    }
}
