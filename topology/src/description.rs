//! The TOML description of a host.

use crate::domains::NVSWITCH;
use crate::host::{Device, NETWORK, NETWORK_NAME};
use crate::network::Network;
use crate::{GPU_LIMIT, Host, Kind, LINK_LIMIT, Link, Parameters};
use serde::Deserialize;
use std::collections::BTreeSet;
use toml::Spanned;

/// Version 2 added `nodes_per_domain`, and the parameters `link_efficiency`, `network_efficiency`, `direct_access`,
/// `gate_us` and `full_blocks_us`. Version 3 added the parameter `gpu_direct`, and version 4 `rdma`.
pub(crate) const VERSION: u32 = 4;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Description {
    #[serde(default, rename = "version")]
    _version: u32,
    device: Option<String>,
    pub gpus: usize,
    #[serde(default = "one")]
    pub ranks_per_gpu: usize,
    #[serde(default = "one")]
    nodes: usize,
    #[serde(default = "one")]
    nodes_per_domain: usize,
    #[serde(default)]
    pub nics: usize,
    #[serde(default)]
    switches: Vec<String>,
    #[serde(default)]
    cpus: Vec<String>,
    #[serde(default)]
    link: Vec<Spanned<Links>>,
    #[serde(default)]
    dead: Vec<Spanned<Dead>>,
    #[serde(default)]
    network: Network,
    #[serde(default)]
    parameters: toml::Table,
}

fn one() -> usize {
    1
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Links {
    between: Option<Vec<String>>,
    among: Option<Vec<String>>,
    torus: Option<Vec<usize>>,
    gb_per_s: f64,
    latency_us: f64,
    #[serde(default)]
    message_us: f64,
}

/// Links that are down, on one node or on all.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Dead {
    between: [String; 2],
    node: Option<usize>,
}

impl Description {
    pub fn parse(text: &str) -> Result<Self, String> {
        /// Read first, since another version may differ in all the rest.
        #[derive(Deserialize)]
        struct Label {
            version: Option<u32>,
        }
        let describe = |cause: toml::de::Error| cause.to_string().trim_end().to_owned();
        match toml::from_str::<Label>(text).map_err(describe)?.version {
            None | Some(1..=VERSION) => toml::from_str(text).map_err(describe),
            Some(other) => {
                Err(format!("it has version {other}, and this msccl reads 1 to {VERSION}"))
            }
        }
    }

    pub fn build(self, text: &str) -> Result<Host, String> {
        let counts = [self.gpus, self.ranks_per_gpu, self.nics.max(1)];
        if !counts.iter().all(|count| (1..=GPU_LIMIT).contains(count)) {
            return Err(format!("`gpus`, `ranks_per_gpu` and `nics` go from 1 to {}", GPU_LIMIT));
        }
        let (name, changes) = (self.device.unwrap_or("h100".into()), self.parameters);
        let device = Device { parameters: Parameters::of(&name, changes.clone())?, name, changes };
        let Description { ranks_per_gpu, nodes, nodes_per_domain, network, .. } = self;
        let mut host =
            Host { ranks_per_gpu, nodes, nodes_per_domain, network, ..Host::new(device) };
        let numbered = |stem, count, kind| (0..count).map(move |it| (format!("{stem}{it}"), kind));
        let parts = numbered("gpu", self.gpus, Kind::Gpu)
            .chain(numbered("nic", self.nics, Kind::Nic))
            .chain(self.switches.into_iter().map(|name| (name, Kind::Switch)))
            .chain(self.cpus.into_iter().map(|name| (name, Kind::Cpu)));
        let mut names = BTreeSet::from([NETWORK_NAME.to_owned()]);
        for (name, kind) in parts {
            if !names.insert(name.clone()) {
                return Err(format!("two parts are called `{name}`"));
            }
            host.add(name, kind);
        }
        let placed = |what: &str, start: usize, problem: String| {
            let line = 1 + text[..start].matches('\n').count();
            format!("the {what} at line {line}: {problem}")
        };
        for links in &self.link {
            let added = links.get_ref().add_to(&mut host);
            added.map_err(|problem| placed("link", links.span().start, problem))?;
        }
        host.links = host.merged_links();
        check_domain(&host)?;
        let ports = host.links.iter().filter(|it| it.ends[0] == NETWORK).count();
        network.check(ports).map_err(|problem| format!("in [network]: {problem}"))?;
        for dead in &self.dead {
            let added = dead.get_ref().add_to(&mut host);
            added.map_err(|problem| placed("dead link", dead.span().start, problem))?;
        }
        Ok(host)
    }
}

fn check_domain(host: &Host) -> Result<(), String> {
    match host.nodes_per_domain {
        1 => Ok(()),
        size if !(1..=GPU_LIMIT).contains(&size) => {
            Err(format!("`nodes_per_domain` goes from 1 to {GPU_LIMIT}"))
        }
        _ if host.device.parameters.multiprocessors.is_none() => {
            Err("`nodes_per_domain` needs GPUs, since only they have NVLink".into())
        }
        _ if host.nvswitch().is_none() => Err(format!(
            "`nodes_per_domain` needs a switch called `{NVSWITCH}`, through which the GPUs reach the domain"
        )),
        _ => Ok(()),
    }
}

