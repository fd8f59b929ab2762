//! Reading on after a syntax error.
//!
//! The statement at fault is overwritten with blanks and the text is parsed again, so every other
//! byte keeps its place. Braces stay: a loop with a broken first line becomes a plain block, whose
//! statements are still read. Each error costs one more parse of the file.

use crate::syntax::{self, Rule};
use msccl_compiler::{Code, Diagnostic, FileId};
use std::ops::Range;

/// The most parses of one file.
const ROUNDS: usize = 40;
/// The words that a statement outside any body may start with.
const ITEMS: [&str; 4] = ["algorithm", "import", "let", "procedure"];

pub struct Recovery {
    pub faults: Vec<Diagnostic>,
    /// A text that [`Rule::repaired_file`] matches, unless the damage is too great.
    pub repaired: Option<String>,
    /// The stretches that were overwritten.
    pub gaps: Vec<Range<usize>>,
}

pub fn recover(file: FileId, original: &str, first: syntax::Failure) -> Recovery {
    let mut recovery = Recovery { faults: Vec::new(), repaired: None, gaps: Vec::new() };
    let (mut text, mut failure, mut reported_at) = (original.to_owned(), first, None);
    for _ in 0..ROUNDS {
        let (at, tokens) = (failure.at, tokens(&text));
        let fault = failure.explain(file, original, &text);
        if fault.code == Code::Limit {
            recovery.faults.push(fault);
            break;
        }
        let (mut gap, open_braces) = statement_around(&tokens, at, text.len());
        // An earlier error has echoes: on its own line, at the `else` of a blanked `if`, and, if it
        // lost or gained a brace, at the end of the file or in statements outside any body.
        let is_stray =
            open_braces == 0 && !ITEMS.iter().any(|it| text[gap.start..].starts_with(it));
        let is_echo = reported_at.is_some_and(|last: usize| {
            original.get(last..at).is_none_or(|it| !it.contains(['\n', '\r']))
                || text[at..].starts_with("else")
                || is_stray && original[..at].contains("algorithm")
                || gap.is_empty() && original[last..].starts_with('{')
        });
        if !is_echo {
            recovery.faults.push(fault);
            reported_at = Some(at);
        }
        // After the algorithm's end, every statement would be an error of the same brace.
        if open_braces == 0 && has_ended_algorithm(&tokens, gap.start) {
            gap.end = text.len();
        }
        if gap.is_empty() {
            text.push('\n');
            text.push_str(&"}".repeat(open_braces));
        } else {
            blank(&mut text, gap.clone());
            recovery.gaps.push(gap.start.min(original.len())..gap.end.min(original.len()));
        }
        match syntax::parse(Rule::repaired_file, &text) {
            Ok(_) => {
                recovery.repaired = Some(text);
                break;
            }
            Err(next) => failure = next,
        }
    }
    recovery
}

/// The `;` ends whatever stands before the gap on its line.
fn blank(text: &mut String, gap: Range<usize>) {
    let blanks = text[gap.clone()].bytes().map(|it| if it == b'\n' { '\n' } else { ' ' });
    let blanks: String = std::iter::once(';').chain(blanks.skip(1)).collect();
    text.replace_range(gap, &blanks);
}

/// Words, quoted texts, line ends and other single characters, each with its place.
pub fn tokens(text: &str) -> Vec<(usize, &str)> {
    let is_word = |it: char| it.is_ascii_alphanumeric() || it == '_';
    let (mut tokens, mut at) = (Vec::new(), 0);
    while let Some(first) = text[at..].chars().next() {
        let rest = &text[at..];
        let line = || &rest[..rest.find(['\n', '\r']).unwrap_or(rest.len())];
        let length = match first {
            '#' => line().len(),
            '"' => match rest[1..].find(['"', '\n', '\r']) {
                Some(end) if rest[1 + end..].starts_with('"') => end + 2,
                _ => line().len(),
            },
            '\r' if rest.starts_with("\r\n") => 2,
            _ if is_word(first) => rest.find(|it| !is_word(it)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        match first {
            '#' | ' ' | '\t' | '\u{a0}' => {}
            '\r' => tokens.push((at, "\n")),
            _ => tokens.push((at, &rest[..length])),
        }
        at += length;
    }
    tokens
}

/// Whether a line that ends with `token` goes on in the next.
fn continues(token: &str) -> bool {
    matches!(token, "and" | "or" | "else") || token.len() == 1 && "+-*/%&|^<>=,".contains(token)
}

fn nesting(token: &str) -> isize {
    match token {
        "(" | "[" => 1,
        ")" | "]" => -1,
        _ => 0,
    }
}

/// The statement in which parsing failed at `at`, up to its body if it has one, and the number of
/// braces that are open there. The statement is empty if the text only ends too early.
fn statement_around(tokens: &[(usize, &str)], at: usize, length: usize) -> (Range<usize>, usize) {
    let (before, after) = tokens.split_at(tokens.partition_point(|it| it.0 < at));
    let (mut start, mut depth, mut braces, mut last) = (None, 0, 0usize, "");
    for &(place, token) in before {
        match token {
            "{" | "}" | ";" => (start, depth) = (None, 0),
            "\n" if depth <= 0 && !continues(last) => start = None,
            "\n" => continue,
            _ => _ = start.get_or_insert(place),
        }
        braces =
            braces.saturating_add_signed(isize::from(token == "{") - isize::from(token == "}"));
        (depth, last) = (depth + nesting(token), token);
    }
    let start = start.unwrap_or(at);

    // Brackets that close before the next brace carry the statement over its line's end.
    let (mut line_end, mut end) = (None, length);
    for &(place, token) in after {
        match token {
            "{" | "}" | ";" => {
                end = place;
                break;
            }
            "\n" if depth <= 0 && !continues(last) => return (start..place.max(start + 1), braces),
            "\n" => _ = line_end.get_or_insert(place),
            _ => (depth, last) = (depth + nesting(token), token),
        }
    }
    let starts_line = start < at && before.last().is_some_and(|it| it.1 == "\n");
    let end = match line_end {
        _ if depth > 0 && starts_line => at,
        Some(line_end) if depth > 0 => line_end,
        _ => end,
    };
    // A brace that is itself at fault goes too.
    (start..end.max(start + 1).min(length), braces)
}

fn has_ended_algorithm(tokens: &[(usize, &str)], at: usize) -> bool {
    let before = tokens.iter().take_while(|it| it.0 < at);
    before.skip_while(|it| it.1 != "algorithm").any(|it| it.1 == "}")
}
