//! The machine that `--topology` names, and what would run on it.

use crate::failure::Outcome;
use crate::{output, progress};
use msccl::{Call, Machine, Selection};

pub const HELP: &str = "dgx1, dgx-a100, dgx-h100, dgx-b200, mi250, mi300x, pcie, shared-h100, cpu, \
    a TOML file or NCCL's topology XML; add :N for N nodes";

pub fn find(name: &str) -> Outcome<Machine> {
    Ok(announced(Machine::find(name)?))
}

/// The named machine, or else MSCCL_TOPOLOGY's, or else this one.
pub fn find_or_here(name: Option<&str>) -> Outcome<Machine> {
    Ok(announced(name.map_or_else(Machine::here, Machine::find)?))
}

/// Tells what had to be assumed or ignored, and keeps outputs off its file.
pub fn announced(machine: Machine) -> Machine {
    machine.file().into_iter().for_each(output::protect);
    output::remarks("note", &machine.notes());
    machine
}

/// What would run under this process's variables. Warnings go to standard error.
pub fn select(machine: &Machine, subject: &str, call: &Call) -> Outcome<Selection> {
    let machine = machine.clone().with_environment()?;
    let selection = progress::during(subject, |bar| {
        bar.set_message("comparing candidates");
        machine.select(call)
    })?;
    selection.files().for_each(output::protect);
    output::remarks("warning", selection.warnings());
    Ok(selection)
}
