//! `msccl list`.

use crate::failure::{Failure, Outcome};
use crate::output;
use msccl_algorithms::Builtin;
use msccl_compiler::CollectiveKind;
use msccl_dsl::{Parameter, Signature};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Args {
    /// Only the algorithms for this collective
    collective: Option<CollectiveKind>,
    /// Print the source of one built-in, to read or to start from
    #[arg(long, value_name = "NAME", conflicts_with_all = ["collective", "json"])]
    source: Option<String>,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Outcome {
    if let Some(name) = &args.source {
        let unknown = || Failure::Usage(format!("`{name}` is not a built-in; see `msccl list`"));
        return output::line(Builtin::find(name).ok_or_else(unknown)?.source.trim_end());
    }
    let signatures = Builtin::all().iter().map(Builtin::signature);
    let wanted = signatures.filter(|it| args.collective.is_none_or(|kind| kind == it.collective));
    if args.json {
        return output::json(&wanted.map(to_json).collect::<Value>());
    }
    let heading = ["NAME", "COLLECTIVE", "PARAMETERS", "DESCRIPTION"].map(str::to_owned);
    let rows: Vec<_> = std::iter::once(heading).chain(wanted.map(row)).collect();
    let [a, b, c] = [0, 1, 2].map(|at| rows.iter().map(|row| row[at].len()).max().unwrap_or(0));
    output::to_stdout(|out| {
        rows.iter().try_for_each(|[name, collective, parameters, description]| {
            writeln!(out, "{name:a$}  {collective:b$}  {parameters:c$}  {description}")
        })
    })
}

fn row(signature: &Signature) -> [String; 4] {
    let parameter = |Parameter { name, default }: &Parameter| match default {
        Some(default) => format!("{name}={default}"),
        None => name.clone(),
    };
    let parameters = signature.parameters.iter().map(parameter).collect::<Vec<_>>().join(" ");
    let Signature { name, collective, description, .. } = signature;
    [name.clone(), collective.to_string(), parameters, description.clone()]
}

fn to_json(signature: &Signature) -> Value {
    let parameter = |Parameter { name, default }: &Parameter| json!({"name": name, "default": default.as_ref().and_then(|it| it.parse::<i64>().ok())});
    json!({
        "name": signature.name,
        "collective": signature.collective.name(),
        "source": "built-in",
        "parameters": signature.parameters.iter().map(parameter).collect::<Value>(),
        "description": signature.description,
    })
}
