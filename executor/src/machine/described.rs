//! The machine that MSCCL_TOPOLOGY names, and where a job's ranks are on it.

use super::Whereabouts;
use crate::network::Hosts;
use crate::{Error, Result};
use msccl_algorithms::read_text;
use msccl_topology::{Host, PRESETS, PartId, Topology, split_nodes};

#[derive(Debug)]
pub(crate) struct Described {
    name: String,
    host: Host,
}

impl Described {
    pub fn read(name: &str) -> Result<Described> {
        let (host_name, nodes) = split_nodes(name);
        let from_file = || {
            let presets = |problem| format!("{problem}; the presets are {}", PRESETS.join(", "));
            Host::parse(&read_text(host_name).map_err(presets)?)
        };
        let host = Host::preset(host_name, 1).map_or_else(from_file, Ok);
        let host = host.and_then(|host| host.cluster(nodes).map(|_| host));
        Ok(Described { name: name.into(), host: host.map_err(|it| fault(name, it))? })
    }

    pub fn notes(&self) -> &[String] {
        self.host.notes()
    }

    pub(super) fn fault(&self, problem: String) -> Error {
        fault(&self.name, problem)
    }

    /// Each of the job's hosts is one described host. A job on a single host may fill several.
    pub(super) fn place(
        &self,
        hosts: &Hosts,
        ranks: &[&Whereabouts],
    ) -> std::result::Result<Topology, String> {
        let firsts = (0..ranks.len()).filter(|&rank| hosts.first_with(rank) == rank);
        let members: Vec<Vec<_>> = firsts.map(|first| hosts.ranks_with(first).collect()).collect();
        let (host_name, nodes) = split_nodes(&self.name);
        // Some presets take their size from the job.
        let resized = Host::preset(host_name, members.iter().map(Vec::len).max().unwrap_or(1));
        let host = resized.as_ref().unwrap_or(&self.host);
        let stated = host.cluster(nodes)?;
        let topology = if stated.nodes() < members.len() {
            host.cluster(Some(members.len()))?
        } else {
            stated
        };
        let gpus = topology.gpus().len() / topology.nodes();
        let room =
            if members.len() == 1 { topology.ranks() } else { topology.ranks() / topology.nodes() };

        let with_bus_id = |rank: &Whereabouts| {
            let bus_id = |&gpu: &PartId| topology.graph()[gpu].hardware.bus_id.as_ref();
            topology.gpus()[..gpus].iter().position(|gpu| bus_id(gpu) == Some(&rank.bus_id))
        };
        let with_number = |rank: &Whereabouts| rank.place.filter(|it| it.1 == gpus).map(|it| it.0);
        let mut places = vec![0; ranks.len()];
        for (node, members) in members.iter().enumerate() {
            let all = |find: &dyn Fn(&Whereabouts) -> Option<usize>| {
                members.iter().map(|&rank| find(ranks[rank])).collect::<Option<Vec<_>>>()
            };
            let in_order = || {
                let places = (0..members.len()).map(|it| it / topology.ranks_per_gpu());
                (members.len() <= room).then(|| places.collect())
            };
            let found = all(&with_bus_id).or_else(|| all(&with_number)).or_else(in_order);
            let found = found.ok_or_else(|| {
                let (first, count) = (members[0], members.len());
                format!("it has room for {room} ranks, and the host of rank {first} has {count}")
            })?;
            members.iter().zip(found).for_each(|(&rank, gpu)| places[rank] = node * gpus + gpu);
        }
        Ok(topology.with_ranks_on(places))
    }
}

fn fault(name: &str, problem: String) -> Error {
    Error::usage(format!("MSCCL_TOPOLOGY `{name}`: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `hosts` has a letter for each rank.
    fn places(
        name: &str,
        hosts: &str,
        numbers: &[usize],
    ) -> std::result::Result<Vec<usize>, String> {
        let rank = |rank: usize| Whereabouts {
            place: numbers.get(rank).map(|&it| (it, 8)),
            ..Whereabouts::default()
        };
        let ranks: Vec<_> = (0..hosts.len()).map(rank).collect();
        let (hosts, ranks) = (Hosts::new(hosts.as_bytes()), ranks.iter().collect::<Vec<_>>());
        let topology = Described::read(name).unwrap().place(&hosts, &ranks)?;
        Ok((0..ranks.len()).map(|rank| topology.gpu_of(rank)).collect())
    }

    #[test]
    fn ranks_are_on_their_own_gpus_or_else_fill_the_host_in_order() {
        assert_eq!(places("dgx1", "aab", &[5, 2, 7]).unwrap(), [5, 2, 15]);
        assert_eq!(places("mi250", "aab", &[5, 2, 7]).unwrap(), [0, 1, 16]);
        assert_eq!(places("dgx1", "abab", &[]).unwrap(), [0, 8, 1, 9]);
        assert_eq!(places("shared-h100", "aaa", &[]).unwrap(), [0; 3]);
        assert_eq!(places("dgx1:2", "aaaaaaaaa", &[]).unwrap()[8], 8);
        assert!(places("dgx1", "aaaaaaaaa", &[]).unwrap_err().contains("room for 8 ranks"));
    }
}
