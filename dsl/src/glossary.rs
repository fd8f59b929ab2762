//! What each word of the language means, for an editor to show.

use msccl_compiler::CollectiveKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordKind {
    Keyword,
    Setting,
    Function,
    Buffer,
    Collective,
    Protocol,
}

#[derive(Clone, Copy, Debug)]
pub struct Word {
    pub name: &'static str,
    pub kind: WordKind,
    /// How it is written.
    pub usage: &'static str,
    pub meaning: &'static str,
}

/// Each row has the name, the usage and the meaning.
type Rows = &'static [[&'static str; 3]];

#[rustfmt::skip]
const KEYWORDS: Rows = &[
    ["algorithm", "algorithm name(ranks = 8): allreduce { ... }", "The file's schedule: its parameters, the collective that it computes, and its statements."],
    ["and", "a and b", "1 if neither is 0. It skips `b` if `a` is 0."],
    ["by", "0..n by 2", "Makes a list of every so many numbers of a range. A negative stride counts down."],
    ["else", "a if condition else b", "What holds, or runs, when the condition is 0."],
    ["ensure", "ensure output[r] == input[0] + input[1]", "States a result of a `custom` collective, which the verifier then proves."],
    ["for", "for a in 0..n, b in list if b != a { ... }", "Loops over every combination that the conditions let through."],
    ["if", "if condition { ... } else { ... }", "Chooses. Any number but 0 is true."],
    ["import", "import \"path.msccl\"", "Brings in the top-level `let`s and procedures of a file, and its algorithm as a procedure `name(from, to)`. Without quotes, it names a library or a built-in."],
    ["in", "for a in 0..n", "Gives the range or list that a loop's variable goes through. Elsewhere, `a in list` is 1 if the list or range holds `a`."],
    ["let", "let f(a, b) = value", "Names a value, or defines a function. A name never changes."],
    ["not", "not a", "1 if `a` is 0, and otherwise 0."],
    ["or", "a or b", "1 unless both are 0. It skips `b` if `a` is not 0."],
    ["procedure", "procedure p(a, b) { ... }", "Defines statements to be run as `p(1, output[0])`."],
    ["require", "require condition, \"text with {name}\"", "Stops with this message unless the condition holds."],
    ["scratch", "scratch name[rows][columns]", "Makes a new buffer on every rank, indexed as `name[rank][row][column]`."],
];

#[rustfmt::skip]
const SETTINGS: Rows = &[
    ["ranks", "ranks 16", "The number of ranks. As a parameter, it gets the communicator's."],
    ["chunks", "chunks 4", "The chunks that a call's `count` elements are cut in. The default is 1."],
    ["root", "root 0", "The root of a broadcast, reduce, gather or scatter. As a parameter, it gets the call's."],
    ["protocol", "protocol LL", "The preferred protocol: `LL`, `LL128` or `Simple`, which is the default."],
    ["sizes", "sizes 1K..=4M", "The sizes to serve, in bytes of a rank's larger buffer. Either end may be left out."],
    ["stages", "stages 4", "The optimiser shares each rank's steps among up to this many blocks, so that a large call pipelines. The default is 1."],
    ["channel", "channel 1", "Until the braces end, messages use this channel. Each channel between two ranks is a connection of its own."],
    ["block", "block 1", "Until the braces end, work of one rank with the same number shares a thread block."],
    ["instances", "instances 4", "Until the braces end, each chunk is cut in this many parts, each with blocks and channels of its own."],
];

#[rustfmt::skip]
const FUNCTIONS: Rows = &[
    ["abs", "abs(n)", "The magnitude."],
    ["ceil_log2", "ceil_log2(n)", "The logarithm to base 2, rounded up."],
    ["len", "len(x)", "The items of a list or range, or the length of the first axis of chunks."],
    ["log2", "log2(n)", "The logarithm to base 2, rounded down."],
    ["max", "max(a, b, ...)", "The greatest of several numbers, a list or a range."],
    ["min", "min(a, b, ...)", "The least of several numbers, a list or a range."],
    ["popcount", "popcount(n)", "The number of set bits."],
    ["print", "print(value, \"text with {name}\", ...)", "Writes a line while the source is compiled."],
    ["reverse", "reverse(x)", "A list or range, as a list from last to first."],
    ["sum", "sum(input[r] for r in 0..ranks)", "Adds numbers, joins lists, or reduces chunks from left to right. An empty sum is 0."],
];

#[rustfmt::skip]
const BUFFERS: Rows = &[
    ["input", "input[rank][chunk]", "What the caller passes in. It cannot be written."],
    ["output", "output[rank][chunk]", "Where the result must be at the end. It may hold other values on the way."],
];

#[rustfmt::skip]
const PROTOCOLS: Rows = &[
    ["LL", "protocol LL", "A flag beside every four bytes: the least latency, at half the bandwidth."],
    ["LL128", "protocol LL128", "A flag in every cache line. It needs a path on which a line arrives whole, such as NVLink."],
    ["Simple", "protocol Simple", "Plain data, then a fence and a flag: the most bandwidth."],
];

fn result_of(collective: CollectiveKind) -> &'static str {
    match collective {
        CollectiveKind::AllReduce => "Every output is the sum of all inputs.",
        CollectiveKind::AllGather => "Every output is all inputs, in rank order.",
        CollectiveKind::ReduceScatter => "Rank r has part r of the sum of all inputs.",
        CollectiveKind::AllToAll => "Part p of rank r's input is part r of rank p's output.",
        CollectiveKind::Broadcast => "Every output is the root's input.",
        CollectiveKind::Reduce => "The root has the sum of all inputs.",
        CollectiveKind::Gather => "The root has all inputs, in rank order.",
        CollectiveKind::Scatter => "Rank r has part r of the root's input.",
        CollectiveKind::Custom => "The result is what the `ensure` statements say.",
    }
}

pub fn glossary() -> impl Iterator<Item = Word> {
    let tables = [
        (WordKind::Keyword, KEYWORDS),
        (WordKind::Setting, SETTINGS),
        (WordKind::Function, FUNCTIONS),
        (WordKind::Buffer, BUFFERS),
        (WordKind::Protocol, PROTOCOLS),
    ];
    let words = tables.into_iter().flat_map(|(kind, rows)| {
        rows.iter().map(move |&[name, usage, meaning]| Word { name, kind, usage, meaning })
    });
    words.chain(CollectiveKind::ALL.map(|it| Word {
        name: it.name(),
        kind: WordKind::Collective,
        usage: it.name(),
        meaning: result_of(it),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tree::Intrinsic;

    #[test]
    fn every_function_is_explained_and_every_keyword_is_reserved() {
        for (name, _) in Intrinsic::NAMES {
            assert!(glossary().any(|it| it.name == name), "{name}");
        }
        for word in glossary() {
            // `by` can only follow the end of a range, so sources may use it as a name too.
            let is_reserved = word.kind == WordKind::Keyword && word.name != "by";
            assert_eq!(crate::is_name(word.name), !is_reserved, "{}", word.name);
        }
    }
}
