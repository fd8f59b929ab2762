//! The names that are in sight, and what each stands for.

use super::{REPORTED_FAULTS, Resolver};
use crate::suggest::closest;
use crate::syntax::{Pair, too_deep};
use crate::tree::{INPUT, Intrinsic, OUTPUT, Variable};
use msccl_compiler::{Code, Diagnostic, Span};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    Variable(Variable),
    Function { routine: usize, arity: usize },
    Procedure { routine: usize, arity: usize },
    Intrinsic(Intrinsic),
}

pub struct Scope {
    meanings: FxHashMap<String, Meaning>,
    /// Every definition in sight, oldest first, with the meaning that it hides.
    history: Vec<(String, Option<Meaning>)>,
}

impl Default for Scope {
    fn default() -> Self {
        let buffers = [("input", Meaning::Variable(INPUT)), ("output", Meaning::Variable(OUTPUT))];
        let intrinsics = Intrinsic::NAMES.map(|(name, it)| (name, Meaning::Intrinsic(it)));
        let meanings = buffers.into_iter().chain(intrinsics);
        Scope { meanings: meanings.map(|(name, it)| (name.into(), it)).collect(), history: vec![] }
    }
}

impl Scope {
    pub fn define(&mut self, name: &str, meaning: Meaning) {
        let hidden = self.meanings.insert(name.to_owned(), meaning);
        self.history.push((name.to_owned(), hidden));
    }

    pub fn defines(&self, name: &str) -> bool {
        self.meanings.contains_key(name)
    }

    pub fn latest(&self) -> Option<(String, Meaning)> {
        self.history.last().map(|(name, _)| (name.clone(), self.meanings[name]))
    }

    fn forget_after(&mut self, mark: usize) {
        for (name, hidden) in self.history.drain(mark..).rev() {
            match hidden {
                Some(meaning) => self.meanings.insert(name, meaning),
                None => self.meanings.remove(&name),
            };
        }
    }
}

impl Resolver<'_> {
    /// Forgets the names that `walk` defines, and the nesting that it enters.
    pub(super) fn scoped<T>(&mut self, walk: impl FnOnce(&mut Self) -> T) -> T {
        let (mark, nesting) = (self.scope.history.len(), self.nesting);
        let result = walk(self);
        self.scope.forget_after(mark);
        self.nesting = nesting;
        result
    }

    /// Enters a level of nesting that has no bracket, until the current scope ends.
    pub(super) fn deepen(&mut self, span: Span) -> bool {
        self.nesting += 1;
        let allowed = self.nesting <= crate::limits::NESTING;
        if !allowed {
            self.report(too_deep(span));
        }
        allowed
    }

    pub(super) fn variable(&mut self, name: &str) -> Variable {
        let variable = self.variables.len();
        self.variables.push(name.to_owned());
        self.scope.define(name, Meaning::Variable(variable));
        variable
    }

    /// Defines a parameter of the list whose variables start at `first`.
    pub(super) fn formal(&mut self, name: &Pair<'_>, first: Variable) -> Variable {
        let word = name.as_str();
        if matches!(self.scope.meanings.get(word), Some(&Meaning::Variable(it)) if it >= first) {
            let fault =
                Diagnostic::error(Code::Syntax, format!("two parameters are called `{word}`"));
            self.report(fault.label(self.span(name), "the second"));
        }
        self.variable(word)
    }

    pub(super) fn lookup(&mut self, name: &str, span: Span) -> Option<Meaning> {
        let meaning = self.scope.meanings.get(name).copied();
        if meaning.is_none() && self.faults.len() < REPORTED_FAULTS {
            let help = if name == "range" {
                "a range is written `start..end`".to_owned()
            } else if name.is_empty() || name.contains(|c: char| !c.is_alphanumeric() && c != '_') {
                "only a name goes between a message's braces: make one with `let`".to_owned()
            } else if self.variables.iter().any(|variable| variable == name) {
                format!("the `{name}` above is out of sight: a name ends with the braces around it")
            } else if let Some(other) = closest(name, self.scope.meanings.keys().map(|it| &**it)) {
                format!("did you mean `{other}`?")
            } else {
                "a name must be defined above its use".to_owned()
            };
            let fault = Diagnostic::error(Code::UnknownName, format!("`{name}` is not defined"));
            self.report(fault.label(span, "unknown name").help(help));
        }
        meaning
    }
}
