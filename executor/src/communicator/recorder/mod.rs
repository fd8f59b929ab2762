//! Keeps a record of a rank's calls in MSCCL_RECORD's folder.
//!
//! A call only names the *tally* for its kind and size, in its launch's flags. Whatever runs the launch counts and
//! times it there, as `kernels/device/tally.h` describes, and `writer` turns the tallies into a file.

mod reading;
mod tallies;
mod writer;

pub(super) use tallies::TALLY_BYTES;

use super::Choice;
use super::control::Control;
use super::programs::Key;
use super::routes::Routed;
use super::world::{Context, World};
use crate::operation::Call;
use crate::{Device, Options, Result};
use msccl_compiler::Placement;
use msccl_kernels::records::*;
use msccl_record::{CallKind, Class, Entry, Machine, Record};
use msccl_selection::Fabric;
use msccl_topology::Topology;
use std::path::Path;
use tallies::{OTHER, Tallies};
use writer::File;

pub(super) struct Recorder {
    file: File,
    ranks: usize,
    tallies: Tallies,
}

/// A record without calls. `name` is the communicator's, as a number.
pub(super) fn blank(
    (name, rank): (u32, usize),
    device: &Device,
    options: &Options,
    Fabric { ranks, nodes, cpu, ranks_per_gpu, direct, ll128, .. }: Fabric,
    topology: Option<&Topology>,
) -> Record {
    let topology = topology.map(Topology::to_toml_with_places);
    let topology = topology.map(|(description, gpus)| msccl_record::Topology { description, gpus });
    Record {
        communicator: format!("{name:08x}"),
        name: options.name.clone(),
        rank,
        ranks,
        nodes,
        machine: Machine {
            device: device.name().into(),
            cpu,
            ranks_per_gpu,
            direct,
            ll128,
            topology,
        },
        entries: Vec::new(),
    }
}

impl Recorder {
    /// It must be dropped before `control`.
    pub fn start(
        (folder, blank): (&Path, Record),
        world: &World,
        control: &Control,
    ) -> Result<Self> {
        let file = File::create(folder, blank, world, control.counters)?;
        Ok(Recorder { file, ranks: world.ranks, tallies: Tallies::new(world.ranks) })
    }

    /// Like the next, it gives the flags for the call's launch.
    pub fn collective(&mut self, key: Key, call: &Call, choice: impl FnOnce() -> Choice) -> u32 {
        let bytes = call.bytes(self.ranks);
        let class = Class::exact(CallKind::Collective(key.kind), key.root as u16, bytes);
        self.tally(Class { named: key.algorithm.is_some(), ..class }, || {
            let Choice { algorithm, source, form, protocol, stages, .. } = choice();
            let (form, protocol) = (Some(form.to_string()), Some(protocol.to_string()));
            let choice = msccl_record::Choice { algorithm, source, form, protocol, stages };
            (key.placement == Placement::InPlace, Some(choice))
        })
    }

    /// A launch that only copies within the rank is not recorded.
    pub fn sends(&mut self, messages: &[Message]) -> u32 {
        let bytes = |kind| {
            let sizes = messages.iter().filter(|it| it.kind == kind).map(|it| it.bytes);
            sizes.reduce(u64::saturating_add)
        };
        bytes(MESSAGE_SEND).max(bytes(MESSAGE_RECEIVE)).map_or(0, |bytes| {
            self.tally(Class::exact(CallKind::SendRecv, 0, bytes).widened(), || (false, None))
        })
    }

    /// `describe` tells whether the call is in place, and what it runs.
    fn tally(
        &mut self,
        class: Class,
        describe: impl FnOnce() -> (bool, Option<msccl_record::Choice>),
    ) -> u32 {
        let offset = self.tallies.find(class, |class, tally| {
            let (in_place, choice) = if class == OTHER { (false, None) } else { describe() };
            self.file.add(Entry { class, in_place, choice, calls: 0, samples: Vec::new() }, tally);
        });
        (offset / TALLY_ALIGNMENT) << TALLY_BIT
    }
}

impl Context<'_> {
    /// Makes the uneven call that is being prepared count, if calls are recorded. Selection went by `bytes`.
    #[inline]
    pub(super) fn record_uneven(&mut self, kind: CallKind, bytes: u64, routed: &Routed) {
        let Some(recorder) = &mut self.resources.recorder else { return };
        let class = Class { named: routed.owner.is_some(), ..Class::exact(kind, 0, bytes) };
        self.tally = recorder.tally(class, || {
            let (algorithm, source) = (routed.name.clone(), routed.source.clone());
            let (form, protocol, stages) = (None, None, None);
            (false, Some(msccl_record::Choice { algorithm, source, form, protocol, stages }))
        });
    }
}
