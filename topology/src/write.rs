//! Writes a host as a TOML description that reads back as the same graph.

use crate::description::VERSION;
use crate::host::{HostLink, NETWORK_NAME};
use crate::network::Network;
use crate::{Host, Kind, Link};
use std::collections::BTreeSet;
use std::io::{self, Write};

impl Host {
    /// `nodes` replaces the description's own count.
    pub fn write_toml(&self, nodes: Option<usize>, out: &mut dyn Write) -> io::Result<()> {
        let names = self.toml_names();
        let comment = |text: &str| text.replace(char::is_control, " ");
        self.notes.iter().try_for_each(|note| writeln!(out, "# Note: {}.", comment(note)))?;
        for (part, name) in self.parts.iter().zip(&names) {
            let former = Some(&*part.name).filter(|former| former != name);
            let facts: Vec<_> = former.into_iter().chain(part.hardware.facts()).collect();
            if !facts.is_empty() {
                writeln!(out, "# {name}: {}", comment(&facts.join(", ")))?;
            }
        }
        writeln!(out, "version = {VERSION}\ndevice = \"{}\"", self.device.name)?;
        writeln!(out, "gpus = {}\nnics = {}", self.count(Kind::Gpu), self.count(Kind::Nic))?;
        let counts = [
            ("nodes", nodes.unwrap_or(self.nodes)),
            ("nodes_per_domain", self.nodes_per_domain),
            ("ranks_per_gpu", self.ranks_per_gpu),
        ];
        for (key, count) in counts.into_iter().filter(|it| it.1 != 1) {
            writeln!(out, "{key} = {count}")?;
        }
        for (key, kind) in [("switches", Kind::Switch), ("cpus", Kind::Cpu)] {
            let named = self.parts.iter().zip(&names).filter(|(part, _)| part.kind == kind);
            writeln!(out, "{key} = {:?}", named.map(|it| it.1).collect::<Vec<_>>())?;
        }
        let between =
            |[one, other]: [usize; 2]| format!("between = {:?}", [&names[one], &names[other]]);
        writeln!(out, "\nlink = [")?;
        for HostLink { ends, link: Link { gb_per_s, latency_us, message_us } } in
            self.merged_links()
        {
            write!(
                out,
                "    {{ {}, gb_per_s = {gb_per_s:?}, latency_us = {latency_us:?}",
                between(ends)
            )?;
            if message_us > 0.0 {
                write!(out, ", message_us = {message_us:?}")?;
            }
            writeln!(out, " }},")?;
        }
        writeln!(out, "]")?;
        for &(node, ends) in &self.dead {
            writeln!(out, "\n[[dead]]\n{}", between(ends))?;
            node.iter().try_for_each(|node| writeln!(out, "node = {node}"))?;
        }
        if self.network.has_leaves() {
            let Network { rails, nodes_per_leaf, oversubscription, latency_us } = self.network;
            writeln!(out, "\n[network]\nrails = {rails}")?;
            nodes_per_leaf
                .iter()
                .try_for_each(|nodes| writeln!(out, "nodes_per_leaf = {nodes}"))?;
            writeln!(out, "oversubscription = {oversubscription:?}\nlatency_us = {latency_us:?}")?;
        }
        if !self.device.changes.is_empty() {
            writeln!(out, "\n[parameters]")?;
        }
        self.device
            .changes
            .iter()
            .try_for_each(|(key, it)| writeln!(out, "{key} = {}", numbers(it)))
    }

    /// A description numbers its GPUs and NICs. A switch or a CPU keeps its name if a link can
    /// refer to it by that.
    fn toml_names(&self) -> Vec<String> {
        let (mut gpus, mut nics) = (0.., 0..);
        let fixed = self.parts.iter().map(|part| match part.kind {
            Kind::Gpu => gpus.next().map(|index| format!("gpu{index}")),
            Kind::Nic => nics.next().map(|index| format!("nic{index}")),
            Kind::Network => Some(NETWORK_NAME.into()),
            Kind::Switch | Kind::Cpu => None,
        });
        let fixed: Vec<_> = fixed.collect();
        let mut taken: BTreeSet<String> = fixed.iter().flatten().cloned().collect();
        let is_plain = |name: &str| {
            !name.is_empty()
                && name.chars().all(|it| it.is_ascii_alphanumeric() || "_-:./#".contains(it))
        };
        let mut spare = (0..).map(|index| format!("part{index}"));
        let mut choose = |own: &String| {
            let mut candidates = [own.clone()].into_iter().chain(&mut spare);
            candidates.find(|name| is_plain(name) && taken.insert(name.clone()))
        };
        fixed
            .into_iter()
            .zip(&self.parts)
            .filter_map(|(name, it)| name.or_else(|| choose(&it.name)))
            .collect()
    }
}

/// A parameter, which was checked to be a boolean, a number or a list of numbers.
fn numbers(value: &toml::Value) -> String {
    match value {
        toml::Value::Array(all) => {
            format!("[{}]", all.iter().map(numbers).collect::<Vec<_>>().join(", "))
        }
        toml::Value::Boolean(switch) => switch.to_string(),
        toml::Value::Integer(number) => number.to_string(),
        other => format!("{:?}", other.as_float().unwrap_or(f64::NAN)),
    }
}