impl Links {
    fn add_to(&self, host: &mut Host) -> Result<(), String> {
        let Links { gb_per_s, latency_us, message_us, .. } = *self;
        if !(1e-6..).contains(&gb_per_s) {
            return Err("`gb_per_s` must be a positive number".into());
        }
        if ![latency_us, message_us].iter().all(|time| (0.0..=1e9).contains(time)) {
            return Err("`latency_us` and `message_us` must be from 0 to 1e9".into());
        }
        let pairs = match (self.between.as_deref(), &self.among, &self.torus) {
            (Some([one, other]), None, None) => match_up(find(host, one)?, find(host, other)?)?,
            (None, Some(group), None) => all_pairs(&find(host, &group.join(" "))?),
            (None, Some(group), Some(sides)) => torus(&find(host, &group.join(" "))?, sides)?,
            (None, None, Some(sides)) => {
                torus(&(1..=host.count(Kind::Gpu)).collect::<Vec<_>>(), sides)?
            }
            _ => return Err("it needs `between`, with two ends, or `among` or `torus`".into()),
        };
        if host.links.len() + pairs.len() > LINK_LIMIT {
            return Err(format!("a topology has at most {LINK_LIMIT} links"));
        }
        for (from, to) in pairs {
            if from == to {
                return Err(format!("it links {} to itself", host.parts[from].name));
            }
            host.connect(from, to, Link { gb_per_s, latency_us, message_us });
        }
        Ok(())
    }
}

impl Dead {
    /// The host's links must be merged, and so sorted.
    fn add_to(&self, host: &mut Host) -> Result<(), String> {
        let [one, other] = &self.between;
        for (one, other) in match_up(find(host, one)?, find(host, other)?)? {
            let ends = [one.min(other), one.max(other)];
            if host.links.binary_search_by_key(&ends, |it| it.ends).is_err() {
                let [one, other] = [one, other].map(|part| &host.parts[part].name);
                return Err(format!("no link joins {one} and {other}"));
            }
            host.dead.insert((self.node, ends));
        }
        Ok(())
    }
}

/// The parts that a list of names stands for. A name that ends in `*` is all that start so.
fn find(host: &Host, list: &str) -> Result<Vec<usize>, String> {
    let mut found = Vec::new();
    for word in list.split_whitespace() {
        let named =
            |name: &str| word.strip_suffix('*').map_or(name == word, |it| name.starts_with(it));
        let before = found.len();
        found.extend((0..host.parts.len()).filter(|&part| named(&host.parts[part].name)));
        if found.len() == before {
            return Err(format!("`{word}` is no GPU, NIC, switch or CPU of this host"));
        } else if found.len() > LINK_LIMIT {
            return Err(format!("a topology has at most {LINK_LIMIT} links"));
        }
    }
    if found.is_empty() { Err("an end names nothing".into()) } else { Ok(found) }
}

/// Shares the longer list out in order: eight GPUs and four switches make two GPUs on each switch.
fn match_up(one: Vec<usize>, other: Vec<usize>) -> Result<Vec<(usize, usize)>, String> {
    let (many, few) = if one.len() >= other.len() { (one, other) } else { (other, one) };
    if !many.len().is_multiple_of(few.len()) {
        return Err(format!("{} parts do not divide among {}", many.len(), few.len()));
    }
    let each = many.len() / few.len();
    Ok(many.iter().enumerate().map(|(index, &part)| (part, few[index / each])).collect())
}

/// Each member and its next along each side, where the last side varies fastest. A side of two has
/// one link and not two, so sides of two make a hypercube.
fn torus(members: &[usize], sides: &[usize]) -> Result<Vec<(usize, usize)>, String> {
    if sides.iter().try_fold(1usize, |all, &side| all.checked_mul(side)) != Some(members.len()) {
        return Err(format!("the sides {sides:?} do not multiply to {} parts", members.len()));
    }
    let (mut pairs, mut stride) = (Vec::new(), 1);
    for &side in sides.iter().rev().filter(|&&side| side > 1) {
        for (index, &member) in members.iter().enumerate() {
            let place = index / stride % side;
            if side > 2 || place == 0 {
                pairs.push((member, members[index - place * stride + (place + 1) % side * stride]));
            }
        }
        stride *= side;
    }
    Ok(pairs)
}

/// Stops just past the limit.
fn all_pairs(group: &[usize]) -> Vec<(usize, usize)> {
    let later =
        |(index, &one): (usize, &usize)| group[index + 1..].iter().map(move |&it| (one, it));
    group.iter().enumerate().flat_map(later).take(LINK_LIMIT + 1).collect()
}
