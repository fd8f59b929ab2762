//! Checks that the compilers turn the signal and wait primitives into the instructions that each
//! GPU's memory model asks for. AMD's are those of LLVM's "User Guide for AMDGPU Backend".

use super::*;
use msccl_kernels::{DataType, Reduction};
use std::process::Command;

const PROBES: [&str; 6] = [
    "signal_system",
    "signal_device",
    "wait_for_signal",
    "offer_buffers",
    "fence_both_ways",
    "relay_line",
];

/// For each probe, instructions that must come in this order. Each names only the words that matter.
type Expected = [&'static str; PROBES.len()];

const GFX906_AND_GFX908: Expected = [
    "global_store_dword; s_waitcnt vmcnt(0); s_barrier; global_store_dwordx2",
    "global_store_dword; s_waitcnt vmcnt(0); s_barrier; global_store_dwordx2",
    "global_load_dwordx2 glc; s_waitcnt vmcnt(0); buffer_wbinvl1_vol; s_barrier; global_load_dword",
    "s_waitcnt vmcnt(0); global_store_dwordx2",
    "global_store_dword; s_waitcnt vmcnt(0); buffer_wbinvl1_vol; global_load_dword",
    "global_load_dwordx4 glc; global_store_dwordx4; s_nop 1",
];
const GFX90A: Expected = [
    "global_store_dword; s_waitcnt vmcnt(0); s_barrier; buffer_wbl2; s_waitcnt vmcnt(0); \
     global_store_dwordx2",
    "global_store_dword; s_waitcnt vmcnt(0); s_barrier; global_store_dwordx2",
    "global_load_dwordx2 glc; s_waitcnt vmcnt(0); buffer_invl2; buffer_wbinvl1_vol; s_barrier; \
     global_load_dword",
    "buffer_wbl2; s_waitcnt vmcnt(0); global_store_dwordx2",
    "global_store_dword; buffer_wbl2; s_waitcnt vmcnt(0); buffer_invl2; buffer_wbinvl1_vol; \
     global_load_dword",
    "global_load_dwordx4 glc; global_store_dwordx4; s_nop 1",
];
/// `sc0 sc1` is the system's scope. The direct form between GPUs rests on these write-backs and
/// invalidations, since users' buffers are cached.
const GFX942_AND_GFX950: Expected = [
    "global_store_dword; s_waitcnt vmcnt(0); s_barrier; buffer_wbl2 sc0 sc1; s_waitcnt vmcnt(0); \
     global_store_dwordx2 sc0 sc1",
    "global_store_dword; s_waitcnt vmcnt(0); s_barrier; buffer_wbl2 sc1; s_waitcnt vmcnt(0); \
     global_store_dwordx2 sc1",
    "global_load_dwordx2 sc0 sc1; s_waitcnt vmcnt(0); buffer_inv sc0 sc1; s_barrier; \
     global_load_dword",
    "buffer_wbl2 sc0 sc1; s_waitcnt vmcnt(0); global_store_dwordx2 sc0 sc1",
    "global_store_dword; buffer_wbl2 sc0 sc1; s_waitcnt vmcnt(0); buffer_inv sc0 sc1; \
     global_load_dword",
    "global_load_dwordx4 sc0 sc1; global_store_dwordx4 sc0 sc1; s_nop 1",
];
const GFX10: Expected = [
    "global_store_dword; s_waitcnt_vscnt 0x0; s_barrier; global_store_dwordx2",
    "global_store_dword; s_waitcnt_vscnt 0x0; s_barrier; global_store_dwordx2",
    "global_load_dwordx2 glc dlc; s_waitcnt vmcnt(0); buffer_gl1_inv; s_barrier; buffer_gl0_inv; \
     global_load_dword",
    "s_waitcnt_vscnt 0x0; global_store_dwordx2",
    "global_store_dword; s_waitcnt_vscnt 0x0; buffer_gl1_inv; buffer_gl0_inv; global_load_dword",
    "global_load_dwordx4 glc dlc; global_store_dwordx4",
];
const GFX11: Expected = [
    "global_store_b32; s_waitcnt_vscnt 0x0; s_barrier; global_store_b64",
    "global_store_b32; s_waitcnt_vscnt 0x0; s_barrier; global_store_b64",
    "global_load_b64 glc; s_waitcnt vmcnt(0); buffer_gl1_inv; s_barrier; buffer_gl0_inv; \
     global_load_b32",
    "s_waitcnt_vscnt 0x0; global_store_b64",
    "global_store_b32; s_waitcnt_vscnt 0x0; buffer_gl1_inv; buffer_gl0_inv; global_load_b32",
    "global_load_b128 glc dlc; global_store_b128",
];
const GFX12: Expected = [
    "global_store_b32; s_wait_storecnt 0x0; s_barrier_signal; s_barrier_wait; \
     global_wb scope:SCOPE_SYS; s_wait_storecnt 0x0; global_store_b64 scope:SCOPE_SYS",
    "global_store_b32; s_wait_storecnt 0x0; s_barrier_signal; s_barrier_wait; \
     global_store_b64 scope:SCOPE_SYS",
    "global_load_b64 scope:SCOPE_SYS; s_wait_loadcnt 0x0; global_inv scope:SCOPE_SYS; \
     s_wait_loadcnt 0x0; s_barrier_signal; s_barrier_wait; global_inv scope:SCOPE_SE; global_load_b32",
    "global_wb scope:SCOPE_SYS; s_wait_storecnt 0x0; global_store_b64 scope:SCOPE_SYS",
    "global_store_b32; global_wb scope:SCOPE_SYS; s_wait_storecnt 0x0; global_inv scope:SCOPE_SYS; \
     global_load_b32",
    "global_load_b128 scope:SCOPE_SYS; global_store_b128 scope:SCOPE_SYS",
];
const SM_90: Expected = [
    "STG; BAR; MEMBAR SYS; STG 64 STRONG SYS",
    "STG; BAR; MEMBAR GPU; STG 64 STRONG GPU",
    "LDG 64 STRONG SYS; CCTL IVALL; BAR; LDG",
    "STG 64 STRONG SYS",
    "STG; MEMBAR SYS; CCTL IVALL; LDG",
    "LDG 128 STRONG SYS; STG 128 STRONG SYS",
];

fn model_of(arch: Arch) -> Expected {
    match arch.to_string().as_str() {
        "sm_90" => SM_90,
        "gfx906" | "gfx908" => GFX906_AND_GFX908,
        "gfx90a" => GFX90A,
        "gfx942" | "gfx950" => GFX942_AND_GFX950,
        "gfx1030" => GFX10,
        "gfx1100" | "gfx1101" | "gfx1102" | "gfx1151" => GFX11,
        "gfx1200" | "gfx1201" => GFX12,
        other => panic!("{other} has no memory model to be held to"),
    }
}

/// The probes take the place of the kernel's own entry points.
fn probes() -> String {
    let source = KernelSpec::new(DataType::U8, Reduction::Sum).source(&Routine::ALL);
    source.split_once("#line 1 \"entry_points.h\"").unwrap().0.to_owned() + include_str!("probes.h")
}

fn disassembled(compiler: Compiler, source: String) -> String {
    let output = compiler.run(&compiler.enclosed(source));
    let image = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&image, output.unwrap_or_else(|error| panic!("{error}")).1).unwrap();
    let (tool, flag) = match compiler.arch {
        Arch::Nvidia(_) => ("nvdisasm", "--print-code"),
        Arch::Amd(_) => ("llvm-objdump-22", "--disassemble"),
    };
    let ended = Command::new(tool).arg(flag).arg(image.path()).output().expect(tool);
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&ended.stderr));
    String::from_utf8(ended.stdout).unwrap()
}

