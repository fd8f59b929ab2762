//! A built-in with values for its parameters, as one word: `allreduce_tree(pieces=4)`.

use crate::Builtin;
use msccl_dsl::Argument;
use std::fmt;

/// The parameter that every standard built-in has without declaring it. `reorder.rs` applies it.
pub const ORDER: &str = "order";

#[derive(Clone, Debug)]
pub struct Invocation {
    pub builtin: &'static Builtin,
    pub arguments: Vec<(String, Argument)>,
}

/// The word without its arguments.
pub fn base_name(word: &str) -> &str {
    word.split_once('(').map_or(word, |(name, _)| name.trim_end())
}

/// Splits at the separators that are outside all brackets.
pub fn split_outside_brackets(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    text.split(move |it| {
        depth += i32::from(matches!(it, '(' | '[')) - i32::from(matches!(it, ')' | ']'));
        it == separator && depth <= 0
    })
}

impl Invocation {
    pub fn plain(builtin: &'static Builtin) -> Self {
        Invocation { builtin, arguments: Vec::new() }
    }

    /// `None` if the word does not start with a built-in's name.
    pub fn parse(word: &str) -> Option<Result<Self, String>> {
        let builtin = Builtin::find(base_name(word))?;
        let Some((_, rest)) = word.split_once('(') else { return Some(Ok(Self::plain(builtin))) };
        let argument = |text: &str| {
            let (name, value) =
                text.split_once('=').ok_or("expected NAME=VALUE, such as order=[0,2,1]")?;
            Ok((name.trim().to_owned(), value.parse()?))
        };
        let list = rest.strip_suffix(')')?;
        let texts = split_outside_brackets(list, ',').filter(|it| !it.trim().is_empty());
        let arguments = texts.map(argument).collect::<Result<_, String>>();
        let invocation = arguments.map(|arguments| Invocation { builtin, arguments });
        Some(invocation.map_err(|problem| format!("`{word}`: {problem}")))
    }

    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Argument>) -> Self {
        self.arguments.push((name.to_owned(), value.into()));
        self
    }

    /// Whether it says how the ranks are grouped, in place of the hosts.
    pub fn sets_groups(&self) -> bool {
        self.arguments.iter().any(|(name, _)| name == "nodes" || name == "gpus")
    }
}

/// Without spaces, so that it stays one word in a shell.
impl fmt::Display for Invocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.builtin.name)?;
        if self.arguments.is_empty() {
            return Ok(());
        }
        let arguments: Vec<_> =
            self.arguments.iter().map(|(name, it)| format!("{name}={it}")).collect();
        write!(f, "({})", arguments.join(",").replace(' ', ""))
    }
}
