//! NCCL's list syntax: `LL,Simple`, `^LL128`, `Ring;allreduce:Tree`.

use msccl_compiler::CollectiveKind;
use std::fmt;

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

impl<T: std::str::FromStr<Err: ToString>> std::str::FromStr for Rules<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for entry in text.split(';').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (kind, list) = match entry.split_once(':') {
                Some((prefix, list)) => (Some(prefix.trim().parse()?), list.trim()),
                None if rules.is_empty() => (None, entry),
                None => {
                    return Err(format!(
                        "only the first entry may lack a collective; write `COLLECTIVE:{entry}`"
                    ));
                }
            };
            let (excludes, list) = list.strip_prefix('^').map_or((false, list), |it| (true, it));
            let words = list.split(',').map(str::trim).filter(|word| !word.is_empty());
            let words: Result<Vec<T>, T::Err> = words.map(str::parse).collect();
            let words = words.map_err(|problem| problem.to_string())?;
            if words.is_empty() {
                return Err(format!("the entry `{entry}` lists nothing"));
            }
            rules.push(Rule { kind, excludes, words });
        }
        Ok(Rules(rules))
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
