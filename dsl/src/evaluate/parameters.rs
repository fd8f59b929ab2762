//! Giving an algorithm's parameters their values.

use super::Machine;
use super::expression::list;
use super::value::{Result, Value, mismatch};
use crate::suggest::{closest, series};
use crate::tree::{Definition, Dimension};
use crate::{Argument, Signature};
use msccl_compiler::{Code, Diagnostic, Span};

impl Machine<'_> {
    pub(super) fn bind(
        &mut self,
        signature: &Signature,
        definition: &Definition,
        arguments: &[(String, Argument)],
    ) -> Result<()> {
        let tree = self.tree;
        if let Some((name, _)) = arguments.iter().find(|(name, _)| !signature.declares(name)) {
            return Err(unknown(signature, name).label(definition.span, "declared here").into());
        }
        for parameter in &definition.parameters {
            let name = &tree.variables[parameter.variable];
            let given = arguments.iter().rfind(|(given, _)| given == name);
            let value = match (given, &parameter.default) {
                (Some((_, argument)), _) => value_of(argument, parameter.span)?,
                (None, Some(default)) => self.value(default)?,
                (None, None) => {
                    return Err(Diagnostic::error(
                        Code::Parameter,
                        format!("`{name}` needs a value"),
                    )
                    .label(parameter.span, "this has no default")
                    .help(format!("give it one with `-D {name}=...`"))
                    .into());
                }
            };
            if let Some(dimension) = Dimension::ALL.into_iter().find(|it| it.name() == name) {
                let Value::Number(number) = value else {
                    return Err(mismatch("a number", &value, parameter.span).into());
                };
                self.settings.set(dimension, number, parameter.span)?;
            }
            self.variables[parameter.variable] = value;
        }
        Ok(())
    }
}

fn value_of(argument: &Argument, span: Span) -> Result<Value> {
    match argument {
        Argument::Number(number) => Ok(Value::Number(*number)),
        Argument::List(items) => {
            list(items.iter().map(|it| value_of(it, span)).collect::<Result<_>>()?, span)
        }
    }
}

fn unknown(signature: &Signature, name: &str) -> Diagnostic {
    let names = || signature.parameters.iter().map(|parameter| parameter.name.as_str());
    let help = if name == "ranks" && signature.declares("nodes") && signature.declares("gpus") {
        "its ranks are nodes times GPUs in a node: give `-D nodes=N -D gpus=G`".to_owned()
    } else if let Some(other) = closest(name, names()) {
        format!("did you mean `{other}`?")
    } else if signature.parameters.is_empty() {
        "it has no parameters".to_owned()
    } else {
        let quoted: Vec<_> = names().map(|name| format!("`{name}`")).collect();
        format!("it has {}", series(&quoted, "and"))
    };
    let message = format!("`{}` has no parameter `{name}`", signature.name);
    Diagnostic::error(Code::Parameter, message).help(help)
}
