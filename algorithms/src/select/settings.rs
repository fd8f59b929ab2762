//! The environment variables that steer selection.

use super::SelectError;
use super::rules::Rules;
use msccl_compiler::{CollectiveKind, Form, Protocol};
use std::fmt;
use std::str::FromStr;

pub(super) const XML_FILES: &str = "MSCCL_XML_FILES";
pub(super) const ALGO_DIR: &str = "MSCCL_ALGO_DIR";
pub(super) const CONFIG: &str = "MSCCL_CONFIG";
pub(super) const TUNING_FILE: &str = "MSCCL_TUNING_FILE";
pub(super) const NAMES: &str = "MSCCL_ALGO";
const FAMILIES: &str = "NCCL_ALGO";
const PROTOCOLS: &str = "NCCL_PROTO";
const OPTIMIZE: &str = "MSCCL_OPTIMIZE";
const ENABLE: [&str; 2] = ["RCCL_MSCCL_ENABLE", "NCCL_MSCCL_ENABLE"];

/// The default loads nothing and allows everything.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Binds the protocol, whatever NCCL_PROTO says.
    pub protocol: Option<Protocol>,
    /// Binds the form. `MSCCL_OPTIMIZE=0` sets it to [`Form::Written`].
    pub form: Option<Form>,
    pub(super) files: Vec<String>,
    pub(super) folder: Option<String>,
    pub(super) config: Option<String>,
    pub(super) tuning: Option<String>,
    /// The variable that turned the loading of files off.
    pub(super) disabled_by: Option<&'static str>,
    pub(super) names: Rules<String>,
    families: Rules<Family>,
    protocols: Rules<Protocol>,
}

impl Settings {
    pub fn from_env() -> Result<Self, SelectError> {
        Self::from_vars(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// An empty value counts as none.
    pub fn from_vars(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, SelectError> {
        let value = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        let mut disabled_by = None;
        for name in ENABLE {
            let Switch(enabled) = parse(name, value)?;
            disabled_by = disabled_by.or((!enabled).then_some(name));
        }
        let Switch(optimize) = parse(OPTIMIZE, value)?;
        let files = value(XML_FILES).unwrap_or_default();
        let files = files.split(':').map(str::trim).filter(|path| !path.is_empty());
        Ok(Settings {
            protocol: None,
            form: (!optimize).then_some(Form::Written),
            files: files.map(str::to_owned).collect(),
            folder: value(ALGO_DIR),
            config: value(CONFIG),
            tuning: value(TUNING_FILE),
            disabled_by,
            names: parse(NAMES, value)?,
            families: parse(FAMILIES, value)?,
            protocols: parse(PROTOCOLS, value)?,
        })
    }

    /// Binds the protocol, if one is given.
    #[must_use]
    pub fn with_protocol(self, protocol: impl Into<Option<Protocol>>) -> Self {
        Settings { protocol: protocol.into().or(self.protocol), ..self }
    }

    /// Binds the form, if one is given.
    #[must_use]
    pub fn with_form(self, form: impl Into<Option<Form>>) -> Self {
        Settings { form: form.into().or(self.form), ..self }
    }

    pub(super) fn allows_protocol(&self, kind: CollectiveKind, protocol: Protocol) -> bool {
        match self.protocol {
            Some(bound) => bound == protocol,
            None => self.protocols.of(kind).is_none_or(|it| it.admits(|&word| word == protocol)),
        }
    }

    /// Why NCCL_ALGO rules a family out, if it does. An entry without a prefix covers only the
    /// collectives for which NCCL has algorithms.
    pub(super) fn family_ban(&self, kind: CollectiveKind, family: Family) -> Option<String> {
        use CollectiveKind::{AllToAll, Custom, Gather, Scatter};
        let rule = self.families.of(kind)?;
        let covered = rule.kind.is_some() || !matches!(kind, AllToAll | Gather | Scatter | Custom);
        (covered && !rule.admits(|&word| word == family))
            .then(|| format!("{FAMILIES}={} leaves out {family}", self.families))
    }

    /// The values that do not name a file, since paths may differ between ranks.
    pub(super) fn fingerprint(&self) -> [(&'static str, String); 5] {
        let protocols = self.protocol.map_or(self.protocols.to_string(), |it| it.to_string());
        let optimize = match self.form {
            None => "1".to_owned(),
            Some(Form::Written) => "0".to_owned(),
            Some(form) => format!("{form} only"),
        };
        [
            (ENABLE[0], u8::from(self.disabled_by.is_none()).to_string()),
            (NAMES, self.names.to_string()),
            (FAMILIES, self.families.to_string()),
            (PROTOCOLS, protocols),
            (OPTIMIZE, optimize),
        ]
    }
}

fn parse<T: FromStr<Err = String>>(
    name: &'static str,
    value: impl Fn(&str) -> Option<String>,
) -> Result<T, SelectError> {
    let text = value(name).unwrap_or_default();
    text.parse().map_err(|problem| SelectError::Setting { name, problem })
}

/// On unless it is set to 0.
struct Switch(bool);

impl FromStr for Switch {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        match word.trim() {
            "" | "1" => Ok(Switch(true)),
            "0" => Ok(Switch(false)),
            other => Err(format!("`{other}` is not valid; the values are 0, 1")),
        }
    }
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
            Some((_, "tree")) => Family("Tree"),
            Some((_, "doubling")) => Family("PAT"),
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
