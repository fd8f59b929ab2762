//! `msccl list`.

use crate::failure::{Failure, Outcome};
use crate::output;
use msccl::{Builtin, CollectiveKind, Parameter};
use msccl_selection::{Fabric, ScheduleFile, Selector, Settings};
use serde_json::{Value, json};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  msccl list
  MSCCL_XML_FILES=my.xml msccl list --json")]
pub struct Args {
    /// Only the algorithms for this collective
    collective: Option<CollectiveKind>,
    /// The rank count to compile loaded sources for
    #[arg(long, value_name = "N", default_value_t = 8)]
    ranks: usize,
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
        let builtin = msccl::builtins().find(|it| it.name == name).ok_or_else(unknown)?;
        return output::line(builtin.text.trim_end());
    }
    let selector = load_environment(args.ranks)?;
    let wanted = |kind| args.collective.is_none_or(|wanted| wanted == kind);
    let builtins = msccl::builtins().filter(|it| wanted(it.collective));
    let files = selector.files().iter().filter(|file| wanted(file.kind()));
    if args.json {
        return output::json(
            &builtins.map(|it| json!(it)).chain(files.map(file_json)).collect::<Value>(),
        );
    }
    let heading = ["NAME", "COLLECTIVE", "PARAMETERS", "DESCRIPTION"].map(str::to_owned);
    let rows: Vec<_> =
        std::iter::once(heading).chain(builtins.map(row)).chain(files.map(file_row)).collect();
    output::to_stdout(|out| output::table(out, &rows))
}

/// Loads and proves the files that MSCCL_ALGO_DIR, MSCCL_XML_FILES and MSCCL_CONFIG name.
fn load_environment(ranks: usize) -> Outcome<Selector> {
    let selector = Selector::new(&Settings::from_env()?, Fabric::cpu(ranks))?;
    selector.warnings().iter().chain(selector.notes()).for_each(output::note);
    Ok(selector)
}

fn file_row(file: &ScheduleFile) -> [String; 4] {
    let ranks = format!("ranks={}", file.schedule.header().shape.ranks);
    let place = format!("Loaded from {}", file.path);
    [file.name().to_owned(), file.kind().to_string(), ranks, place]
}

fn file_json(file: &ScheduleFile) -> Value {
    json!({
        "name": file.name(),
        "collective": file.kind().name(),
        "source": file.path,
        "ranks": file.schedule.header().shape.ranks,
        "min_bytes": file.sizes.min,
        "max_bytes": file.sizes.max,
    })
}

fn row(builtin: Builtin) -> [String; 4] {
    let parameter = |Parameter { name, written_default, .. }: &Parameter| match written_default {
        Some(default) => format!("{name}={default}"),
        None => name.to_string(),
    };
    let parameters = builtin.parameters.iter().map(parameter).collect::<Vec<_>>().join(" ");
    [builtin.name.into(), builtin.collective.to_string(), parameters, builtin.description.into()]
}
