//! What sources evaluate to. The wording of diagnostics is tested through the command line.

mod chunks;
mod format;
mod limits;
mod lists;
mod printing;
mod recovery;
mod values;

use msccl_compiler::{Dataflow, Diagnostic, Sources};
use msccl_dsl::{Algorithm, Import, Imported};

fn parse(text: &str) -> Result<Algorithm, Vec<Diagnostic>> {
    // Each file imports a new one, for the test of the limit.
    let importer = |request: Import<'_>| match request {
        Import::File { from, .. } => {
            Ok(Imported { name: format!("{from}'"), text: "import \"next\"".into() })
        }
        Import::Library(name) => Err(format!("no library {name}")),
    };
    let mut sources = Sources::default();
    let file = sources.add("test", text);
    Algorithm::parse(&mut sources, file, &importer)
}

fn evaluate(text: &str) -> Result<Dataflow, Vec<Diagnostic>> {
    parse(text)?.evaluate(&[])
}

/// Evaluates the body of an all-to-all on four ranks.
fn body(statements: &str) -> Result<Dataflow, Vec<Diagnostic>> {
    evaluate(&format!("algorithm test(ranks = 4): alltoall {{\n{statements}\n}}"))
}
