//! The environment variables that steer selection.

use super::rules::{Rule, Rules};
use super::{SelectError, builtins};
use msccl_base::variables;
use msccl_compiler::{CollectiveKind, Form, Protocol, Schedule};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub(super) const XML_FILES: &str = "MSCCL_XML_FILES";
pub(super) const ALGO_DIR: &str = "MSCCL_ALGO_DIR";
pub(super) const CONFIG: &str = "MSCCL_CONFIG";
pub(super) const TUNING_FILE: &str = "MSCCL_TUNING_FILE";
pub(super) const NAMES: &str = "MSCCL_ALGO";
const FAMILIES: &str = "NCCL_ALGO";
const PROTOCOLS: &str = "NCCL_PROTO";
const OPTIMIZE: &str = "MSCCL_OPTIMIZE";
const INVARIANT: &str = "MSCCL_INVARIANT";
const LEAST_CHANNELS: [&str; 3] = ["NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS"];
const MOST_CHANNELS: [&str; 3] = ["NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS"];
const ENABLE: [&str; 2] = ["RCCL_MSCCL_ENABLE", "NCCL_MSCCL_ENABLE"];

/// The default loads nothing and allows everything.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Binds the protocol, whatever NCCL_PROTO says.
    pub protocol: Option<Protocol>,
    /// Binds the form. `MSCCL_OPTIMIZE=0` sets it to [`Form::Written`].
    pub form: Option<Form>,
    /// Those that the program itself gives. They are tried before any file.
    pub(super) schedules: Vec<Arc<Schedule>>,
    pub(super) files: Vec<String>,
    pub(super) folder: Option<String>,
    pub(super) config: Option<String>,
    pub(super) tuning: Option<String>,
    /// The variable that turned the loading of files off.
    pub(super) disabled_by: Option<&'static str>,
    pub(super) names: Rules<String>,
    families: Rules<Family>,
    protocols: Rules<Protocol>,
    /// Whether a sum's bits must not depend on its element's position or its call's size.
    invariant: bool,
    /// What NCCL takes in its variables, and has no effect here.
    ignored: Vec<(&'static str, String)>,
}

impl Settings {
    pub fn from_env() -> Result<Self, SelectError> {
        Self::from_vars(variables::get)
    }

