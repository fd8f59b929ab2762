//! Expressions: precedence, literals and calls.

use super::scope::Meaning;
use super::{Resolver, next};
use crate::suggest::counted;
use crate::syntax::{Pair, Rule, extent, number, parts};
use crate::tree::{Expression, ExpressionKind, Intrinsic, Operator, Prefix};
use msccl_compiler::{Code, Diagnostic, Span};
use std::iter::Peekable;
use std::ops::Range;

/// What a fault leaves in the tree, which is then never evaluated.
const PLACEHOLDER: ExpressionKind = ExpressionKind::Number(0);

const COMPARISON: u8 = 3;
/// A prefix takes a power as its operand, so `-2 ** 2` is -4.
const TIGHTEST: u8 = 10;

/// An operator, and how tightly it binds.
fn operator(text: &str) -> (Operator, u8) {
    match text {
        "or" => (Operator::Or, 1),
        "and" => (Operator::And, 2),
        "==" => (Operator::Equal, COMPARISON),
        "!=" => (Operator::Unequal, COMPARISON),
        "<" => (Operator::Less, COMPARISON),
        "<=" => (Operator::AtMost, COMPARISON),
        ">" => (Operator::Greater, COMPARISON),
        ">=" => (Operator::AtLeast, COMPARISON),
        "|" => (Operator::BitOr, 4),
        "^" => (Operator::BitXor, 5),
        "&" => (Operator::BitAnd, 6),
        "<<" => (Operator::ShiftLeft, 7),
        ">>" => (Operator::ShiftRight, 7),
        "+" => (Operator::Add, 8),
        "-" => (Operator::Subtract, 8),
        "*" => (Operator::Multiply, 9),
        "/" => (Operator::Divide, 9),
        "%" => (Operator::Remainder, 9),
        "**" => (Operator::Power, TIGHTEST),
        _ => unreachable!("the grammar has no operator `{text}`"),
    }
}

fn binding_of(token: &Pair<'_>) -> u8 {
    if token.as_rule() == Rule::membership { COMPARISON } else { operator(token.as_str()).1 }
}

fn joined(first: Expression, rest: Vec<(Operator, Expression)>) -> Expression {
    let Some((_, last)) = rest.last() else { return first };
    let span = through(first.span, last.span);
    Expression { kind: ExpressionKind::Operations(Box::new(first), rest), span }
}

fn through(first: Span, last: Span) -> Span {
    Span::new(first.file, first.start as usize..last.start as usize + usize::from(last.len))
}

