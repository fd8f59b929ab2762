//! One rank's trace from `torch.profiler`, as `export_chrome_trace` writes it.
//!
//! PyTorch's NCCL back end describes each call in an event `record_param_comms` on the host. The
//! call's kernels repeat that description, and have the same `External id`.

use super::{Job, Seen, Site, bytes_of};
use msccl_compiler::{CollectiveKind, limits};
use msccl_record::{CallKind, Class};
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Profile {
    #[serde(default)]
    distributed_info: Distributed,
    #[serde(deserialize_with = "communication_only")]
    trace_events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Distributed {
    rank: usize,
    pg_config: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    pg_name: String,
    ranks: Vec<usize>,
}

/// Any event may have a value of any type under these names, so they are typed only once it is known for a call's.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    cat: Value,
    name: Value,
    ts: Value,
    dur: Value,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "External id")]
    id: Value,
    #[serde(rename = "Collective name")]
    collective: Value,
    dtype: Value,
    #[serde(rename = "In msg nelems")]
    inputs: Value,
    #[serde(rename = "Out msg nelems")]
    outputs: Value,
    #[serde(rename = "In split size")]
    splits: Value,
    #[serde(rename = "Group size")]
    ranks: Value,
    #[serde(rename = "Process Group Name")]
    group: Value,
    #[serde(rename = "Process Group Description")]
    description: Value,
    #[serde(rename = "Process Group Ranks")]
    global_ranks: Value,
    /// In a rooted call, the root.
    #[serde(rename = "Rank")]
    root: Value,
}

impl Event {
    fn call(&self) -> Option<&Arguments> {
        self.args.as_ref().filter(|it| it.collective.is_string())
    }

    fn id(&self) -> Option<u64> {
        self.args.as_ref()?.id.as_u64()
    }

    fn is_kernel(&self) -> bool {
        self.cat.as_str().is_some_and(|it| it.eq_ignore_ascii_case("kernel"))
    }
}

/// Drops the other events as they are read, since they are nearly all of a trace's gigabytes.
fn communication_only<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Event>, D::Error> {
    struct Filter;
    impl<'de> Visitor<'de> for Filter {
        type Value = Vec<Event>;

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("a list of events")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<Vec<Event>, A::Error> {
            let is_nccl = |it: &Event| it.name.as_str().is_some_and(|it| it.starts_with("nccl"));
            let is_kept = |it: &Event| it.call().is_some() || (it.is_kernel() && is_nccl(it));
            let all = std::iter::from_fn(|| events.next_element().transpose());
            all.filter(|it| it.as_ref().map_or(true, is_kept)).collect()
        }
    }
    from.deserialize_seq(Filter)
}

pub(super) fn read(job: &mut Job, text: impl Read) -> Result<(), String> {
    let Profile { distributed_info: Distributed { rank: global_rank, pg_config }, trace_events } =
        serde_json::from_reader(text).map_err(|it| it.to_string())?;
    let (calls, undescribed) = calls_in(&trace_events);
    if calls.is_empty() {
        return Err("the trace describes no call; PyTorch does that only for its NCCL back end, \
            so record other jobs with MSCCL_RECORD"
            .into());
    }
    let (mut by_group, mut unknown) = (BTreeMap::new(), BTreeSet::new());
    for (call, time_us) in calls {
        let name = call.collective.as_str().unwrap_or_default();
        let Some(kind) = kind_named(name) else {
            if !["wait", "init", "barrier"].contains(&name) {
                unknown.insert(format!("`{name}`"));
            }
            continue;
        };
        let lacks = |what| format!("a call of `{name}` has no valid {what}");
        let ranks = call.ranks.as_u64().map(|it| it as usize);
        let ranks = ranks
            .filter(|it| (1..=limits::RANKS).contains(it))
            .ok_or_else(|| lacks("`Group size`"))?;
        let seen = call.seen(kind, ranks).ok_or_else(|| lacks("`dtype`, count or root"))?;
        let group = call.group.as_str().unwrap_or_default();
        let (_, entries) = by_group.entry((group, ranks)).or_insert((call, BTreeMap::new()));
        if seen.class.max_bytes > 0 {
            Seen { time_ns: time_us.map(|it| (it * 1e3) as u64), ..seen }.count_in(entries);
        }
    }
    for ((group, ranks), (call, entries)) in by_group {
        // An event cuts a long list short, and the trace's heading has it whole.
        let listed = pg_config.iter().find(|it| it.pg_name == group).map(|it| it.ranks.clone());
        let members =
            listed.filter(|it| it.len() == ranks).or_else(|| list(&call.global_ranks, ranks));
        let rank = members.iter().flatten().position(|&it| it == global_rank);
        // Groups that are split from one parent together may share a name.
        let id = members
            .as_ref()
            .map_or(format!("{group} of {ranks}"), |it| format!("{group} from rank {}", it[0]));
        let name = call.description.as_str().filter(|&it| it != "undefined").map(str::to_owned);
        let site = members.map_or(Site::Unknown, Site::GlobalRanks);
        let communicator = job.communicator(&id, name, ranks, site)?;
        if communicator.entries.insert(rank.unwrap_or(global_rank % ranks), entries).is_some() {
            return Err(format!(
                "another trace is of rank {global_rank} too; give one for each rank"
            ));
        }
    }
    let mut note = |line: String| job.notes.extend((!job.notes.contains(&line)).then_some(line));
    if !unknown.is_empty() {
        note(format!("skipped calls of {}", msccl_topology::abridge(unknown, ", ")));
    }
    if undescribed {
        note(
            "skipped NCCL kernels that the trace does not describe, as those of a graph's replay"
                .into(),
        );
    }
    Ok(())
}