fn code_of<'a>(probe: &str, listing: &'a str) -> Vec<&'a str> {
    let starts = |line: &str, name: &str| line.trim_end_matches([':', '>']).ends_with(name);
    let is_label = |line: &str, name: &str| line.ends_with(':') && starts(line, name);
    let in_other = |line: &str| PROBES.iter().any(|&name| name != probe && is_label(line, name));
    let lines = listing.lines().skip_while(|line| !is_label(line, probe));
    lines.take_while(|line| !in_other(line)).collect()
}

/// The first of `sequence` that `code` lacks.
fn first_missing<'a>(sequence: &'a str, code: &[&str]) -> Option<&'a str> {
    let has = |line: &str, word: &str| line.split([' ', '\t', ',', '.']).any(|it| it == word);
    let mut lines = code.iter();
    sequence.split("; ").find(|step| !lines.any(|line| step.split(' ').all(|it| has(line, it))))
}

fn check(arch: Arch, tool: &str) {
    let compiler = Compiler::find(arch).unwrap();
    assert!(compiler.to_string().starts_with(tool), "{arch} would be compiled by {compiler}");
    let listing = disassembled(compiler, probes());
    for (probe, sequence) in PROBES.into_iter().zip(model_of(arch)) {
        let code = code_of(probe, &listing);
        assert_eq!(first_missing(sequence, &code), None, "{arch} {probe}:\n{}", code.join("\n"));
    }
}

#[test]
fn a_missing_late_or_narrower_instruction_is_noticed() {
    let missing = |code| first_missing("buffer_wbl2 sc0 sc1; s_waitcnt vmcnt(0); store", code);
    assert_eq!(missing(&["buffer_wbl2 sc0 sc1", "s_waitcnt vmcnt(0)", "store v1"]), None);
    assert!(missing(&["buffer_wbl2 sc0 sc1", "store v1"]).is_some());
    assert!(missing(&["buffer_wbl2 sc0 sc1", "store v1", "s_waitcnt vmcnt(0)"]).is_some());
    assert!(missing(&["buffer_wbl2 sc1", "s_waitcnt vmcnt(0)", "store v1"]).is_some());
}

#[test]
#[ignore = "needs NVRTC and nvdisasm"]
fn through_nvrtc() {
    check(Arch::Nvidia(90), "NVRTC");
}

#[test]
#[ignore = "needs clang 22, lld and llvm-objdump"]
fn through_clang() {
    Arch::amd().for_each(|arch| check(arch, "clang"));
}

/// Such a store assembles, and stays in the caches of its own GPU.
#[test]
#[ignore = "needs clang 22, lld and llvm-objdump"]
fn a_line_that_gfx12_stores_without_its_scope_is_noticed() {
    let (scoped, plain) = ("(volatile LineVector))address =", "(LineVector))address =");
    assert_eq!(probes().matches(scoped).count(), 1);
    let compiler = Compiler::find("gfx1201".parse().unwrap()).unwrap();
    let listing = disassembled(compiler, probes().replace(scoped, plain));
    let missing = first_missing(GFX12[5], &code_of("relay_line", &listing));
    assert_eq!(missing, Some("global_store_b128 scope:SCOPE_SYS"));
}

#[test]
#[ignore = "needs hipRTC and llvm-objdump"]
fn through_hiprtc() {
    check("gfx942".parse().unwrap(), "hipRTC");
}
