//! What a `.msccl` source needs from outside itself: its imports, and values for its parameters.

use crate::builtins::LIBRARIES;
use crate::invocation::ORDER;
use crate::reorder::Order;
use crate::{Builtin, LoadOptions};
use msccl_dsl::{Argument, Import, Imported, Signature, limits};
use std::io::{self, Read};
use std::path::Path;

/// The names that `import name` takes.
pub fn libraries() -> impl Iterator<Item = &'static str> {
    LIBRARIES.into_iter().map(|(name, _)| name).chain(Builtin::all().iter().map(|it| it.name))
}

/// Finds an import among the libraries and built-ins, or on the disk.
pub fn import(request: Import<'_>) -> Result<Imported, String> {
    match request {
        Import::Library(wanted) => {
            let library = LIBRARIES.into_iter().find(|it| it.0 == wanted).map(|it| it.1);
            let text = library.or(Builtin::find(wanted).map(|it| it.source)).ok_or_else(|| {
                let names = LIBRARIES.map(|(name, _)| name).join(", ");
                let advice = match Builtin::closest(wanted) {
                    Some(name) => format!("did you mean `{name}`?"),
                    None => "a file's path goes in quotes".to_owned(),
                };
                format!("`{wanted}` is not a library ({names}) or a built-in; {advice}")
            })?;
            Ok(Imported { name: format!("library {wanted}"), text: text.to_owned() })
        }
        Import::File { from, path } => {
            let path = Path::new(from).with_file_name("").join(path);
            read(&path).map_err(|cause| format!("cannot read `{}`: {cause}", path.display()))
        }
    }
}

fn read(path: &Path) -> io::Result<Imported> {
    // One name for each file, however it is reached, lets the parser see cycles.
    let path = path.canonicalize()?;
    if !path.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(&path)?.take(limits::SOURCE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    let here = std::env::current_dir().unwrap_or_default();
    let name = path.strip_prefix(here).unwrap_or(&path).display().to_string();
    Ok(Imported { name, text: encoding_rs::UTF_8.decode(&bytes).0.into() })
}

/// What the caller knows of the communicator and the call, for the parameters that the source
/// declares, and then the user's own values, which override those.
pub(crate) fn arguments(signature: &Signature, options: &LoadOptions) -> Vec<(String, Argument)> {
    let defined = |name: &str| {
        options.defines.iter().rfind(|(it, _)| it == name).and_then(|it| it.1.number())
    };
    let ranks = options.ranks.map(|ranks| ranks as i64);
    let per = |divisor: Option<i64>| ranks?.checked_div(divisor?);
    let nodes = defined("nodes")
        .or(options.nodes.map(|nodes| nodes as i64))
        .or(per(defined("gpus")))
        .or(ranks.and(Some(1)));
    let root = options.root.map(|root| root.0.into());
    let known = [("ranks", ranks), ("nodes", nodes), ("gpus", per(nodes)), ("root", root)];
    let of_job = ("job_nodes", options.job_nodes.map(|nodes| nodes as i64));
    let declared = known.into_iter().chain([of_job]).filter(|(name, _)| signature.declares(name));
    let filled =
        declared.filter_map(|(name, value)| Some((name.to_owned(), Argument::Number(value?))));
    filled.chain(options.defines.iter().cloned()).collect()
}

/// Takes a built-in's `order` out of its arguments. The source then sees the root's place in it, and
/// has as many ranks as it lists unless told otherwise.
pub(crate) fn take_order(
    signature: &Signature,
    arguments: &mut Vec<(String, Argument)>,
) -> Result<Option<Order>, String> {
    let Some((_, order)) = arguments.extract_if(.., |it| it.0 == ORDER).last() else {
        return Ok(None);
    };
    let order = Order::new(&order)?;
    if signature.declares("ranks") && arguments.iter().all(|it| it.0 != "ranks") {
        arguments.push(("ranks".into(), (order.len() as i64).into()));
    }
    if signature.declares("root") {
        let root = arguments.extract_if(.., |it| it.0 == "root").last().map_or(0.into(), |it| it.1);
        let place = root.number().and_then(|root| order.place_of(root));
        let place = place.ok_or_else(|| format!("the root, {root}, is not in `order`"))?;
        arguments.push(("root".into(), place.into()));
    }
    Ok(Some(order))
}
