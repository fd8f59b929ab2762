//! The TOML description of a host.

use super::{Host, Kind, LINK_LIMIT, Link, Wire};
use crate::cost::Parameters;
use crate::limits;
use serde::Deserialize;
use std::collections::BTreeSet;
use toml::Spanned;

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    #[serde(default, rename = "version")]
    _version: u32,
    device: Option<String>,
    pub gpus: usize,
    #[serde(default = "one")]
    pub ranks_per_gpu: usize,
    #[serde(default = "one")]
    nodes: usize,
    #[serde(default)]
    pub nics: usize,
    #[serde(default)]
    switches: Vec<String>,
    #[serde(default)]
    cpus: Vec<String>,
    #[serde(default)]
    link: Vec<Spanned<Links>>,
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
    gb_per_s: f64,
    latency_us: f64,
    #[serde(default)]
    message_us: f64,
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
            None | Some(VERSION) => toml::from_str(text).map_err(describe),
            Some(other) => Err(format!("it has version {other}, and this msccl reads {VERSION}")),
        }
    }

    pub fn build(self, text: &str) -> Result<Host, String> {
        let counts = [self.gpus, self.ranks_per_gpu, self.nics.max(1)];
        if !counts.iter().all(|count| (1..=limits::RANKS).contains(count)) {
            return Err(format!(
                "`gpus`, `ranks_per_gpu` and `nics` go from 1 to {}",
                limits::RANKS
            ));
        }
        let parameters = Parameters::of(self.device.as_deref().unwrap_or("h100"), self.parameters)?;
        let Description { ranks_per_gpu, nodes, .. } = self;
        let mut host = Host { ranks_per_gpu, nodes, ..Host::new(parameters) };
        let numbered = |stem, count, kind| (0..count).map(move |it| (format!("{stem}{it}"), kind));
        let parts = numbered("gpu", self.gpus, Kind::Gpu)
            .chain(numbered("nic", self.nics, Kind::Nic))
            .chain(self.switches.into_iter().map(|name| (name, Kind::Switch)))
            .chain(self.cpus.into_iter().map(|name| (name, Kind::Cpu)));
        let mut names = BTreeSet::from([super::NETWORK.to_owned()]);
        for (name, kind) in parts {
            if !names.insert(name.clone()) {
                return Err(format!("two parts are called `{name}`"));
            }
            host.add(name, kind);
        }
        for links in &self.link {
            links.get_ref().add_to(&mut host).map_err(|problem| {
                let line = 1 + text[..links.span().start].matches('\n').count();
                format!("the link at line {line}: {problem}")
            })?;
        }
        Ok(host)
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
        let pairs = match (self.between.as_deref(), &self.among) {
            (Some([one, other]), None) => match_up(find(host, one)?, find(host, other)?)?,
            (None, Some(group)) => all_pairs(&find(host, &group.join(" "))?),
            _ => return Err("it needs either `between`, with two ends, or `among`".into()),
        };
        if host.links.len() + pairs.len() > LINK_LIMIT {
            return Err(format!("a topology has at most {LINK_LIMIT} links"));
        }
        for (from, to) in pairs {
            if from == to {
                return Err(format!("it links {} to itself", host.parts[from].name));
            }
            host.links.push(Link { from, to, wire: Wire { gb_per_s, latency_us, message_us } });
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

/// Stops just past the limit.
fn all_pairs(group: &[usize]) -> Vec<(usize, usize)> {
    let later =
        |(index, &one): (usize, &usize)| group[index + 1..].iter().map(move |&it| (one, it));
    group.iter().enumerate().flat_map(later).take(LINK_LIMIT + 1).collect()
}
