//! The values that a user gives to an algorithm's parameters.

use crate::syntax::{self, Pair, Rule, parts};
use std::fmt;

/// A value for a parameter of a schedule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[warn(missing_docs)]
pub enum Argument {
    /// A whole number.
    Number(i64),
    /// A list, whose items may be lists too.
    List(Vec<Argument>),
}

#[warn(missing_docs)]
impl Argument {
    /// The number, unless it is a list.
    pub fn number(&self) -> Option<i64> {
        match self {
            Argument::Number(number) => Some(*number),
            Argument::List(_) => None,
        }
    }

    fn read(pair: Pair<'_>) -> Option<Self> {
        if pair.as_rule() != Rule::signed {
            return parts(pair).map(Self::read).collect::<Option<_>>().map(Argument::List);
        }
        let text = pair.as_str();
        let magnitude = syntax::number(text.trim_start_matches(['-', '+']));
        let signed = magnitude.map(|it| if text.starts_with('-') { -it } else { it });
        text.parse().ok().or(signed).map(Argument::Number)
    }
}

impl From<i64> for Argument {
    fn from(number: i64) -> Self {
        Argument::Number(number)
    }
}

/// Numbers and lists as the language writes them. The outermost brackets may be left out.
impl std::str::FromStr for Argument {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |pair: Pair<'_>| match pair
            .clone()
            .into_inner()
            .any(|it| it.as_rule() == Rule::comma)
        {
            true => Self::read(pair),
            false => Self::read(parts(pair).next()?),
        };
        let pair = syntax::parse(Rule::argument, text.trim()).ok().filter(|_| !text.contains('#'));
        pair.and_then(read)
            .ok_or_else(|| format!("`{text}` is not a whole number, or a list such as 0,2,1"))
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Argument::Number(number) => number.fmt(f),
            Argument::List(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}
