//! Groups a job's communicators by their numbers of ranks and nodes, since one schedule file serves all of
//! a group, and finds the machine that each runs on.

use crate::job::{Communicator, Site};
use crate::{AdviceOptions, Job, Machine, Result, size};
use msccl_compiler::{CollectiveKind, SizeRange};
use msccl_record::Class;
use msccl_selection::Fabric;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// Selection matches a file by ranks and nodes, whichever GPUs a communicator has.
pub(super) struct Shape<'a> {
    pub ranks: usize,
    pub nodes: usize,
    pub members: Vec<Member<'a>>,
}

pub(super) struct Member<'a> {
    pub id: &'a str,
    pub communicator: &'a Communicator,
    pub machine: Machine,
    /// The rates of the links on the route from the first rank to each, and from each to the next. Members
    /// that are equal in these are taken to have equal machines.
    routes: Vec<Vec<u64>>,
}

impl<'a> Shape<'a> {
    pub fn all(
        job: &'a Job,
        options: &AdviceOptions,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Self>> {
        let (mut shapes, mut remarks) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        let default = Machine::default_for(1)?;
        for (id, communicator) in &job.communicators {
            let Communicator { ranks, ref site, .. } = *communicator;
            let machine = match (&options.machine, site) {
                (Some(machine), _) => machine.hosting(ranks, site)?,
                (None, Site::Recorded { nodes, machine }) => {
                    if machine.topology.is_none() && !machine.cpu {
                        remarks
                            .insert("the record has no topology, so H100s on a switch are assumed");
                    }
                    Machine::recorded(ranks, *nodes, machine)?
                }
                (None, _) => {
                    remarks.insert("the files do not describe the machine, so dgx-h100 is assumed");
                    default.hosting(ranks, site)?
                }
            };
            let machine = machine.limited_to(options.limits);
            if *site == Site::Unknown {
                remarks.insert("where the files do not say which hosts had a communicator's ranks, it is taken to fill them in order");
            }
            let topology = machine.holding(ranks)?;
            let rates = |(from, to): (usize, usize)| {
                let links =
                    topology.routes_from(topology.part_of(from)).loaded_to(topology.part_of(to));
                links.into_iter().map(|it| topology.graph()[it].gb_per_s.to_bits()).collect()
            };
            let routes =
                (1..ranks).flat_map(|rank| [(0, rank), (rank - 1, rank)]).map(rates).collect();
            let nodes = Fabric::on(&topology, ranks).nodes;
            shapes.entry((ranks, nodes)).or_default().push(Member {
                id,
                communicator,
                machine,
                routes,
            });
        }
        notes.extend(remarks.into_iter().map(str::to_owned));
        Ok(shapes
            .into_iter()
            .map(|((ranks, nodes), members)| Shape { ranks, nodes, members })
            .collect())
    }

    pub fn classes(&self) -> impl Iterator<Item = Class> {
        BTreeSet::from_iter(self.members.iter().flat_map(|it| it.communicator.classes()))
            .into_iter()
    }

    /// The members that make such calls, the one that makes the most first.
    pub fn users(&self, class: Class) -> impl Iterator<Item = &Member<'a>> {
        let mut users: Vec<_> =
            self.members.iter().filter(|it| it.communicator.calls(class) > 0).collect();
        users.sort_by_key(|it| std::cmp::Reverse(it.communicator.calls(class)));
        users.into_iter()
    }

    /// The first of [`Self::users`] on each distinct machine.
    pub fn distinct_users(&self, class: Class) -> impl Iterator<Item = &Member<'a>> {
        let mut seen = BTreeSet::new();
        self.users(class).filter(move |it| seen.insert(&it.routes))
    }

    /// Such as `allreduce_2x8_64M`, after the nodes, the ranks of each and the first size.
    pub fn algorithm_name(&self, (kind, root): (CollectiveKind, u16), sizes: SizeRange) -> String {
        let root = if kind.is_rooted() { format!("_root{root}") } else { String::new() };
        format!(
            "{kind}{root}_{}x{}_{}",
            self.nodes,
            self.ranks / self.nodes,
            size::format(sizes.min)
        )
    }
}

impl fmt::Display for Shape<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} x {} ranks", self.nodes, self.ranks / self.nodes)
    }
}
