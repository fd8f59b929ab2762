//! Calls of imported algorithms.

use super::{Resolver, next};
use crate::suggest::series;
use crate::syntax::{Pair, Rule, parts};
use crate::tree::{Composition, Expression};
use msccl_compiler::{Code, Diagnostic};

impl Resolver<'_> {
    /// `None` after a fault in the arguments.
    pub(super) fn composition(&mut self, algorithm: usize, list: Pair<'_>) -> Option<Composition> {
        let (signature, span) = (self.imported[algorithm].0.clone(), self.span(&list));
        let (named, places): (Vec<_>, Vec<_>) =
            parts(list.clone()).partition(|it| it.as_rule() == Rule::named_value);
        let places = <[_; 2]>::try_from(places).ok().filter(|it| it[1].as_rule() != Rule::clauses);
        let Some([from, to]) = places.map(|it| it.map(|place| self.expression(place))) else {
            let name = &signature.name;
            let fault =
                Diagnostic::error(Code::Type, format!("`{name}` takes an input and an output"))
                    .label(span, "in this call")
                    .help(format!(
                        "write `{name}(from, to)`, and after those any `parameter = value`"
                    ));
            self.report(fault);
            self.check_names(list);
            return None;
        };

        let mut values: Vec<(String, Expression)> = Vec::new();
        for mut pieces in named.into_iter().map(parts) {
            let (word, value) = (next(&mut pieces), self.expression(next(&mut pieces)));
            let (name, here) = (word.as_str(), self.span(&word));
            if !signature.declares(name) {
                let own: Vec<_> =
                    signature.parameters.iter().map(|it| format!("`{}`", it.name)).collect();
                let own = if own.is_empty() { "none".to_owned() } else { series(&own, "and") };
                let message = format!("`{}` has no parameter `{name}`", signature.name);
                let fault = Diagnostic::error(Code::UnknownName, message).label(here, "here");
                self.report(fault.help(format!("it has {own}")));
            } else if values.iter().any(|(given, _)| given == name) {
                let fault = Diagnostic::error(Code::Syntax, format!("`{name}` is given twice"));
                self.report(fault.label(here, "the second"));
            }
            values.push((name.to_owned(), value));
        }
        for parameter in signature.parameters.iter().filter(|it| it.default.is_none()) {
            let name = parameter.name.as_str();
            if !Composition::SIZES.contains(&name) && values.iter().all(|(given, _)| given != name)
            {
                let fault = Diagnostic::error(Code::Type, format!("`{name}` needs a value"));
                self.report(fault.label(span, "in this call").help(format!("add `{name} = ...`")));
            }
        }
        Some(Composition { algorithm, from, to, values })
    }
}