    /// An empty value counts as none.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, SelectError> {
        let value = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let (mut disabled_by, mut ignored) = (None, Vec::new());
        for (name, text) in ENABLE.into_iter().filter_map(|name| Some((name, value(name)?))) {
            let enabled = nccl_number(&text).map(|it| it != 0).unwrap_or_else(|| {
                let enabled = !["false", "no", "off"].contains(&&*text.trim().to_lowercase());
                let taken = u8::from(enabled);
                ignored.push((name, format!("`{text}` is not a number, and is taken as {taken}")));
                enabled
            });
            disabled_by = disabled_by.or((!enabled).then_some(name));
        }
        let switch = |name| {
            variables::switch(&value(name).unwrap_or_default())
                .map_err(|problem| SelectError::Setting { name, problem })
        };
        let (optimize, invariant) = (switch(OPTIMIZE)?, switch(INVARIANT)?);
        let families = parse_nccl_list(FAMILIES, value, &mut ignored)?;
        let files = value(XML_FILES).unwrap_or_default();
        let files = files.split(':').map(str::trim).filter(|path| !path.is_empty());
        Ok(Settings {
            protocol: None,
            form: (optimize == Some(false)).then_some(Form::Written),
            invariant: invariant.unwrap_or_else(|| asks_nccl_for_invariance(&families, value)),
            schedules: Vec::new(),
            files: files.map(str::to_owned).collect(),
            folder: value(ALGO_DIR),
            config: value(CONFIG),
            tuning: value(TUNING_FILE),
            disabled_by,
            names: parse(NAMES, value)?,
            families,
            protocols: parse_nccl_list(PROTOCOLS, value, &mut ignored)?,
            ignored,
        })
    }

    /// Binds the protocol, if one is given.
    #[must_use]
    pub fn with_protocol(self, protocol: impl Into<Option<Protocol>>) -> Self {
        Settings { protocol: protocol.into().or(self.protocol), ..self }
    }

    /// Each serves the calls that it would as a loaded file, but only for its own ranks and root.
    #[must_use]
    pub fn with_schedules(self, schedules: Vec<Arc<Schedule>>) -> Self {
        Settings { schedules, ..self }
    }

    /// Binds the form, if one is given.
    #[must_use]
    pub fn with_form(self, form: impl Into<Option<Form>>) -> Self {
        Settings { form: form.into().or(self.form), ..self }
    }

    pub(super) fn is_invariant(&self, kind: CollectiveKind) -> bool {
        self.invariant && matches!(kind, CollectiveKind::AllReduce | CollectiveKind::ReduceScatter)
    }

    /// For a schedule that a call names itself, which leaves nothing to choose between.
    pub(super) fn without_invariance(self) -> Settings {
        Settings { invariant: false, ..self }
    }

    /// Those of `usable` that may run. If NCCL_PROTO lists none of them, all may.
    pub(super) fn protocols(&self, kind: CollectiveKind, usable: &[Protocol]) -> Vec<Protocol> {
        let rule = self.protocols.of(kind).filter(|_| self.honours_protocols(kind, usable));
        let allows = |protocol: &Protocol| match self.protocol {
            Some(bound) => bound == *protocol,
            None => rule.is_none_or(|it| it.admits(|word| word == protocol)),
        };
        usable.iter().copied().filter(allows).collect()
    }

    fn honours_protocols(&self, kind: CollectiveKind, usable: &[Protocol]) -> bool {
        let leaves_one = |rule: &Rule<_>| usable.iter().any(|it| rule.admits(|word| word == it));
        self.protocol.is_some() || self.protocols.of(kind).is_none_or(leaves_one)
    }

    /// The entry of NCCL_ALGO for this collective. One without a prefix covers only the collectives
    /// for which NCCL has algorithms.
    fn family_rule(&self, kind: CollectiveKind) -> Option<&Rule<Family>> {
        use CollectiveKind::{AllToAll, Custom, Gather, Scatter};
        let covers = |rule: &&Rule<_>| {
            rule.kind.is_some() || !matches!(kind, AllToAll | Gather | Scatter | Custom)
        };
        self.families.of(kind).filter(covers)
    }

    fn honours_families(&self, kind: CollectiveKind) -> bool {
        let families = builtins::of_kind(kind).map(|it| Family::of_builtin(it.name));
        let mut families = families.chain([Family::MSCCL]);
        self.family_rule(kind).is_none_or(|rule| families.any(|it| rule.admits(|&word| word == it)))
    }

    /// Why NCCL_ALGO rules a family out, if it does. A list that leaves nothing rules nothing out.
    pub(super) fn family_ban(&self, kind: CollectiveKind, family: Family) -> Option<String> {
        let rule = self.family_rule(kind).filter(|_| self.honours_families(kind))?;
        (!rule.admits(|&word| word == family))
            .then(|| format!("{FAMILIES}={} leaves out {family}", self.families))
    }

    /// These settings as if NCCL_ALGO were not set.
    pub(super) fn without_families(&self) -> Settings {
        Settings { families: Rules::default(), ..self.clone() }
    }

    /// One line for each of NCCL's variables that is not honoured in full.
    pub(super) fn warnings(&self, usable: &[Protocol]) -> Vec<String> {
        let unmet = |honours: &dyn Fn(CollectiveKind) -> bool| {
            let kinds = CollectiveKind::ALL.into_iter().filter(|&kind| !honours(kind));
            kinds.map(CollectiveKind::name).collect::<Vec<_>>().join(", ")
        };
        let mut remarks = self.ignored.clone();
        let kinds = unmet(&|kind| self.honours_families(kind));
        if !kinds.is_empty() {
            let list = &self.families;
            remarks.push((
                FAMILIES,
                format!("`{list}` leaves no algorithm for {kinds}, so msccl chooses"),
            ));
        }
        let kinds = unmet(&|kind| self.honours_protocols(kind, usable));
        if !kinds.is_empty() {
            let usable: Vec<_> = usable.iter().map(|it| it.name()).collect();
            let (list, usable) = (&self.protocols, usable.join(", "));
            let remark = format!(
                "`{list}` leaves no protocol that is safe between these ranks for {kinds}, \
                 so msccl chooses among {usable}"
            );
            remarks.push((PROTOCOLS, remark));
        }
        remarks.sort_by_key(|remark| remark.0);
        let line = |same: &[(&str, String)]| {
            let texts: Vec<_> = same.iter().map(|remark| &*remark.1).collect();
            format!("{}: {}", same[0].0, texts.join("; "))
        };
        remarks.chunk_by(|one, other| one.0 == other.0).map(line).collect()
    }

    fn names_files(&self) -> bool {
        !self.files.is_empty() || self.folder.is_some() || self.config.is_some()
    }

    /// The values that do not name a file, since paths may differ between ranks.
    pub(super) fn fingerprint(&self) -> [(&'static str, String); 6] {
        let protocols = self.protocol.map_or(self.protocols.to_string(), |it| it.to_string());
        let optimize = match self.form {
            None => "1".to_owned(),
            Some(Form::Written) => "0".to_owned(),
            Some(form) => format!("{form} only"),
        };
        [
            (ENABLE[0], u8::from(self.disabled_by.is_none() || !self.names_files()).to_string()),
            (NAMES, self.names.to_string()),
            (FAMILIES, self.families.to_string()),
            (PROTOCOLS, protocols),
            (OPTIMIZE, optimize),
            (INVARIANT, u8::from(self.invariant).to_string()),
        ]
    }
}

