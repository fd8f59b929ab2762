//! Hover and completion.

use super::analysis::Analysis;
use super::positions::Lines;
use super::prover::BufferNote;
use msccl_dsl::{Symbol, SymbolKind, Word, WordKind, glossary, likely_definitions};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::ops::Range;

// The protocol's kinds of completion item.
const FUNCTION: u8 = 3;
const VARIABLE: u8 = 6;
const MODULE: u8 = 9;
const KEYWORD: u8 = 14;
const CONSTANT: u8 = 21;

fn is_word_part(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The word around `offset`, which may be empty.
fn word_at(text: &str, offset: usize) -> Range<usize> {
    let start = text[..offset].trim_end_matches(is_word_part).len();
    start..text.len() - text[offset..].trim_start_matches(is_word_part).len()
}

/// What stands on the line before `offset`, unless that is within a comment or quoted text.
fn code_before(text: &str, offset: usize) -> Option<&str> {
    let line = text[..offset].rsplit(['\n', '\r']).next()?;
    let pieces = || line.split('"');
    let is_commented = pieces().step_by(2).any(|code| code.contains('#'));
    (!is_commented && pieces().count() % 2 == 1).then_some(line)
}

fn markdown(code: &str, paragraphs: impl IntoIterator<Item = String>) -> Value {
    let code = std::iter::once(format!("```msccl\n{code}\n```"));
    let text = code.chain(paragraphs.into_iter().filter(|it| !it.is_empty())).collect::<Vec<_>>();
    json!({"kind": "markdown", "value": text.join("\n\n")})
}

/// The line that defines `symbol`, and the comment above that if it defines nothing before it.
fn declaration<'a>(analysis: &'a Analysis, symbol: &Symbol) -> (&'a str, String) {
    let lines = Lines::new(analysis.sources.text(symbol.span.file).map_or("", |it| it));
    let at = lines.position(symbol.span.start as usize);
    let line = lines.line(at.line);
    let words_before =
        line.chars().take(at.character).collect::<String>().split_whitespace().count();
    let above = (0..at.line).rev().map_while(|it| lines.line(it).trim().strip_prefix('#'));
    let mut comment: Vec<_> = above.filter(|_| words_before <= 1).map(str::trim).collect();
    comment.reverse();
    (line.trim().trim_end_matches('{').trim_end(), comment.join("\n"))
}

/// `buffers` are from the latest text that could be evaluated.
pub fn hover(analysis: &Analysis, buffers: &[BufferNote], offset: usize) -> Option<Value> {
    let text = &analysis.text;
    let bytes = word_at(text, offset);
    let name = &text[bytes.clone()];
    let word = glossary().find(|it| it.name == name);
    let shapes = || buffers.iter().filter(|it| it.name == name);
    let contents = match analysis.symbol_at(offset) {
        Some((_, symbol)) => {
            let (line, comment) = declaration(analysis, symbol);
            let more = match symbol.kind {
                SymbolKind::Scratch => {
                    let start = symbol.span.start as usize;
                    let own = shapes()
                        .find(|it| it.statement.as_ref().is_some_and(|it| it.contains(&start)));
                    own.or(shapes().next()).map(|it| it.shape.clone())
                }
                SymbolKind::Setting | SymbolKind::Parameter => {
                    word.filter(|it| it.kind == WordKind::Setting).map(|it| it.meaning.to_owned())
                }
                _ => None,
            };
            markdown(line, more.into_iter().chain([comment]))
        }
        None => {
            let word = word.filter(|_| code_before(text, offset).is_some())?;
            let shape = shapes().find(|it| it.statement.is_none()).map(|it| it.shape.clone());
            markdown(word.usage, shape.into_iter().chain([word.meaning.to_owned()]))
        }
    };
    Some(json!({"contents": contents, "range": Lines::new(text).range(bytes)}))
}

fn word_item(word: Word) -> Value {
    let kind = match word.kind {
        WordKind::Keyword | WordKind::Setting => KEYWORD,
        WordKind::Function => FUNCTION,
        WordKind::Buffer => VARIABLE,
        WordKind::Collective | WordKind::Protocol => CONSTANT,
    };
    json!({"label": word.name, "kind": kind, "detail": word.usage, "documentation": word.meaning})
}

pub fn complete(analysis: &Analysis, offset: usize) -> Vec<Value> {
    let text = &analysis.text;
    let Some(before) = code_before(text, word_at(text, offset).start).map(str::trim) else {
        return Vec::new();
    };
    let words = |kinds: &'static [WordKind]| glossary().filter(|it| kinds.contains(&it.kind));
    let statement = before.rsplit(['{', ';']).next().unwrap_or_default().trim();
    match statement {
        "import" => {
            return msccl_algorithms::libraries()
                .map(|it| json!({"label": it, "kind": MODULE}))
                .collect();
        }
        "protocol" => return words(&[WordKind::Protocol]).map(word_item).collect(),
        _ if statement.ends_with(':') => {
            return words(&[WordKind::Collective]).map(word_item).collect();
        }
        _ => {}
    }

    let (mut items, mut seen) = (Vec::new(), BTreeSet::new());
    for symbol in analysis.outline.in_sight(offset).into_iter().filter(|it| seen.insert(&*it.name))
    {
        let is_routine = matches!(symbol.kind, SymbolKind::Function | SymbolKind::Procedure);
        let ((line, comment), kind) =
            (declaration(analysis, symbol), if is_routine { FUNCTION } else { VARIABLE });
        items.push(
            json!({"label": symbol.name, "kind": kind, "detail": line, "documentation": comment}),
        );
    }
    // The statement being typed is often broken, and may itself define what is wanted.
    let gaps = analysis
        .outline
        .gaps
        .iter()
        .filter(|it| it.file == analysis.file && it.start as usize <= offset);
    let unread = gaps.filter_map(|it| text.get(it.bytes())).flat_map(likely_definitions);
    items.extend(
        unread.filter(|it| seen.insert(it)).map(|it| json!({"label": it, "kind": VARIABLE})),
    );

    let provided =
        words(&[WordKind::Buffer, WordKind::Function, WordKind::Keyword, WordKind::Setting]);
    let fits = |word: &Word| word.kind != WordKind::Setting || statement.is_empty();
    items.extend(provided.filter(|it| fits(it) && !seen.contains(it.name)).map(word_item));
    items
}
