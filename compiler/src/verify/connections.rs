//! Pairs each send with its receive.
//!
//! A connection is named by sender, receiver and channel. One block owns each end, so both ends
//! see its messages in program order, and the k-th send is the k-th receive's. Sorting all sends
//! and all receives by connection lines them up.

use super::graph::{Node, Steps};
use super::report::{Report, counted};
use crate::{Channel, Code, Diagnostic, Operand, Rank, StepRef};
use std::fmt;
use std::ops::Range;

#[derive(Clone, Copy, Default)]
pub(super) struct Message {
    pub sender: Node,
    pub receiver: Node,
    /// Connections are numbered from zero.
    pub connection: u32,
}

/// All messages, numbered by sending step, then transfer, then operand.
pub(super) struct Messages {
    pub all: Vec<Message>,
    pub connections: usize,
    first_sent: Vec<u32>,
    /// Message numbers, by receiving step, then transfer, then operand.
    received: Vec<u32>,
    first_received: Vec<u32>,
}

/// Which receive takes which send, kept with a proof so that no later pass matches them again.
#[derive(Debug)]
pub(crate) struct Matching {
    /// By rank, its first block; and by block, its first step.
    first_block: Vec<u32>,
    first_node: Vec<Node>,
    first_sent: Vec<u32>,
    received: Vec<u32>,
    first_received: Vec<u32>,
}

impl Matching {
    pub fn len(&self) -> usize {
        self.received.len()
    }

    /// The numbers of the messages that a step sends, and of those that it receives, each in the
    /// order of its transfers and operands.
    pub fn of(&self, at: StepRef) -> (Range<usize>, impl Iterator<Item = usize>) {
        let block = self.first_block[at.rank.index()] as usize + at.block.index();
        let node = (self.first_node[block] + at.step) as usize;
        let range = |firsts: &[u32]| firsts[node] as usize..firsts[node + 1] as usize;
        let received = self.received[range(&self.first_received)].iter();
        (range(&self.first_sent), received.map(|&number| number as usize))
    }
}

impl Messages {
    pub fn into_matching(self, first_block: Vec<u32>, first_node: Vec<Node>) -> Matching {
        let Messages { first_sent, received, first_received, .. } = self;
        Matching { first_block, first_node, first_sent, received, first_received }
    }

    /// Gives `None` if it reported a fault.
    pub fn pair(steps: &Steps<'_>, report: &mut Report) -> Option<Self> {
        let (sends, first_sent) = collect(steps, Side::Send);
        let (receives, first_received) = collect(steps, Side::Receive);
        let mut messages = Messages {
            all: vec![Message::default(); sends.len()],
            connections: 0,
            first_sent,
            received: vec![0; receives.len()],
            first_received,
        };
        let mut checker = Checker { steps, report, sends: &sends, receives: &receives };
        let (mut sends, mut receives, mut sound) = (&sends[..], &receives[..], true);
        while let Some(name) =
            sends.first().into_iter().chain(receives.first()).map(|it| it.name).min()
        {
            let (sent, received) = (take(&mut sends, name), take(&mut receives, name));
            sound &= checker.check(name, sent, received);
            messages.connect(sent, received);
        }
        sound.then_some(messages)
    }

    fn connect(&mut self, sends: &[End], receives: &[End]) {
        for (send, receive) in sends.iter().zip(receives) {
            self.received[receive.number as usize] = send.number;
            self.all[send.number as usize] = Message {
                sender: send.node,
                receiver: receive.node,
                connection: self.connections as u32,
            };
        }
        self.connections += 1;
    }

    pub fn sent_by(&self, node: Node) -> Range<usize> {
        self.first_sent[node as usize] as usize..self.first_sent[node as usize + 1] as usize
    }

    pub fn received_by(&self, node: Node) -> impl ExactSizeIterator<Item = usize> {
        let [start, end] = [0, 1].map(|next| self.first_received[node as usize + next] as usize);
        self.received[start..end].iter().map(|&number| number as usize)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Connection {
    sender: Rank,
    receiver: Rank,
    channel: Channel,
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} to rank {} on channel {}", self.sender, self.receiver, self.channel)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Send,
    Receive,
}

impl Side {
    fn verb(self) -> &'static str {
        match self {
            Side::Send => "send",
            Side::Receive => "receive",
        }
    }
}

/// One send or one receive.
struct End {
    name: Connection,
    /// Its position among the program's sends, or among its receives.
    number: u32,
    node: Node,
    chunks: u32,
}

/// One side's ends by connection, and the number of each step's first.
fn collect(steps: &Steps<'_>, side: Side) -> (Vec<End>, Vec<u32>) {
    let (mut ends, mut first) = (Vec::new(), Vec::with_capacity(steps.len() + 1));
    for (node, (at, step)) in (0..).zip(steps.program.steps()) {
        first.push(ends.len() as u32);
        for transfer in &step.transfers {
            let operands =
                if side == Side::Send { &transfer.destinations } else { &transfer.sources };
            for operand in operands {
                let Operand::Link { peer, channel } = *operand else { continue };
                let name = match side {
                    Side::Send => Connection { sender: at.rank, receiver: peer, channel },
                    Side::Receive => Connection { sender: peer, receiver: at.rank, channel },
                };
                ends.push(End { name, number: ends.len() as u32, node, chunks: transfer.count });
            }
        }
    }
    first.push(ends.len() as u32);
    // One number sorts as the tuple of these four would, and much faster.
    ends.sort_unstable_by_key(
        |&End { name: Connection { sender, receiver, channel }, number, .. }| {
            u128::from(sender.0) << 80
                | u128::from(receiver.0) << 64
                | u128::from(channel.0) << 32
                | u128::from(number)
        },
    );
    (ends, first)
}