/// NCCL has no switch for batch invariance, so model servers ask for its tree, in which all of a
/// channel's elements are added alike. vLLM and SGLang also fix the number of channels, because NCCL
/// would pick it by the call's size. Earlier releases of SGLang set only `allreduce:tree`.
/// A plain `NCCL_ALGO=Tree` is how clusters are tuned, and keeps the speed of two trees.
fn asks_nccl_for_invariance(
    families: &Rules<Family>,
    value: impl Fn(&str) -> Option<String>,
) -> bool {
    let Some(rule) = families.of(CollectiveKind::AllReduce) else { return false };
    let admits = |name| rule.admits(|&word| word == Family(name));
    let names_only_tree = rule.kind.is_some() && rule.words == [Family("Tree")];
    admits("Tree") && !admits("Ring") && (names_only_tree || fixes_channel_count(value))
}

/// Whether the bounds leave NCCL one number of channels.
fn fixes_channel_count(value: impl Fn(&str) -> Option<String>) -> bool {
    let bound = |name| nccl_number(&value(name)?).filter(|&it| it > 0);
    let least = LEAST_CHANNELS.into_iter().filter_map(bound).max().unwrap_or(1);
    MOST_CHANNELS.into_iter().filter_map(bound).any(|most| most <= least)
}

fn parse<T: FromStr<Err = String>>(
    name: &'static str,
    value: impl Fn(&str) -> Option<String>,
) -> Result<T, SelectError> {
    let text = value(name).unwrap_or_default();
    text.parse().map_err(|problem| SelectError::Setting { name, problem })
}

fn parse_nccl_list<T: FromStr<Err = String>>(
    name: &'static str,
    value: impl Fn(&str) -> Option<String>,
    ignored: &mut Vec<(&'static str, String)>,
) -> Result<Rules<T>, SelectError> {
    let text = value(name).unwrap_or_default();
    let (rules, parts) =
        Rules::from_nccl(&text).map_err(|problem| SelectError::Setting { name, problem })?;
    ignored.extend(parts.iter().map(|part| (name, format!("`{part}` has no effect"))));
    Ok(rules)
}

/// The number that `text` starts with. NCCL reads it with C's `strtoll`, which takes any base.
fn nccl_number(text: &str) -> Option<i64> {
    let sign = if text.trim().starts_with('-') { -1 } else { 1 };
    let text = text.trim().trim_start_matches(['+', '-']).to_ascii_lowercase();
    let (text, radix) = match text.strip_prefix("0x") {
        Some(digits) => (digits, 16),
        None => (&*text, if text.starts_with('0') { 8 } else { 10 }),
    };
    let digits = text.chars().map_while(|it| it.to_digit(radix)).map(i64::from);
    let append = |number: i64, digit| number.saturating_mul(radix.into()).saturating_add(digit);
    digits.reduce(append).map(|number| sign * number)
}

/// A word of NCCL_ALGO.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Family(&'static str);

impl Family {
    /// Loaded files, and the built-ins that NCCL has no name for.
    pub const MSCCL: Family = Family("MSCCL");
    /// The last five stand for hardware that no schedule uses, so they match nothing.
    const WORDS: [&str; 9] = [
        "Ring",
        "Tree",
        "PAT",
        "MSCCL",
        "CollNet",
        "CollNetDirect",
        "CollNetChain",
        "NVLS",
        "NVLSTree",
    ];

    pub fn of_builtin(name: &str) -> Family {
        match name.split_once('_') {
            Some((_, "ring")) => Family("Ring"),
            Some((_, "tree" | "rails_tree")) => Family("Tree"),
            Some((_, "doubling") | ("allgather" | "reducescatter", "rails")) => Family("PAT"),
            _ => Family::MSCCL,
        }
    }
}

impl FromStr for Family {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        Self::WORDS.into_iter().find(|it| it.eq_ignore_ascii_case(word)).map(Family).ok_or_else(
            || {
                let valid = Self::WORDS.join(", ");
                format!(
                    "`{word}` is not valid; the values are {valid} ({NAMES} takes schedules' names)"
                )
            },
        )
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}
