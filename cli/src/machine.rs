//! The machine that `--topology` names, and what would run on it.

use crate::failure::Outcome;
use crate::{output, progress};
use msccl::{Call, Machine, Selection};

pub const HELP: &str = "dgx1, dgx-a100, dgx-h100, dgx-b200, nvl72, mi250, mi300x, pcie, shared-h100, \
    cpu, a TOML file, NCCL's topology XML or the output of nvidia-smi topo -m; add :N for N nodes";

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
    if selection.uses_gpu_direct() {
        static SAID: std::sync::Once = std::sync::Once::new();
        SAID.call_once(|| {
            output::note("note: GPUDirect is assumed; NCCL_NET_GDR_LEVEL=LOC predicts without it")
        });
    }
    Ok(selection)
}

/// The part of a machine that a communicator takes, which commands share by flattening.
#[derive(clap::Args)]
pub struct GroupArgs {
    /// Only these GPUs, numbered host by host, such as 0,1,8-9; 0-127/8 is every eighth up to 127
    #[arg(long, value_name = "GPUS", value_delimiter = ',', value_parser = parse_gpus)]
    group: Vec<Gpus>,
}

type Gpus = std::iter::StepBy<std::ops::RangeInclusive<u16>>;

fn parse_gpus(text: &str) -> Result<Gpus, String> {
    let (range, step) = text.split_once('/').unwrap_or((text, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    match [first, last, step].map(|it| it.trim().parse::<u16>()) {
        [Ok(first), Ok(last), Ok(step @ 1..)] if first <= last => {
            Ok((first..=last).step_by(step.into()))
        }
        _ => Err("expected a GPU's number or a rising range, such as 3, 0-7 or 0-127/8".into()),
    }
}

impl GroupArgs {
    pub fn of(&self, machine: Machine) -> Outcome<Machine> {
        let gpus: Vec<_> = self.group.iter().cloned().flatten().map(usize::from).collect();
        Ok(if gpus.is_empty() { machine } else { machine.only_gpus(&gpus)? })
    }
}
