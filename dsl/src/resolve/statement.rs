//! Statements and definitions.

use super::scope::Meaning;
use super::{Resolver, next};
use crate::SymbolKind;
use crate::syntax::{Pair, Rule, extent, parts};
use crate::tree::{Body, Clause, Dimension, Hint, Routine, Statement, StatementKind, Text};
use msccl_compiler::{Code, Diagnostic, Span};

impl Resolver<'_> {
    pub(super) fn block(&mut self, block: Pair<'_>) -> Vec<Statement> {
        self.scoped(extent(&block), |this| {
            parts(block).flat_map(parts).filter_map(|it| this.statement(it)).collect()
        })
    }

    /// `None` for a routine's definition, which leaves nothing to run, and after a fault.
    pub(super) fn statement(&mut self, pair: Pair<'_>) -> Option<Statement> {
        let (rule, span, bytes) = (pair.as_rule(), self.span(&pair), extent(&pair));
        if rule == Rule::block {
            return Some(Statement { kind: StatementKind::If(Vec::new(), self.block(pair)), span });
        }
        let (keyword, mut rest) = (next(&mut pair.clone().into_inner()), parts(pair));
        let first = next(&mut rest);
        let kind = match rule {
            Rule::definition | Rule::procedure => self.definition(&first, rest)?,
            Rule::repetition => self.scoped(bytes, |this| {
                StatementKind::For(this.clauses(first), this.block(next(&mut rest)))
            }),
            Rule::choice => self.choice(std::iter::once(first).chain(rest)),
            Rule::scratch => {
                let lengths = rest.flat_map(parts).map(|it| self.expression(it)).collect();
                StatementKind::Scratch(
                    self.variable(&first, SymbolKind::Scratch, bytes.end),
                    lengths,
                )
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
                None => self.setting(&keyword, first),
            },
            Rule::setting => self.setting(&keyword, next(&mut rest)),
            _ => self.action(first, rest)?,
        };
        Some(Statement { kind, span })
    }

    fn definition<'t>(
        &mut self,
        name: &Pair<'_>,
        mut rest: impl Iterator<Item = Pair<'t>>,
    ) -> Option<StatementKind> {
        let second = next(&mut rest);
        if let Some(body) = rest.next() {
            self.routine(name, second, body);
            return None;
        }
        let (end, value) = (extent(&second).end, self.expression(second));
        Some(StatementKind::Let(self.variable(name, SymbolKind::Variable, end + 1), value))
    }

    fn routine(&mut self, name: &Pair<'_>, formals: Pair<'_>, body: Pair<'_>) {
        let (routine, arity) = (self.routines.len(), parts(formals.clone()).count());
        let is_procedure = body.as_rule() == Rule::block;
        let (kind, meaning) = match is_procedure {
            true => (SymbolKind::Procedure, Meaning::Procedure { routine, arity }),
            false => (SymbolKind::Function, Meaning::Function { routine, arity }),
        };
        // The name and the number come first, so that the body can call itself.
        self.define(name, kind, meaning, name.as_span().end());
        self.routines.push(Routine { variables: 0..0, body: Body::Procedure(Vec::new()) });
        let first = self.variables.len();
        let body = self.scoped(
            name.as_span().end()..extent(&body).end + usize::from(!is_procedure),
            |this| {
                parts(formals)
                    .for_each(|formal| _ = this.formal(&formal, SymbolKind::Variable, first));
                match is_procedure {
                    true => Body::Procedure(this.block(body)),
                    false => Body::Function(this.expression(body)),
                }
            },
        );
        self.routines[routine] = Routine { variables: first..self.variables.len(), body };
    }

    pub(super) fn clauses(&mut self, clauses: Pair<'_>) -> Vec<Clause> {
        let clause = |pair| {
            let mut parts = parts(pair);
            let name = next(&mut parts);
            self.deepen(self.span(&name)).then(|| {
                let over = self.expression(next(&mut parts));
                let variable = self.variable(&name, SymbolKind::Variable, self.scope.start());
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

    fn setting(&mut self, keyword: &Pair<'_>, value: Pair<'_>) -> StatementKind {
        let (name, end, value) = (keyword.as_str(), extent(&value).end, self.expression(value));
        if let Some(dimension) = Dimension::ALL.into_iter().find(|it| it.name() == name) {
            let variable = self.variable(keyword, SymbolKind::Setting, end + 1);
            return StatementKind::Dimension(dimension, variable, value);
        }
        match name {
            "sizes" => StatementKind::Sizes(value),
            "stages" => StatementKind::Stages(value),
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
            || ["sizes", "stages", "protocol", "channel", "block", "instances"].contains(&word)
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
            match (self.lookup(name.as_str(), self.span(&name)), parts.next()) {
                (Some(Meaning::Procedure { routine, arity }), Some(list)) => {
                    return Some(StatementKind::Call(routine, self.arguments(&name, list, arity)));
                }
                (Some(Meaning::Algorithm(index)), Some(list)) => {
                    return self
                        .composition(index, list)
                        .map(|it| StatementKind::Compose(it.into()));
                }
                (Some(Meaning::Print), Some(list)) => {
                    return Some(StatementKind::Print(self.printed(list)));
                }
                (None, list) => {
                    list.into_iter().for_each(|list| self.check_names(list));
                    return None;
                }
                _ => {}
            }
        }
        let fault = Diagnostic::error(Code::Syntax, "this value is not used");
        let help = "a statement assigns to chunks with `=`, or calls a procedure";
        self.report(fault.label(span, "not a statement").help(help));
        None
    }

    /// The line that `print` makes of its arguments: texts as they are, and values after their source.
    pub(super) fn printed(&mut self, list: Pair<'_>) -> Vec<Text> {
        let arguments: Vec<_> = parts(list.clone()).collect();
        if arguments.iter().any(|it| it.as_rule() == Rule::clauses) {
            return vec![Text::Value(self.expression(list))];
        }
        let (mut pieces, mut joint) = (Vec::new(), "");
        for argument in arguments {
            let written = &argument.as_str()[..extent(&argument).len()];
            let is_whole_text =
                |it: &Pair<'_>| it.as_rule() == Rule::string && it.as_str() == written;
            if let Some(text) = argument.clone().into_inner().flatten().find(is_whole_text) {
                pieces.push(Text::Plain(joint.to_owned()));
                pieces.extend(self.message(&text));
                joint = " ";
            } else {
                let written = written.split_whitespace().collect::<Vec<_>>().join(" ");
                pieces.push(Text::Plain(format!("{joint}{written} = ")));
                pieces.push(Text::Value(self.expression(argument)));
                joint = ", ";
            }
        }
        pieces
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
