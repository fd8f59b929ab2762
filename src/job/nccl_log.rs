//! The lines that NCCL and RCCL log for each call and each new communicator:
//!
//! ```text
//! host:71:95 [2] NCCL INFO comm 0x55a0 rank 2 nRanks 16 nNodes 2 localRanks 8 localRank 2 MNNVL 0
//! host:71:95 [2] NCCL INFO comm 0x55a0 rank 2 nranks 16 cudaDev 2 busId 3b000 commId 0x9f1c - Init COMPLETE
//! host:71:71 [2] NCCL INFO AllReduce: opCount 0 sendbuff 0x7f10 recvbuff 0x7f10 count 8 datatype 7 op 0 root 0 comm 0x55a0 [nranks=16] stream 0x56b0
//! ```
//!
//! A line names a communicator by its address in one process. Only the first two kinds tell which
//! addresses belong together, and they may be missing.

use super::{Communicator, Job, Seen, Site, bytes_of};
use crate::DataType;
use msccl_compiler::{CollectiveKind, limits};
use msccl_record::{CallKind, Class, Entry};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, BufRead, Read};

const MARK: &str = "NCCL INFO ";
/// A longer line is cut in pieces, so that a file without line ends takes no more memory.
const LINE_BYTES: u64 = 1 << 16;

#[derive(Default)]
pub(super) struct NcclLog {
    members: Vec<Member>,
    /// The latest member at each address, by host and process.
    by_address: HashMap<(String, String), usize>,
    damaged_lines: u64,
}

/// One rank's end of a communicator.
#[derive(Default)]
struct Member {
    /// As `host:pid`.
    process: String,
    device: String,
    ranks: usize,
    rank: Option<usize>,
    nodes: Option<usize>,
    id: Option<String>,
    entries: BTreeMap<Class, Entry>,
    /// The bytes of the latest sends, if those went to ranks 0, 1 and so on.
    sends_in_order: Vec<u64>,
}

/// The words of a line after its mark, which are names and values in turn.
struct Fields<'a>(Vec<&'a str>);

impl<'a> Fields<'a> {
    fn text(&self, name: &str) -> Option<&'a str> {
        self.0.windows(2).find(|it| it[0].eq_ignore_ascii_case(name)).map(|it| it[1])
    }

    fn number(&self, name: &str) -> Option<usize> {
        self.text(name)?.parse().ok()
    }

    fn address(&self, name: &str) -> Option<u64> {
        u64::from_str_radix(self.text(name)?.strip_prefix("0x")?, 16).ok()
    }

    fn ranks(&self) -> Option<usize> {
        let of_call =
            || self.0.iter().find_map(|it| it.strip_prefix("[nranks=")?.strip_suffix(']'));
        let ranks = self.text("nranks").or_else(of_call)?.parse().ok();
        ranks.filter(|it| (1..=limits::RANKS).contains(it))
    }
}

impl NcclLog {
    /// Whether the text has any line for a call.
    pub fn read(&mut self, mut text: impl BufRead) -> io::Result<bool> {
        let (mut bytes, mut has_calls) = (Vec::new(), false);
        while text.by_ref().take(LINE_BYTES).read_until(b'\n', &mut bytes)? > 0 {
            // Processes that share a terminal write into the middle of each other's lines.
            let line = msccl_topology::without_styling(&String::from_utf8_lossy(&bytes));
            let parts: Vec<_> = line.split(MARK).collect();
            for part in parts.windows(2) {
                let fields = Fields(part[1].split_whitespace().collect());
                if fields.0.get(1) == Some(&"opCount") && fields.text("sendbuff").is_some() {
                    has_calls = true;
                    self.damaged_lines += u64::from(self.count(part[0], &fields).is_none());
                } else if fields.text("nNodes").is_some() || part[1].contains("Init COMPLETE") {
                    self.introduce(part[0], &fields);
                }
            }
            bytes.clear();
        }
        Ok(has_calls)
    }

    /// A communicator that starts may have the address of one that has gone.
    fn member(&mut self, prefix: &str, fields: &Fields<'_>, starts: bool) -> Option<&mut Member> {
        // The prefix ends in `host:pid:tid [device]`.
        let mut words = prefix.split_whitespace().rev();
        let (device, process) = (words.next()?, words.next()?.rsplit_once(':')?.0);
        let (key, ranks) = ((process.to_owned(), fields.text("comm")?.to_owned()), fields.ranks()?);
        let goes_on = |&index: &usize| {
            let known: &Member = &self.members[index];
            known.ranks == ranks && (!starts || known.entries.is_empty())
        };
        let index = self.by_address.get(&key).copied().filter(goes_on).unwrap_or_else(|| {
            let (process, device) = (process.to_owned(), device.to_owned());
            self.members.push(Member { process, device, ranks, ..Member::default() });
            self.by_address.insert(key, self.members.len() - 1);
            self.members.len() - 1
        });
        Some(&mut self.members[index])
    }

