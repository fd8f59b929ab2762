//! Statements and definitions.

use super::scope::Meaning;
use super::{Resolver, next};
use crate::syntax::{Pair, Rule, extent, parts};
use crate::tree::{Body, Clause, Dimension, Hint, Routine, Statement, StatementKind, Text};
use msccl_compiler::{Code, Diagnostic, Span};

impl Resolver<'_> {
    pub(super) fn block(&mut self, block: Pair<'_>) -> Vec<Statement> {
        self.scoped(|this| {
            parts(block).flat_map(parts).filter_map(|it| this.statement(it)).collect()
        })
    }

    /// `None` for a routine's definition, which leaves nothing to run, and after a fault.
    pub(super) fn statement(&mut self, pair: Pair<'_>) -> Option<Statement> {
        let (rule, span) = (pair.as_rule(), self.span(&pair));
        if rule == Rule::block {
            return Some(Statement { kind: StatementKind::If(Vec::new(), self.block(pair)), span });
        }
        let mut rest = parts(pair);
        let first = next(&mut rest);
        let kind = match rule {
            Rule::definition | Rule::procedure => self.definition(first.as_str(), rest)?,
            Rule::repetition => self.scoped(|this| {
                StatementKind::For(this.clauses(first), this.block(next(&mut rest)))
            }),
            Rule::choice => self.choice(std::iter::once(first).chain(rest)),
            Rule::scratch => {
                let lengths = rest.flat_map(parts).map(|it| self.expression(it)).collect();
                StatementKind::Scratch(self.variable(first.as_str()), lengths)
            }
            Rule::requirement => {
                let condition = self.expression(first);
                StatementKind::Require(condition, rest.flat_map(|it| self.message(&it)).collect())
            }
            Rule::postcondition => {
                let place = self.expression(first);
                StatementKind::Ensure { place, sum: self.expression(next(&mut rest)) }
            }
            Rule::protocol => self.protocol(&first)?,
            Rule::chunks => match rest.next() {
                Some(output) => {
                    StatementKind::UnequalChunks(self.expression(first), self.expression(output))
                }
                None => self.setting("chunks", first),
            },
            Rule::setting => self.setting(first.as_str(), next(&mut rest)),
            _ => self.action(first, rest)?,
        };
        Some(Statement { kind, span })
    }

    fn definition<'t>(
        &mut self,
        name: &str,
        mut rest: impl Iterator<Item = Pair<'t>>,
    ) -> Option<StatementKind> {
        let second = next(&mut rest);
        if let Some(body) = rest.next() {
            self.routine(name, second, body);
            return None;
        }
        let value = self.expression(second);
        Some(StatementKind::Let(self.variable(name), value))
    }

    fn routine(&mut self, name: &str, formals: Pair<'_>, body: Pair<'_>) {
        let (routine, arity) = (self.routines.len(), parts(formals.clone()).count());
        let is_procedure = body.as_rule() == Rule::block;
        let meaning = match is_procedure {
            true => Meaning::Procedure { routine, arity },
            false => Meaning::Function { routine, arity },
        };
        // The name and the number come first, so that the body can call itself.
        self.scope.define(name, meaning);
        self.routines.push(Routine { variables: 0..0, body: Body::Procedure(Vec::new()) });
        let first = self.variables.len();
        let body = self.scoped(|this| {
            parts(formals).for_each(|formal| _ = this.formal(&formal, first));
            match is_procedure {
                true => Body::Procedure(this.block(body)),
                false => Body::Function(this.expression(body)),
            }
        });
        self.routines[routine] = Routine { variables: first..self.variables.len(), body };
    }

    pub(super) fn clauses(&mut self, clauses: Pair<'_>) -> Vec<Clause> {
        let clause = |pair| {
            let mut parts = parts(pair);
            let name = next(&mut parts);
            self.deepen(self.span(&name)).then(|| {
                let over = self.expression(next(&mut parts));
                let variable = self.variable(name.as_str());
                Clause { variable, over, filter: parts.next().map(|it| self.expression(it)) }
            })
        };
        parts(clauses).map_while(clause).collect()
    }

    fn choice<'t>(&mut self, pairs: impl Iterator<Item = Pair<'t>>) -> StatementKind {
        let (mut branches, mut otherwise) = (Vec::new(), Vec::new());
        for pair in pairs {
            if pair.as_rule() == Rule::branch {
                let mut parts = parts(pair);
                branches.push((self.expression(next(&mut parts)), self.block(next(&mut parts))));
            } else {
                otherwise = self.block(pair);
            }
        }
        StatementKind::If(branches, otherwise)
    }

    fn protocol(&mut self, word: &Pair<'_>) -> Option<StatementKind> {
        let span = self.span(word);
        let unknown = |message: String| {
            self.report(Diagnostic::error(Code::UnknownName, message).label(span, "not a protocol"))
        };
        word.as_str().parse().map(StatementKind::Protocol).map_err(unknown).ok()
    }

    fn setting(&mut self, name: &str, value: Pair<'_>) -> StatementKind {
        let value = self.expression(value);
        if let Some(dimension) = Dimension::ALL.into_iter().find(|it| it.name() == name) {
            return StatementKind::Dimension(dimension, self.variable(name), value);
        }
        match name {
            "sizes" => StatementKind::Sizes(value),
            "channel" => StatementKind::Hint(Hint::Channel, value),
            "block" => StatementKind::Hint(Hint::Block, value),
            _ => StatementKind::Hint(Hint::Instances, value),
        }
    }

    /// An assignment, or a call of a procedure.
    fn action<'t>(
        &mut self,
        target: Pair<'_>,
        rest: impl Iterator<Item = Pair<'t>>,
    ) -> Option<StatementKind> {
        let mut rest = rest.peekable();
        let accumulate = rest.next_if(|part| part.as_rule() == Rule::plus_equals).is_some();
        let Some(source) = rest.next() else { return self.procedure_call(target) };
        let (span, word) = (self.span(&target), target.as_str().trim());
        let is_setting = Dimension::ALL.iter().any(|dimension| dimension.name() == word)
            || ["sizes", "protocol", "channel", "block", "instances"].contains(&word)
                && !self.scope.defines(word);
        if is_setting {
            let fault = Diagnostic::error(Code::Syntax, format!("`{word}` takes no `=`"));
            let help = format!("write `{word} {}`", &source.as_str()[..extent(&source).len()]);
            self.report(fault.label(span, "a setting").help(help));
            return None;
        }
        let destination = self.expression(target);
        Some(StatementKind::Assign { destination, accumulate, source: self.expression(source) })
    }

    fn procedure_call(&mut self, operand: Pair<'_>) -> Option<StatementKind> {
        let span = self.span(&operand);
        let mut pieces = parts(operand);
        let call = next(&mut pieces);
        if call.as_rule() == Rule::call && pieces.next().is_none() {
            let mut parts = parts(call);
            let name = next(&mut parts);
            let meaning = self.lookup(name.as_str(), self.span(&name))?;
            if let (Meaning::Procedure { routine, arity }, Some(list)) = (meaning, parts.next()) {
                return Some(StatementKind::Call(routine, self.arguments(&name, list, arity)));
            }
        }
        let fault = Diagnostic::error(Code::Syntax, "this value is not used");
        let help = "a statement assigns to chunks with `=`, or calls a procedure";
        self.report(fault.label(span, "not a statement").help(help));
        None
    }

    /// Cuts a quoted message at each `{name}`.
    fn message(&mut self, string: &Pair<'_>) -> Vec<Text> {
        let (mut rest, end) = (string.as_str().trim_matches('"'), string.as_span().end() - 1);
        let mut pieces = Vec::new();
        while let Some((plain, tail)) = rest.split_once('{')
            && let Some((name, after)) = tail.split_once('}')
        {
            let start = end - tail.len();
            let value = self.named(name, Span::new(self.file, start..start + name.len()));
            pieces.extend([Text::Plain(plain.to_owned()), Text::Value(value)]);
            rest = after;
        }
        pieces.push(Text::Plain(rest.to_owned()));
        pieces
    }
}
