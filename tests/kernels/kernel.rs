use crate::Machine;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

#[test]
fn wrong_usage_is_refused_before_a_compiler_is_sought() {
    let machine = Machine::bare();
    for arch in ["gfx900", "sm_60", "sm_90a", "sm_", "sm_+90", "sm_99999999999", "90"] {
        machine.assert_fails(&format!("kernel --arch {arch}"), 2, "it is for gfx906, gfx908");
    }
    machine.assert_fails("kernel", 2, "--arch");
    machine.assert_fails("kernel --arch sm_90 --dtype f24", 2, "`f24` is not a type");
    machine.assert_fails("kernel --arch sm_90 --op xor", 2, "`xor` is not an op");
    machine.assert_fails("kernel --arch sm_90 --op all -o out", 2, "-o takes one type and one op");
    assert_eq!(machine.path("").read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs a machine with no ROCm or CUDA on the loader's path"]
fn a_missing_compiler_is_named() {
    let machine = Machine::bare();
    machine.assert_fails("kernel --arch sm_90", 1, "pip install nvidia-cuda-nvrtc");
    machine.assert_fails("kernel --arch gfx950", 1, "ROCm 7.0 or newer, or clang and lld 20");
}

#[test]
#[ignore = "needs clang and lld"]
fn a_file_is_a_code_object_and_leaves_the_cache_alone() {
    const AMDGPU: u8 = 224;
    const GFX942: u8 = 0x4c;
    let machine = Machine::new();
    let printed = machine.printed("kernel --arch gfx942:sramecc+:xnack- --dtype i64 -o out.co");
    let image = std::fs::read(machine.path("out.co")).unwrap();
    assert_eq!((&image[..4], image[18], image[48]), (&b"\x7fELF"[..], AMDGPU, GFX942));
    assert!(printed.starts_with("gfx942, by "), "{printed}");
    assert!(printed.contains(&format!("i64 sum: {} bytes in out.co", image.len())), "{printed}");
    assert!(printed.contains("\nmsccl_ll128  "), "{printed}");
    assert!(!machine.path(".cache").exists());
}

/// Its `clang-30` counts its runs, and gives the options and source as the image.
fn with_counting_compiler(build: &str, machine: Machine) -> Machine {
    let remarks = msccl_kernels::Routine::ALL.map(msccl_kernels::Routine::symbol).map(|routine| {
        format!(
            "Function Name: {routine} SGPRs: 10 VGPRs: 20 AGPRs: 3 ScratchSize [bytes/lane]: 32 \
             SGPRs Spill: 4 VGPRs Spill: 5 LDS Size [bytes/block]: 64 "
        )
    });
    let script = format!(
        r#"#!/bin/bash
        [[ $1 == --version ]] && echo 'clang version 30.0.0 {build}' && exit
        echo >> "$HOME/runs"
        echo '{}' >&2
        echo "${{@:1:$#-3}}" "$(< "${{@: -3:1}}")" > "${{@: -1}}""#,
        remarks.concat()
    );
    // A file that this process had open for writing might still be busy in another test's child.
    let mut install = std::process::Command::new("sh");
    install.args(["-c", r#"printf '%s\n' "$0" > clang-30 && chmod +x clang-30"#, &script]);
    assert!(install.current_dir(&machine.home).status().unwrap().success());
    let folder = machine.path("").display().to_string();
    machine.with("PATH", folder)
}

/// A hipRTC that knows the GPU would be chosen before the stand-in.
fn counting_machine() -> Machine {
    with_counting_compiler("first", Machine::bare())
}

/// A module takes a run for each routine.
fn compiled_modules(machine: &Machine) -> usize {
    std::fs::read(machine.path("runs")).unwrap_or_default().len()
        / msccl_kernels::Routine::ALL.len()
}

const BYTES: &str = "kernel --arch gfx950 --dtype u8";

#[test]
#[ignore = "needs a machine with no ROCm on the loader's path"]
fn the_cache_is_keyed_by_source_options_and_compiler() {
    let machine = counting_machine();
    let first = machine.json(BYTES);
    let routine = &first["modules"][0]["routines"][2];
    let found = ["registers", "spilled_bytes", "stack_bytes"].map(|key| routine[key].as_u64());
    assert_eq!(found, [Some(23), Some(20), Some(32)]);
    assert_eq!((machine.json(BYTES), compiled_modules(&machine)), (first, 2));

    machine.printed("kernel --arch gfx950 --dtype u8 --op max");
    assert_eq!(compiled_modules(&machine), 3);
    machine.printed("kernel --arch gfx90a --dtype u8");
    assert_eq!(compiled_modules(&machine), 5);
    let machine = with_counting_compiler("second", machine);
    machine.printed(BYTES);
    assert_eq!(compiled_modules(&machine), 7);
}

#[test]
#[ignore = "needs a machine with no ROCm on the loader's path"]
fn filling_the_cache_includes_the_module_for_start_up() {
    let machine = counting_machine();
    let modules = &machine.json("kernel --arch gfx950 --dtype f32 --op all")["modules"];
    assert_eq!(modules.as_array().unwrap().len(), 8);
    assert_eq!((&modules[7]["dtype"], &modules[7]["op"]), (&"any".into(), &"any".into()));
    assert_eq!((&modules[6]["dtype"], &modules[6]["op"]), (&"u8".into(), &"sum".into()));
    // The average of f32 is a pre-multiplied sum, or at some rank counts a saturated one.
    assert_eq!(machine.path(".cache/msccl").read_dir().unwrap().count(), 8);
}

#[test]
#[ignore = "needs a machine with no ROCm on the loader's path"]
fn processes_that_start_at_once_mend_a_half_written_entry() {
    let machine = counting_machine();
    let first = machine.json(BYTES);
    let entry = first["modules"][0]["file"].as_str().unwrap();
    let whole = std::fs::read(entry).unwrap();
    std::fs::write(entry, &whole[..whole.len() / 2]).unwrap();
    let start = |_| machine.command(BYTES).stdout(Stdio::null()).spawn().unwrap();
    let ranks: Vec<_> = (0..8).map(start).collect();
    assert!(ranks.into_iter().all(|mut rank| rank.wait().unwrap().success()));
    assert!(std::fs::read(entry).unwrap() == whole);
    assert_eq!(compiled_modules(&machine), 3, "more than one process compiled it");
    assert_eq!(machine.path(".cache/msccl").read_dir().unwrap().count(), 2);
}

#[test]
#[ignore = "needs a machine with no ROCm on the loader's path"]
fn a_cache_that_is_shared_or_cannot_be_written_is_an_error() {
    let machine = counting_machine().with("MSCCL_CACHE_DIR", "kept");
    std::fs::write(machine.path("kept"), "").unwrap();
    machine.assert_fails(BYTES, 1, "cannot write to the kernel cache `kept`");
    std::fs::remove_file(machine.path("kept")).unwrap();
    machine.printed(BYTES);
    std::fs::set_permissions(machine.path("kept"), Permissions::from_mode(0o777)).unwrap();
    machine.assert_fails(BYTES, 1, "others can write to the kernel cache `kept`");
}