    fn introduce(&mut self, prefix: &str, fields: &Fields<'_>) {
        let Some(member) = self.member(prefix, fields, true) else { return };
        member.rank = fields.number("rank").filter(|&it| it < member.ranks);
        member.nodes = fields.number("nNodes").or(member.nodes);
        member.id = fields.text("commId").map(str::to_owned);
    }

    fn count(&mut self, prefix: &str, fields: &Fields<'_>) -> Option<()> {
        let name = fields.0[0].strip_suffix(':')?;
        let dtype = DataType::ALL.get(fields.number("datatype")?)?;
        let (count, root) = (fields.number("count")? as u64, fields.number("root")?);
        let (bytes, member) = (bytes_of(count, dtype.size())?, self.member(prefix, fields, false)?);
        let root = Some(root).filter(|&it| it < member.ranks)?;
        match name {
            "Send" => member.send(root, bytes),
            // Each has its send.
            "Recv" => {}
            _ => {
                let kind: CollectiveKind = name.parse().ok()?;
                let (inputs, outputs) = kind.segments(member.ranks);
                let larger = bytes_of(bytes, inputs.max(outputs))?;
                let root = if kind.is_rooted() { root as u16 } else { 0 };
                let class = Class::exact(CallKind::Collective(kind), root, larger);
                // In place, the smaller buffer lies within the larger.
                let in_place = (fields.address("sendbuff").zip(fields.address("recvbuff")))
                    .is_some_and(|(input, output)| match inputs > outputs {
                        true => output.wrapping_sub(input) < larger,
                        false => input.wrapping_sub(output) < larger,
                    });
                member.end_sends();
                if bytes > 0 {
                    Seen { in_place, ..Seen::new(class) }.count_in(&mut member.entries);
                }
            }
        }
        Some(())
    }

    pub fn add_to(mut self, job: &mut Job) {
        if self.damaged_lines > 0 {
            let lines = self.damaged_lines;
            job.notes.push(format!("skipped lines of calls that are damaged or unknown: {lines}"));
        }
        self.members.iter_mut().for_each(Member::end_sends);
        self.members.retain(|it| !it.entries.is_empty());
        // Without ids, the first communicator of some size on each GPU is taken for one, then the second, and so on.
        let (mut pools, mut earlier) = (BTreeMap::<_, Vec<_>>::new(), HashMap::<_, usize>::new());
        for member in self.members {
            let shape = (member.ranks, member.nodes, member.id.clone());
            let turn = earlier
                .entry((member.process.clone(), member.device.clone(), shape.clone()))
                .or_default();
            pools.entry((shape, *turn)).or_default().push(member);
            *turn += 1;
        }
        for (((ranks, nodes, id), _), pool) in pools {
            let hosts = BTreeSet::from_iter(
                pool.iter().filter_map(|it| it.process.rsplit_once(':')).map(|it| it.0),
            );
            let nodes = nodes.or((pool.len() == ranks).then_some(hosts.len()));
            let site =
                nodes.filter(|&it| ranks.is_multiple_of(it)).map_or(Site::Unknown, Site::Nodes);
            let is_one = pool.len() <= ranks
                && BTreeSet::from_iter(pool.iter().filter_map(|it| it.rank)).len() == pool.len();
            let mut members = pool.into_iter().peekable();
            while members.peek().is_some() {
                let placed = |(place, mut member): (usize, Member)| {
                    if !is_one {
                        // Shares mean nothing without the rank that sent them.
                        member.entries.values_mut().for_each(|it| it.samples.clear());
                    }
                    (member.rank.filter(|_| is_one).unwrap_or(place), member.entries)
                };
                let entries = members.by_ref().take(ranks).enumerate().map(placed).collect();
                let communicator =
                    Communicator { name: id.clone(), ranks, site: site.clone(), entries };
                job.communicators.insert(job.communicators.len().to_string(), communicator);
            }
        }
    }
}

impl Member {
    /// PyTorch makes an all-to-all of a send to each rank in turn, its own included.
    fn send(&mut self, peer: usize, bytes: u64) {
        if peer != self.sends_in_order.len() {
            self.end_sends();
        }
        if peer != self.sends_in_order.len() {
            return Seen::transfer(bytes).count_in(&mut self.entries);
        }
        self.sends_in_order.push(bytes);
        if self.sends_in_order.len() == self.ranks {
            let shares = std::mem::take(&mut self.sends_in_order);
            let kind = CallKind::Collective(CollectiveKind::AllToAll);
            let call = match bytes_of(bytes, self.ranks).filter(|&it| it > 0) {
                Some(all) if shares.iter().all(|&it| it == bytes) => {
                    Seen::new(Class::exact(kind, 0, all))
                }
                _ => Seen::uneven(shares),
            };
            call.count_in(&mut self.entries);
        }
    }

    fn end_sends(&mut self) {
        self.sends_in_order.drain(..).for_each(|it| Seen::transfer(it).count_in(&mut self.entries));
    }
}
