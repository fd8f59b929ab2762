//! The names that are in sight, and what each stands for.

use super::{REPORTED_FAULTS, Resolver};
use crate::suggest::closest;
use crate::syntax::{Pair, too_deep};
use crate::tree::{INPUT, Intrinsic, OUTPUT, Variable};
use crate::{Symbol, SymbolKind};
use msccl_compiler::{Code, Diagnostic, Span};
use rustc_hash::FxHashMap;
use std::ops::Range;

#[derive(Clone, Copy, Debug)]
pub enum Meaning {
    Variable(Variable),
    Function {
        routine: usize,
        arity: usize,
    },
    Procedure {
        routine: usize,
        arity: usize,
    },
    /// An imported one, by its index.
    Algorithm(usize),
    Intrinsic(Intrinsic),
    Print,
}

/// A meaning, and the index of its [`Symbol`] unless the language provides it.
pub type Binding = (Meaning, Option<usize>);

pub struct Scope {
    bindings: FxHashMap<String, Binding>,
    /// Every definition in sight, oldest first, with the binding that it hides.
    history: Vec<(String, Option<Binding>)>,
    /// The bytes of the innermost construct that ends names.
    extent: Range<usize>,
}

impl Default for Scope {
    fn default() -> Self {
        let others = [
            ("input", Meaning::Variable(INPUT)),
            ("output", Meaning::Variable(OUTPUT)),
            ("print", Meaning::Print),
        ];
        let intrinsics = Intrinsic::NAMES.map(|(name, it)| (name, Meaning::Intrinsic(it)));
        let bindings =
            others.into_iter().chain(intrinsics).map(|(name, it)| (name.into(), (it, None)));
        Scope { bindings: bindings.collect(), history: Vec::new(), extent: 0..usize::MAX }
    }
}

impl Scope {
    pub fn define(&mut self, name: &str, binding: Binding) {
        let hidden = self.bindings.insert(name.to_owned(), binding);
        self.history.push((name.to_owned(), hidden));
    }

    pub fn defines(&self, name: &str) -> bool {
        self.bindings.contains_key(name)
    }

    pub fn latest(&self) -> Option<(String, Binding)> {
        self.history.last().map(|(name, _)| (name.clone(), self.bindings[name]))
    }

    pub fn start(&self) -> usize {
        self.extent.start
    }

    fn forget_after(&mut self, mark: usize) {
        for (name, hidden) in self.history.drain(mark..).rev() {
            match hidden {
                Some(binding) => self.bindings.insert(name, binding),
                None => self.bindings.remove(&name),
            };
        }
    }
}

impl Resolver<'_> {
    /// Forgets the names that `walk` defines within `extent`, and the nesting that it enters.
    pub(super) fn scoped<T>(
        &mut self,
        extent: Range<usize>,
        walk: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let (mark, nesting) = (self.scope.history.len(), self.nesting);
        let outer = std::mem::replace(&mut self.scope.extent, extent);
        let result = walk(self);
        self.scope.forget_after(mark);
        (self.nesting, self.scope.extent) = (nesting, outer);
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

    /// Defines `name`, which an editor offers from the offset `seen_from` on.
    pub(super) fn define(
        &mut self,
        name: &Pair<'_>,
        kind: SymbolKind,
        meaning: Meaning,
        seen_from: usize,
    ) {
        let (span, index) = (self.span(name), self.outline.symbols.len());
        let sight = if self.file == self.main { seen_from..self.scope.extent.end } else { 0..0 };
        let name = name.as_str();
        self.outline.symbols.push(Symbol {
            name: name.to_owned(),
            kind,
            span,
            is_exported: false,
            sight,
        });
        self.outline.mentions.push((span, index));
        self.scope.define(name, (meaning, Some(index)));
    }

    pub(super) fn variable(
        &mut self,
        name: &Pair<'_>,
        kind: SymbolKind,
        seen_from: usize,
    ) -> Variable {
        let variable = self.variables.len();
        self.variables.push(name.as_str().to_owned());
        self.define(name, kind, Meaning::Variable(variable), seen_from);
        variable
    }

    /// Defines a parameter of the list whose variables start at `first`.
    pub(super) fn formal(
        &mut self,
        name: &Pair<'_>,
        kind: SymbolKind,
        first: Variable,
    ) -> Variable {
        let word = name.as_str();
        if matches!(self.scope.bindings.get(word), Some(&(Meaning::Variable(it), _)) if it >= first)
        {
            let fault =
                Diagnostic::error(Code::Syntax, format!("two parameters are called `{word}`"));
            self.report(fault.label(self.span(name), "the second"));
        }
        self.variable(name, kind, name.as_span().end())
    }

    pub(super) fn lookup(&mut self, name: &str, span: Span) -> Option<Meaning> {
        if let Some(&(meaning, symbol)) = self.scope.bindings.get(name) {
            self.outline.mentions.extend(symbol.map(|it| (span, it)));
            return Some(meaning);
        }
        let may_be_defined = self.misses_import || self.unread_words.contains(name);
        if !may_be_defined && self.outline.faults.len() < REPORTED_FAULTS {
            let help = if name == "range" {
                "a range is written `start..end`".to_owned()
            } else if name.is_empty() || name.contains(|c: char| !c.is_alphanumeric() && c != '_') {
                "only a name goes between a message's braces: make one with `let`".to_owned()
            } else if self.variables.iter().any(|variable| variable == name) {
                format!("the `{name}` above is out of sight: a name ends with the braces around it")
            } else if let Some(other) = closest(name, self.scope.bindings.keys().map(|it| &**it)) {
                format!("did you mean `{other}`?")
            } else {
                "a name must be defined above its use".to_owned()
            };
            let fault = Diagnostic::error(Code::UnknownName, format!("`{name}` is not defined"));
            self.report(fault.label(span, "unknown name").help(help));
        }
        None
    }
}