/// Each call in order, with the microseconds of its kernels; and whether any kernel belongs to no call.
fn calls_in(events: &[Event]) -> (Vec<(&Arguments, Option<f64>)>, bool) {
    let (kernels, mut starts): (Vec<_>, Vec<_>) = events.iter().partition(|it| it.is_kernel());
    let mut on_host: BTreeSet<_> = starts.iter().filter_map(|it| it.id()).collect();
    // A trace may lack the host's events, or give kernels ids of their own. Their descriptions must then do.
    let described = || kernels.iter().filter(|it| it.call().is_some());
    if described().count() > 2 * described().filter_map(|it| on_host.get(&it.id()?)).count() {
        (starts, on_host) = Default::default();
    }
    let (mut times_us, mut undescribed) = (HashMap::<u64, f64>::new(), false);
    for kernel in kernels {
        match kernel.id().filter(|it| on_host.contains(it)) {
            Some(id) => *times_us.entry(id).or_default() += kernel.dur.as_f64().unwrap_or(0.0),
            None if on_host.is_empty() && kernel.call().is_some() => starts.push(kernel),
            None => undescribed = true,
        }
    }
    let start_us = |event: &Event| event.ts.as_f64().unwrap_or(0.0);
    starts.sort_by(|one, other| start_us(one).total_cmp(&start_us(other)));
    let time_us = |event: &Event| match event.is_kernel() {
        true => event.dur.as_f64(),
        false => times_us.get(&event.id()?).copied(),
    };
    (starts.into_iter().filter_map(|it| Some((it.call()?, time_us(it)))).collect(), undescribed)
}

/// PyTorch has several names for most, such as `all_gather`, `_allgather_base` and `allgather_into_tensor_coalesced`.
fn kind_named(name: &str) -> Option<CallKind> {
    const ENDINGS: [&str; 5] = ["_coalesced", "_into_tensor", "_tensor", "_base", "_oop"];
    match ENDINGS.iter().fold(name, |name, ending| name.trim_end_matches(ending)) {
        "send" | "recv" => Some(CallKind::SendRecv),
        "all_to_allv" => Some(CallKind::Collective(CollectiveKind::AllToAll)),
        name => name.parse().ok().map(CallKind::Collective),
    }
}

impl Arguments {
    fn seen(&self, kind: CallKind, ranks: usize) -> Option<Seen> {
        let size = element_bytes(self.dtype.as_str()?)?;
        let [input, output] = [&self.inputs, &self.outputs].map(|it| bytes_of(it.as_u64()?, size));
        let (input, larger) = (input?, input?.max(output?));
        let CallKind::Collective(collective) = kind else { return Some(Seen::transfer(larger)) };
        let has_splits = self.splits.as_str().is_some_and(|it| it != "[]");
        if collective == CollectiveKind::AllToAll && has_splits {
            // Splits count rows, whose length the trace does not give.
            let rows = list(&self.splits, ranks).unwrap_or_default();
            let all = rows.iter().map(|&it| it as u128).sum::<u128>().max(1);
            let shares = rows.iter().map(|&it| (it as u128 * u128::from(input) / all) as u64);
            return Some(Seen::uneven(shares.collect()));
        }
        let root = self.root.as_u64().filter(|_| kind.is_rooted()).unwrap_or(0);
        let class = Class::exact(kind, (root < ranks as u64).then_some(root as u16)?, larger);
        // PyTorch has one tensor for the calls whose input and output are equally large.
        Some(Seen { in_place: collective.segments(2) == (1, 1), ..Seen::new(class) })
    }
}

/// A text such as `[0, 1]`, unless it has been cut short.
fn list(text: &Value, length: usize) -> Option<Vec<usize>> {
    serde_json::from_str(text.as_str()?).ok().filter(|it: &Vec<_>| it.len() == length)
}

/// By the names of `c10::ScalarType`.
fn element_bytes(dtype: &str) -> Option<usize> {
    Some(match dtype {
        "Byte" | "Char" | "Bool" => 1,
        "Short" | "UInt16" | "Half" | "BFloat16" => 2,
        "Int" | "UInt32" | "Float" | "ComplexHalf" => 4,
        "Long" | "UInt64" | "Double" | "ComplexFloat" => 8,
        "ComplexDouble" => 16,
        _ if dtype.starts_with("Float8") || dtype.starts_with("Float4") => 1,
        _ => return None,
    })
}