/// Splits off the leading ends that belong to `name`.
fn take<'a>(ends: &mut &'a [End], name: Connection) -> &'a [End] {
    let (own, rest) = ends.split_at(ends.iter().take_while(|end| end.name == name).count());
    *ends = rest;
    own
}

struct Checker<'a> {
    steps: &'a Steps<'a>,
    report: &'a mut Report,
    sends: &'a [End],
    receives: &'a [End],
}

impl Checker<'_> {
    /// Reports a connection's first fault only: past it, nothing says which ends belong together.
    fn check(&mut self, name: Connection, sends: &[End], receives: &[End]) -> bool {
        (self.one_owner(Side::Send, sends) & self.one_owner(Side::Receive, receives))
            && self.equal_numbers(name, sends, receives)
            && self.equal_sizes(sends, receives)
    }

    fn one_owner(&mut self, side: Side, ends: &[End]) -> bool {
        let steps = self.steps;
        let block = |end: &End| steps.at(end.node).block;
        let Some(second) = ends.iter().find(|end| block(end) != block(&ends[0])) else {
            return true;
        };
        let (first, verb) = (&ends[0], side.verb());
        self.report.add(("two owners", None), steps.site(second.node), || {
            let (one, other) = (steps.at(first.node), steps.at(second.node));
            let message = format!("{one} and {other} both {verb} from {}", first.name);
            Diagnostic::error(Code::Connection, message)
                .label(steps.span(first.node), format!("block {} {verb}s here", one.block))
                .label(steps.span(second.node), format!("block {} {verb}s here", other.block))
                .help("one block owns each end of a connection; give the other its own channel")
        });
        false
    }

    fn equal_numbers(&mut self, name: Connection, sends: &[End], receives: &[End]) -> bool {
        let (surplus, rule, other, opposite) =
            match (sends.get(receives.len()), receives.get(sends.len())) {
                (Some(send), _) => (send, "is never received", receives, self.receives),
                (_, Some(receive)) => (receive, "is never sent", sends, self.sends),
                (None, None) => return true,
            };
        // Two ends that disagree on the channel are one mistake, which the receiver reports.
        let is_send = sends.len() > receives.len();
        let own_side = if is_send { self.sends } else { self.receives };
        let stray = other.is_empty().then(|| stray_channel(name, opposite, own_side)).flatten();
        let points_back = |receive: &End| stray_channel(receive.name, own_side, opposite);
        if is_send && stray.and_then(points_back).is_some_and(|send| send.name == name) {
            return false;
        }
        let steps = self.steps;
        self.report.add((rule, None), steps.site(surplus.node), || {
            let message = format!(
                "the message of {} {rule}: the connection from {name} has {} and {}",
                steps.at(surplus.node),
                counted(sends.len(), "send"),
                counted(receives.len(), "receive"),
            );
            let fault = Diagnostic::error(Code::Connection, message)
                .label(steps.span(surplus.node), format!("this message {rule}"));
            match (stray, other.last()) {
                (Some(end), _) => fault
                    .label(
                        steps.span(end.node),
                        format!("this end is on channel {}", end.name.channel),
                    )
                    .help("both ends of a connection must name the same channel"),
                (None, Some(last)) => fault
                    .label(steps.span(last.node), "the other end's last message")
                    .help("messages match in order, so the missing step may be an earlier one"),
                (None, None) => fault.help("check the peer and the channel at both ends"),
            }
        });
        false
    }

    fn equal_sizes(&mut self, sends: &[End], receives: &[End]) -> bool {
        let mut pairs = sends.iter().zip(receives);
        let Some((send, receive)) = pairs.find(|(send, receive)| send.chunks != receive.chunks)
        else {
            return true;
        };
        let steps = self.steps;
        self.report.add(("sizes", None), steps.site(send.node), || {
            let sent = format!("sends {}", counted(send.chunks, "chunk"));
            let received = format!("receives {}", counted(receive.chunks, "chunk"));
            let (sender, receiver) = (steps.at(send.node), steps.at(receive.node));
            Diagnostic::error(
                Code::Connection,
                format!("{sender} {sent}, but {receiver} {received}"),
            )
            .label(steps.span(send.node), sent)
            .label(steps.span(receive.node), received)
            .help("messages match in order, and a send and its receive need the same count")
        });
        false
    }
}

/// Among `ends`, one between `name`'s ranks on a nearby channel that `answers` does not use.
fn stray_channel<'a>(name: Connection, ends: &'a [End], answers: &[End]) -> Option<&'a End> {
    let next = ends.partition_point(|end| end.name < name);
    let neighbours = ends[next.saturating_sub(1)..].iter().take(2);
    let mut between =
        neighbours.filter(|it| Connection { channel: name.channel, ..it.name } == name);
    between.find(|end| answers.binary_search_by_key(&end.name, |it| it.name).is_err())
}
