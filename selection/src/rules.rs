//! NCCL's list syntax: `LL,Simple`, `^LL128`, `Ring;allreduce:Tree`.

use msccl_algorithms::invocation::split_outside_brackets;
use msccl_compiler::CollectiveKind;
use std::fmt;
use std::str::FromStr;

/// One entry of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rule<T> {
    /// `None` covers every collective without an entry of its own.
    pub kind: Option<CollectiveKind>,
    pub excludes: bool,
    pub words: Vec<T>,
}

impl<T> Rule<T> {
    pub fn admits(&self, listed: impl Fn(&T) -> bool) -> bool {
        self.words.iter().any(listed) != self.excludes
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Rules<T>(pub Vec<Rule<T>>);

impl<T> Default for Rules<T> {
    fn default() -> Self {
        Rules(Vec::new())
    }
}

/// The prefixes that NCCL or RCCL knows for what is no collective here.
const FOREIGN_PREFIXES: [&str; 5] =
    ["SendRecv", "AllGatherV", "AllToAllPivot", "AllToAllGda", "AllToAllvGda"];

impl<T: FromStr<Err: ToString>> FromStr for Rules<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rules = Rules::default();
        for entry in pieces(text, ';') {
            let (prefix, list) =
                entry.split_once(':').map_or((None, entry), |it| (Some(it.0), it.1));
            if rules.push(prefix, list)?.words.is_empty() {
                return Err(format!("the entry `{entry}` lists nothing"));
            }
        }
        Ok(rules)
    }
}

/// As C's `strtok`, which NCCL's parser uses, it passes over empty pieces.
fn pieces(text: &str, separator: char) -> impl Iterator<Item = &str> {
    split_outside_brackets(text, separator).map(str::trim).filter(|piece| !piece.is_empty())
}

impl<T: FromStr<Err: ToString>> Rules<T> {
    /// Takes all that NCCL's parser does, and also gives the parts that have no effect here.
    pub fn from_nccl(text: &str) -> Result<(Self, Vec<&str>), String> {
        let (mut rules, mut ignored) = (Rules::default(), Vec::new());
        let is_foreign =
            |word: &str| FOREIGN_PREFIXES.iter().any(|it| it.eq_ignore_ascii_case(word));
        for entry in pieces(text, ';') {
            match pieces(entry, ':').collect::<Vec<_>>()[..] {
                [] => {}
                [list] => _ = rules.push(None, list)?,
                [prefix, ..] if is_foreign(prefix) => ignored.push(entry),
                [prefix, list, ref surplus @ ..] => {
                    rules.push(Some(prefix), list)?;
                    ignored.extend(surplus);
                }
            }
        }
        Ok((rules, ignored))
    }

    fn push(&mut self, prefix: Option<&str>, list: &str) -> Result<&Rule<T>, String> {
        if prefix.is_none() && !self.0.is_empty() {
            return Err(format!(
                "only the first entry may lack a collective; write `COLLECTIVE:{list}`"
            ));
        }
        let kind = prefix.map(|it| it.trim().parse()).transpose()?;
        let (excludes, list) = list.trim().strip_prefix('^').map_or((false, list), |it| (true, it));
        let words: Result<Vec<T>, T::Err> = pieces(list, ',').map(str::parse).collect();
        self.0.push(Rule { kind, excludes, words: words.map_err(|problem| problem.to_string())? });
        Ok(&self.0[self.0.len() - 1])
    }
}

impl<T> Rules<T> {
    /// A later entry replaces an earlier one.
    pub fn of(&self, kind: CollectiveKind) -> Option<&Rule<T>> {
        self.0.iter().rfind(|rule| rule.kind.is_none_or(|it| it == kind))
    }
}

/// One spelling for each meaning, so that ranks can compare their lists.
impl<T: fmt::Display> fmt::Display for Rules<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = |rule: &Rule<T>| {
            let mut words: Vec<_> = rule.words.iter().map(T::to_string).collect();
            words.sort();
            let prefix = rule.kind.map(|kind| format!("{kind}:")).unwrap_or_default();
            format!("{prefix}{}{}", if rule.excludes { "^" } else { "" }, words.join(","))
        };
        f.write_str(&self.0.iter().map(entry).collect::<Vec<_>>().join(";"))
    }
}
