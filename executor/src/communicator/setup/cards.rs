//! The *card* that each rank sends to all others in the first exchange of start-up, like NCCL's peer info,
//! and what is concluded from all ranks' cards.

use crate::communicator::launcher::Launcher;
use crate::machine::{ThisHost, Whereabouts};
use crate::network::Hosts;
use crate::{Device, Error, Options, Result};
use msccl_base::host;
use msccl_devices::{DeviceInfo, DeviceInternals};
use msccl_kernels::Fp8Flavour;
use msccl_selection::BlockLimits;
use msccl_wiring::Budget;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Serialize, Deserialize)]
pub(super) struct Card {
    /// What must be equal on all ranks, by name.
    pub terms: Vec<(String, String)>,
    pub host: String,
    /// What messages call the host.
    pub host_name: String,
    /// What the system says, whichever host the rank poses as.
    pub machine: String,
    pub container: u64,
    pub socket_domain: (u64, u32),
    pub process: u64,
    /// Rank 0's tell the communicator from others: the first within a process, and the second in logs.
    pub nonce: u64,
    pub name: u32,
    pub block_limit: Option<u32>,
    /// The cores on which the rank may run.
    pub cores: String,
    pub device: DeviceInfo,
    pub whereabouts: Whereabouts,
    pub nvlink_domain: Option<String>,
    /// Of the whole GPU.
    pub budget: Option<Budget>,
}

pub(super) fn introduce(
    device: &Device,
    this_host: &ThisHost,
    options: &Options,
) -> Result<(Launcher, Card)> {
    let launcher = Launcher::new(device, options)?;
    let gpu = device.driver().gpu().map(|gpu| gpu.gpu_info());
    let budget = gpu.zip(launcher.general_module()).map(|(gpu, module)| {
        let promised = Budget::of_gpu(gpu.multiprocessors, gpu.warp_lanes, gpu.line_lanes);
        let resident = std::array::from_fn(|at| {
            module.iter().map(|it| it.resident[at]).fold(promised.resident[at], u32::min)
        });
        // Calls that are to get their multiprocessors in order must take them all at once.
        let gated_bytes = if options.orders_launches {
            u64::MAX
        } else {
            options.gated_bytes.unwrap_or(promised.gated_bytes)
        };
        Budget { resident, gated_bytes, ..promised }
    });
    let layout = gpu.map(|it| (it.warp_lanes, it.line_lanes, it.fp8 == Fp8Flavour::Fnuz));
    let terms = [
        ("the version of msccl", env!("CARGO_PKG_VERSION").to_owned()),
        ("the back end", device.backend().to_string()),
        ("the GPU's family", format!("{layout:?}")),
        ("MSCCL_MAX_BLOCKS", options.max_blocks.map_or("unset".into(), |it| it.to_string())),
        (
            "MSCCL_TOPOLOGY",
            if options.machine.described.is_some() { "set" } else { "unset" }.into(),
        ),
        ("MSCCL_GROUPS_ARE_ALLTOALLS", u8::from(options.groups_are_all_to_alls).to_string()),
        ("NCCL_GRAPH_REGISTER", u8::from(options.graphs_register).to_string()),
        ("the first round", options.first_round.to_string()),
    ];
    let card = Card {
        terms: terms.map(|(name, value)| (name.to_owned(), value)).into(),
        host: options.host.clone().unwrap_or_else(host::identity),
        host_name: options.host.clone().unwrap_or_else(host::name),
        machine: host::identity(),
        container: host::container(),
        socket_domain: host::socket_domain(),
        process: host::process_token()?,
        nonce: u64::from_le_bytes(host::random()?),
        name: u32::from_le_bytes(host::random()?),
        block_limit: options.block_limit.into_iter().chain(options.max_ctas).min(),
        cores: host::allowed_cores(),
        device: device.driver().info().clone(),
        whereabouts: this_host.whereabouts(device.driver().info()),
        nvlink_domain: this_host.nvlink_domain(device.driver().info(), &options.machine),
        budget,
    };
    Ok((launcher, card))
}

/// Names the first thing in which a rank differs from rank 0.
pub(super) fn check_alike<'a>(
    lists: impl Iterator<Item = &'a Vec<(String, String)>>,
) -> Result<()> {
    let lists: Vec<_> = lists.collect();
    let Some(rank) = lists.iter().position(|list| *list != lists[0]) else { return Ok(()) };
    let value = |rank: usize, name: &str| {
        lists[rank]
            .iter()
            .find(|it| it.0 == name)
            .map_or("nothing".into(), |it| format!("`{}`", it.1))
    };
    let mut names = lists[0].iter().chain(lists[rank]).map(|it| it.0.as_str());
    Err(Error::usage(match names.find(|name| value(0, name) != value(rank, name)) {
        Some(name) => format!(
            "the ranks differ in {name}: rank 0 has {}, and rank {rank} has {}",
            value(0, name),
            value(rank, name)
        ),
        None => format!("rank {rank} loaded its schedules in another order than rank 0"),
    }))
}

/// The least that any rank's share of its GPU allows. Ranks that pose as different hosts may share one too.
pub(super) fn agree_on_budget(cards: &[Card], options: &Options) -> Option<Budget> {
    let sharing = count_on_gpus(cards, |card| &card.machine);
    let nccl = cards.iter().filter_map(|card| card.block_limit).min();
    let limits = BlockLimits { own: options.max_blocks, nccl };
    let mut first_processes = BTreeMap::new();
    let shares = cards.iter().filter_map(|card| {
        let (gpu, place) = (card.budget?, (&card.machine, &card.device.identity));
        // All ranks take the least budget, so it is enough that the GPU's later processes ask for fewer blocks.
        let usual = match *first_processes.entry(place).or_insert(card.process) == card.process {
            true => gpu.blocks,
            false => gpu.blocks_beside_products(sharing[&place]),
        };
        let gpu = Budget { blocks: options.usual_blocks.unwrap_or(usual), ..gpu };
        Some(limits.share_of(gpu, sharing[&place]))
    });
    shares.reduce(|a, b| Budget {
        resident: std::array::from_fn(|at| a.resident[at].min(b.resident[at])),
        blocks: a.blocks.min(b.blocks),
        gated_bytes: a.gated_bytes.max(b.gated_bytes),
        ..a
    })
}

/// The most ranks of one host that share a GPU.
pub(super) fn ranks_per_gpu(cards: &[Card]) -> usize {
    let most = count_on_gpus(cards, |card| &card.host).into_values().max();
    cards[0].budget.and(most).unwrap_or(1) as usize
}

fn count_on_gpus(cards: &[Card], host: fn(&Card) -> &String) -> BTreeMap<(&String, &String), u32> {
    let mut counts = BTreeMap::new();
    cards.iter().for_each(|it| *counts.entry((host(it), &it.device.identity)).or_insert(0) += 1);
    counts
}

/// The ranks that can share memory. Containers of one machine can, if they reach each other's
/// sockets. Otherwise they count as different hosts.
pub(super) fn hosts(cards: &[Card]) -> Hosts {
    let containers: BTreeSet<_> = cards.iter().map(|it| (&it.host, it.container)).collect();
    let key = |card: &'_ Card| {
        let is_divided =
            containers.range((&card.host, 0)..=(&card.host, u64::MAX)).nth(1).is_some();
        (card.host.clone(), is_divided.then_some(card.socket_domain))
    };
    Hosts::new(&cards.iter().map(key).collect::<Vec<_>>())
}