impl Resolver<'_> {
    /// Takes any rule from `expression` down to a single token.
    pub(super) fn expression(&mut self, pair: Pair<'_>) -> Expression {
        let (rule, span) = (pair.as_rule(), self.span(&pair));
        let mut pieces: Vec<_> = parts(pair.clone()).collect();
        let kind = match rule {
            Rule::number => number(pair.as_str()).map_or_else(
                || {
                    let help = "numbers are whole and below 2^63, as in 12, 0xff, 0b101 or 64K";
                    let message = format!("`{}` is not a number", pair.as_str());
                    self.refuse(
                        Diagnostic::error(Code::Syntax, message).label(span, "here").help(help),
                    )
                },
                ExpressionKind::Number,
            ),
            Rule::string => self.refuse(
                Diagnostic::error(Code::Type, "text is not a value")
                    .label(span, "here")
                    .help("only `print` and `require` take text"),
            ),
            Rule::call => match pieces.as_slice() {
                [name, arguments] => self.call(name, arguments.clone()),
                _ => return self.named(pieces[0].as_str(), span),
            },
            Rule::list | Rule::arguments => self.list(pieces, extent(&pair)),
            Rule::named_value => self.refuse(
                Diagnostic::error(Code::Syntax, "only an imported algorithm takes values by name")
                    .label(span, "here")
                    .help("a comparison is written `==`"),
            ),
            Rule::range | Rule::members if pieces.iter().any(|it| it.as_rule() == Rule::dots) => {
                self.range(pieces)
            }
            _ if pieces.len() == 1 => self.expression(pieces.remove(0)).kind,
            Rule::operation | Rule::arithmetic => {
                return self.operations(&mut pieces.into_iter().peekable(), 0);
            }
            Rule::operand => {
                let base = self.expression(pieces.remove(0));
                let indices = pieces.into_iter().flat_map(parts).map(|it| self.expression(it));
                ExpressionKind::Index(Box::new(base), indices.collect())
            }
            _ => self.conditional(pieces),
        };
        Expression { kind, span }
    }

    fn refuse(&mut self, fault: Diagnostic) -> ExpressionKind {
        self.report(fault);
        PLACEHOLDER
    }

    /// `value if condition else value if condition else value`
    fn conditional(&mut self, pieces: Vec<Pair<'_>>) -> ExpressionKind {
        let mut pieces = pieces.into_iter();
        let (mut branches, mut value) = (Vec::new(), self.expression(next(&mut pieces)));
        while let Some(condition) = pieces.next() {
            branches.push((self.expression(condition), value));
            value = self.expression(next(&mut pieces));
        }
        ExpressionKind::Choice(branches, Box::new(value))
    }

    fn range(&mut self, pieces: Vec<Pair<'_>>) -> ExpressionKind {
        let mut pieces = pieces.into_iter().peekable();
        let start = pieces.next_if(|piece| piece.as_rule() != Rule::dots);
        let inclusive = next(&mut pieces).as_str() == "..=";
        let [start, end, stride] =
            [start, pieces.next(), pieces.next()].map(|it| Some(Box::new(self.expression(it?))));
        ExpressionKind::Range { start, end, inclusive, stride }
    }

    /// Reads operands for as long as the operators between them bind at least as `tightly`.
    fn operations<'t>(
        &mut self,
        tokens: &mut Peekable<impl Iterator<Item = Pair<'t>>>,
        tightly: u8,
    ) -> Expression {
        let (mut first, mut rest, mut previous) = (self.prefixed(tokens), Vec::new(), 0);
        while let Some(token) = tokens.next_if(|token| binding_of(token) >= tightly) {
            let binding = binding_of(&token);
            let chains = self.refuse_chain(&token, binding, previous);
            previous = binding;
            if token.as_rule() != Rule::membership {
                rest.push((operator(token.as_str()).0, self.operations(tokens, binding + 1)));
            } else if !chains {
                first = self.membership(joined(first, std::mem::take(&mut rest)), token);
            }
        }
        joined(first, rest)
    }

    /// Languages differ in what `a < b < c` and `a ** b ** c` mean, so neither means anything here.
    fn refuse_chain(&mut self, token: &Pair<'_>, binding: u8, previous: u8) -> bool {
        let (noun, help) = match (previous, binding) {
            (COMPARISON, COMPARISON) => ("comparison", "join them with `and`"),
            (TIGHTEST, TIGHTEST) => ("power", "say with brackets which comes first"),
            _ => return false,
        };
        let fault = Diagnostic::error(Code::Syntax, format!("{noun}s do not chain"));
        self.report(fault.label(self.span(token), format!("a second {noun}")).help(help));
        true
    }

    fn membership(&mut self, item: Expression, membership: Pair<'_>) -> Expression {
        let mut pieces = parts(membership).peekable();
        let negated = pieces.next_if(|piece| piece.as_rule() == Rule::negation).is_some();
        let collection = Box::new(self.expression(next(&mut pieces)));
        let span = through(item.span, collection.span);
        Expression {
            kind: ExpressionKind::Membership { item: Box::new(item), collection, negated },
            span,
        }
    }

    fn prefixed<'t>(
        &mut self,
        tokens: &mut Peekable<impl Iterator<Item = Pair<'t>>>,
    ) -> Expression {
        let token = next(tokens);
        let (prefix, binding) = match (token.as_rule(), token.as_str()) {
            (Rule::prefix, "not") => (Prefix::Not, COMPARISON),
            (Rule::prefix, "-") => (Prefix::Negate, TIGHTEST),
            (Rule::prefix, _) => (Prefix::Complement, TIGHTEST),
            _ => return self.expression(token),
        };
        let span = self.span(&token);
        self.scoped(span.bytes(), |this| {
            if !this.deepen(span) {
                tokens.for_each(drop);
                return Expression { kind: PLACEHOLDER, span };
            }
            let operand = this.operations(tokens, binding);
            let span = through(span, operand.span);
            Expression { kind: ExpressionKind::Prefix(prefix, Box::new(operand)), span }
        })
    }

    fn list(&mut self, pieces: Vec<Pair<'_>>, extent: Range<usize>) -> ExpressionKind {
        match pieces.as_slice() {
            [item, clauses] if clauses.as_rule() == Rule::clauses => self.scoped(extent, |this| {
                let clauses = this.clauses(clauses.clone());
                ExpressionKind::Comprehension(Box::new(this.expression(item.clone())), clauses)
            }),
            _ => ExpressionKind::List(pieces.into_iter().map(|it| self.expression(it)).collect()),
        }
    }

    /// A name that stands alone.
    pub(super) fn named(&mut self, name: &str, span: Span) -> Expression {
        let kind = match self.lookup(name, span) {
            Some(Meaning::Variable(variable)) => ExpressionKind::Variable(variable),
            Some(_) => self.refuse(
                Diagnostic::error(Code::Type, format!("`{name}` can only be called"))
                    .label(span, "not a value")
                    .help(format!("give it its arguments: `{name}(...)`")),
            ),
            None => PLACEHOLDER,
        };
        Expression { kind, span }
    }

    fn call(&mut self, name: &Pair<'_>, list: Pair<'_>) -> ExpressionKind {
        let (word, span) = (name.as_str(), self.span(name));
        let hint = match self.lookup(word, span) {
            Some(Meaning::Function { routine, arity }) => {
                return ExpressionKind::Call(routine, self.arguments(name, list, arity));
            }
            Some(Meaning::Intrinsic(intrinsic)) => return self.intrinsic(intrinsic, name, list),
            Some(Meaning::Procedure { .. } | Meaning::Algorithm(_) | Meaning::Print) => {
                Some(("has no value", "call a procedure on its own line"))
            }
            Some(Meaning::Variable(_)) => {
                Some(("is not a function", "an index goes in `[` and `]`"))
            }
            None => None,
        };
        if let Some((message, help)) = hint {
            let fault = Diagnostic::error(Code::Type, format!("`{word}` {message}"));
            self.report(fault.label(span, "called here").help(help));
        }
        self.check_names(list);
        PLACEHOLDER
    }

    /// Looks for faults in the arguments of a call that is itself at fault.
    pub(super) fn check_names<'t>(&mut self, arguments: Pair<'t>) {
        let has = |rule| parts(arguments.clone()).any(|it| it.as_rule() == rule);
        if has(Rule::named_value) {
            let value = |it: Pair<'t>| {
                if it.as_rule() == Rule::named_value { parts(it).last() } else { Some(it) }
            };
            parts(arguments).filter_map(value).for_each(|it| _ = self.expression(it));
        } else if has(Rule::clauses) {
            self.expression(arguments);
        } else {
            self.printed(arguments);
        }
    }

    fn intrinsic(
        &mut self,
        intrinsic: Intrinsic,
        name: &Pair<'_>,
        list: Pair<'_>,
    ) -> ExpressionKind {
        let argument = if intrinsic.folds() && parts(list.clone()).count() > 1 {
            Some(self.expression(list))
        } else {
            self.arguments(name, list, 1).pop()
        };
        argument.map_or(PLACEHOLDER, |it| ExpressionKind::Intrinsic(intrinsic, Box::new(it)))
    }

    /// A comprehension counts as one argument.
    pub(super) fn arguments(
        &mut self,
        name: &Pair<'_>,
        list: Pair<'_>,
        arity: usize,
    ) -> Vec<Expression> {
        let list = self.expression(list);
        let span = list.span;
        let arguments = match list.kind {
            ExpressionKind::List(items) => items,
            _ => vec![list],
        };
        if arguments.len() != arity {
            let message = format!("`{}` takes {}", name.as_str(), counted(arity, "argument"));
            let given = format!("{} given", arguments.len());
            self.report(Diagnostic::error(Code::Type, message).label(span, given));
        }
        arguments
    }
}
