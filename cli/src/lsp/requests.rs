//! The answers to an editor's questions about an open file.

use super::analysis::{Analysis, SourceRange};
use super::positions::{Lines, Position, Range};
use super::server::Document;
use super::workspace::Workspace;
use super::{assist, rename};
use lsp_server::ErrorCode;
use msccl_compiler::{Sources, Span};
use serde_json::{Map, Value, json};

pub type Refusal = (ErrorCode, String);

pub const METHODS: [&str; 8] = [
    "textDocument/completion",
    "textDocument/definition",
    "textDocument/formatting",
    "textDocument/hover",
    "textDocument/inlayHint",
    "textDocument/prepareRename",
    "textDocument/references",
    "textDocument/rename",
];

fn parameter<T: serde::de::DeserializeOwned>(params: &Value, name: &str) -> Result<T, Refusal> {
    T::deserialize(&params[name])
        .map_err(|error| (ErrorCode::InvalidParams, format!("`{name}`: {error}")))
}

/// `method` is one of [`METHODS`].
pub fn answer(
    workspace: &Workspace,
    name: &str,
    document: &Document,
    method: &str,
    params: &Value,
) -> Result<Value, Refusal> {
    let (text, method) = (&workspace.texts.0[name], method.trim_start_matches("textDocument/"));
    if method == "inlayHint" {
        let Range { start, end } = parameter(params, "range")?;
        let shown =
            document.times.iter().filter(|(at, _)| (start.line..=end.line).contains(&at.line));
        return Ok(shown
            .map(|(at, label)| json!({"position": at, "label": label, "paddingLeft": true}))
            .collect());
    }
    if document.is_xml {
        return Ok(Value::Null);
    }
    if method == "formatting" {
        return Ok(json!(format(text)));
    }

    let lines = Lines::new(text);
    let offset = lines.offset(parameter::<Position>(params, "position")?);
    let analysis = Analysis::new(name, text.clone(), &workspace.texts);
    let location = |place: SourceRange| {
        Some(json!({"uri": workspace.uri_of(&place.name)?, "range": place.range}))
    };
    let refused = |why| (ErrorCode::RequestFailed, why);
    Ok(match (method, analysis.symbol_at(offset)) {
        ("completion", _) => json!(assist::complete(&analysis, offset)),
        ("hover", _) => json!(assist::hover(&analysis, &document.buffers, offset)),
        ("definition", found) => {
            let imported = analysis.outline.import_at(analysis.file, offset);
            let target =
                found.map(|(_, symbol)| symbol.span).or(imported.map(|it| Span::new(it, 0..0)));
            json!(target.and_then(|it| analysis.place(it)).and_then(location))
        }
        ("references", Some((_, symbol))) => {
            let mut places = rename::references(workspace, &analysis, symbol).map_err(refused)?;
            if params["context"]["includeDeclaration"] != true {
                let definition = analysis.place(symbol.span);
                places.retain(|it| Some(it) != definition.as_ref());
            }
            places.into_iter().filter_map(location).collect()
        }
        ("prepareRename", Some((span, symbol))) => {
            rename::check_renamable(workspace, &analysis, symbol).map_err(refused)?;
            json!(lines.range(span.bytes()))
        }
        ("rename", Some((_, symbol))) => {
            let (new, mut changes) = (parameter::<String>(params, "newName")?, Map::new());
            let places = rename::rename(workspace, &analysis, symbol, &new).map_err(refused)?;
            for file in places.chunk_by(|one, other| one.name == other.name) {
                let edits = file.iter().map(|it| json!({"range": it.range, "newText": new}));
                changes.extend(workspace.uri_of(&file[0].name).map(|uri| (uri, edits.collect())));
            }
            json!({"changes": changes})
        }
        _ => Value::Null,
    })
}

/// Edits of whole lines, which leave the cursor and marks on the others alone. Broken text gets none.
fn format(text: &str) -> Option<Vec<Value>> {
    let mut formatted = msccl_dsl::format(Sources::default().add("", text), text).ok()?;
    // The editor keeps its own line endings, whatever the edits say.
    if text.contains("\r\n") {
        formatted = formatted.replace('\n', "\r\n");
    }
    let (changes, lines) = (similar::TextDiff::from_lines(text, &formatted), Lines::new(text));
    let start_of = |line| lines.position(lines.offset(Position { line, character: 0 }));
    let edits = changes.grouped_ops(0).into_iter().filter_map(|group| {
        let (first, last) = (group.first()?, group.last()?);
        let range =
            Range { start: start_of(first.old_range().start), end: start_of(last.old_range().end) };
        let new = changes.new_slices()[first.new_range().start..last.new_range().end].concat();
        Some(json!({"range": range, "newText": new}))
    });
    Some(edits.collect())
}
