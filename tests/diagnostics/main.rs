//! Pins what `msccl check` prints for each faulty schedule in `cases/`.
//!
//! To add a case, add a file named `CODE-description.xml` and run with `INSTA_UPDATE=always`.

use std::process::Command;

#[test]
fn each_fault_is_explained() {
    insta::glob!("cases/*.xml", |path| {
        let name = path.file_name().unwrap().to_str().unwrap();
        let run = Command::new(env!("CARGO_BIN_EXE_msccl"))
            .args(["check", name])
            .current_dir(path.parent().unwrap())
            .env_clear()
            .output()
            .unwrap();
        let printed = String::from_utf8(run.stderr).unwrap();
        let (code, _) = name.split_once('-').expect("a case's name starts with its code");
        assert_eq!(run.status.code(), Some(1), "{name}: {printed}");
        assert!(printed.contains(&format!("msccl::{code}")), "{name}: {printed}");
        insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!("check", printed);
        });
    });
}
