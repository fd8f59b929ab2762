//! `msccl lsp`: a language server on standard input and output.
//!
//! Syntax and names are read in this process, at every edit and request. Evaluation, the proof and
//! the prediction can take minutes and gigabytes, so they run in a child process, the [`prover`],
//! which the next edit kills.

mod analysis;
mod assist;
mod findings;
mod positions;
mod prover;
mod rename;
mod requests;
mod server;
mod workspace;

use crate::failure::{Failure, Outcome};
use lsp_server::Connection;
use serde_json::json;

#[derive(clap::Args)]
#[command(after_help = "An editor starts this itself: docs/editors.md says how to set one up.

Example, as the editor's command:
  msccl lsp --stdio")]
pub struct Args {
    /// Accepted because many clients pass it; there is no other transport
    #[arg(long)]
    stdio: bool,
    #[arg(long, hide = true)]
    prover: bool,
}

pub fn run(args: &Args) -> Outcome {
    if args.prover {
        return prover::run();
    }
    let (connection, threads) = Connection::stdio();
    let broken = |error| Failure::Failed(format!("the editor's connection failed: {error}"));
    let (id, client) = connection.initialize_start().map_err(broken)?;
    let capabilities = json!({
        "textDocumentSync": {"openClose": true, "change": 2},
        "completionProvider": {},
        "hoverProvider": true,
        "definitionProvider": true,
        "referencesProvider": true,
        "renameProvider": {"prepareProvider": true},
        "documentFormattingProvider": true,
        "inlayHintProvider": true,
    });
    let server = json!({"name": "msccl", "version": env!("CARGO_PKG_VERSION")});
    let answer = json!({"capabilities": capabilities, "serverInfo": server});
    connection.initialize_finish(id, answer).map_err(broken)?;
    let was_shut_down = server::serve(connection, &client);
    threads
        .join()
        .map_err(|error| Failure::Failed(format!("the editor's connection failed: {error}")))?;
    if was_shut_down { Ok(()) } else { Err(Failure::Reported(1)) }
}
