//! Text to pest's pairs, and pest's failures to errors in the author's words.

use crate::limits;
use crate::suggest::{closest, series};
use msccl_compiler::{Code, Diagnostic, FileId, Span};
use pest::Parser;
use pest::error::{ErrorVariant, InputLocation};
use std::ops::Range;

#[derive(pest_derive::Parser)]
#[grammar = "grammar.pest"]
struct Grammar;

pub type Pair<'a> = pest::iterators::Pair<'a, Rule>;

/// The words that open an item or a statement.
const OPENERS: &str = "algorithm block channel chunks ensure for if import instances let \
                       procedure protocol ranks require root scratch sizes stages";

/// Where and why a text is not the language.
pub struct Failure {
    pub at: usize,
    cause: Cause,
}

enum Cause {
    TooDeep,
    Expected(Vec<Rule>),
    Other(String),
}

pub fn parse(start: Rule, text: &str) -> Result<Pair<'_>, Failure> {
    // pest recurs once for each bracket, so their depth is checked before it runs.
    open_brackets(text).map_err(|at| Failure { at, cause: Cause::TooDeep })?;
    match Grammar::parse(start, text) {
        Ok(mut pairs) => Ok(pairs.next().expect("the start rule matched")),
        Err(error) => {
            let (InputLocation::Pos(at) | InputLocation::Span((at, _))) = error.location;
            let cause = match error.variant {
                ErrorVariant::ParsingError { positives, .. } => Cause::Expected(positives),
                other => Cause::Other(other.message().into_owned()),
            };
            Err(Failure { at, cause })
        }
    }
}

impl Failure {
    /// `parsed` is the text that failed: `written`, with its earlier errors repaired.
    pub fn explain(&self, file: FileId, written: &str, parsed: &str) -> Diagnostic {
        let at = self.at.min(written.len());
        match &self.cause {
            Cause::TooDeep => too_deep(Span::new(file, at..at + 1)),
            Cause::Expected(tried) => {
                let opening = open_brackets(&parsed[..at]).ok().and_then(|mut open| open.pop());
                explain(file, written, at, tried, opening)
            }
            Cause::Other(message) => {
                Diagnostic::error(Code::Limit, message).label(Span::new(file, at..at), "here")
            }
        }
    }
}

pub fn number(text: &str) -> Option<i64> {
    let text = text.replace('_', "");
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0x", digits)) => (digits, 16),
        Some(("0b", digits)) => (digits, 2),
        _ => (text.as_str(), 10),
    };
    let (digits, shift) = [("K", 10), ("M", 20), ("G", 30)]
        .into_iter()
        .find_map(|(suffix, shift)| Some((digits.strip_suffix(suffix)?, shift)))
        .unwrap_or((digits, 0));
    i64::from_str_radix(digits, radix).ok()?.checked_mul(1 << shift)
}

/// The children of `pair` that carry meaning: no keyword, and no punctuation without a variant.
pub fn parts(pair: Pair<'_>) -> impl Iterator<Item = Pair<'_>> {
    pair.into_inner().filter(|part| {
        let rule = part.as_rule();
        matches!(rule, Rule::dots | Rule::plus_equals)
            || fixed_text(rule).is_none() && !matches!(rule, Rule::line_end | Rule::EOI)
    })
}

/// The bytes of `pair`, without the blanks and comment that pest skipped to try an optional ending.
pub fn extent(pair: &Pair<'_>) -> Range<usize> {
    let mut last = pair.clone();
    while let Some(child) = last.clone().into_inner().next_back() {
        last = child;
    }
    pair.as_span().start()..last.as_span().end()
}

pub fn too_deep(span: Span) -> Diagnostic {
    Diagnostic::error(Code::Limit, format!("this is nested more than {} deep", limits::NESTING))
        .label(span, "one level too many")
        .help("name the inner part with `let`, or move it into a procedure")
}

/// The positions of the brackets that are still open at the end of `text`, or else that of the first
/// that is nested too deep.
fn open_brackets(text: &str) -> Result<Vec<usize>, usize> {
    let (mut open, mut in_comment, mut in_string) = (Vec::new(), false, false);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'\n' | b'\r' => (in_comment, in_string) = (false, false),
            _ if in_comment => {}
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'#' => in_comment = true,
            b'(' | b'[' | b'{' if open.len() == limits::NESTING => return Err(at),
            b'(' | b'[' | b'{' => open.push(at),
            b')' | b']' | b'}' => _ = open.pop(),
            _ => {}
        }
    }
    Ok(open)
}

/// `opening` is the innermost bracket that is open at `at`.
fn explain(
    file: FileId,
    text: &str,
    at: usize,
    tried: &[Rule],
    opening: Option<usize>,
) -> Diagnostic {
    let (before, rest) = text.split_at(at);
    let token = first_token(rest);
    let found = match token {
        "" => "the end of the file".to_owned(),
        "\n" | "\r" => "the end of the line".to_owned(),
        _ if token.is_ascii() && !token.contains(char::is_control) => format!("`{token}`"),
        _ => format!("the character {}", token.escape_unicode()),
    };
    let expected = series(&expectations(tried), "or");
    let mut error = Diagnostic::error(Code::Syntax, format!("expected {expected}, found {found}"));
    let (place, text_of_label) = match before.trim_end().char_indices().next_back() {
        Some((last, character)) if token.trim().is_empty() => {
            (last..last + character.len_utf8(), format!("expected {expected} after this"))
        }
        _ => (at..at + token.len(), format!("expected {expected}")),
    };
    let closers = [Rule::close_round, Rule::close_square];
    let unclosed = token.is_empty() || closers.iter().any(|closer| tried.contains(closer));
    let opening = opening.filter(|&opening| unclosed && opening != place.start);
    error = error.label(Span::new(file, place), text_of_label);
    if let Some(opening) = opening {
        error = error.label(Span::new(file, opening..opening + 1), "this is still open");
    }
    error.help = advice(before, rest, tried);
    error
}

fn first_token(text: &str) -> &str {
    let word = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    let symbol = ["==", "+=", "->", ".."].into_iter().find(|symbol| text.starts_with(symbol));
    let length = symbol.map_or_else(|| text.chars().next().map_or(0, char::len_utf8), str::len);
    &text[..word.max(length)]
}

fn expectations(tried: &[Rule]) -> Vec<String> {
    // Any expression could go on, so saying how would only bury what is missing.
    let continues = |rule: Rule| {
        use Rule::*;
        tried.contains(&operator)
            && matches!(rule, operator | open_round | open_square | dots | kw_if | kw_for | arrow)
            || tried.contains(&operator) && matches!(rule, membership | negation | kw_in | kw_by)
            || tried.contains(&statement) && rule == kw_else
            || tried.contains(&plus_equals) && matches!(rule, line_end | plus_equals)
            || rule == EOI
    };
    let mut words: Vec<String> =
        tried.iter().filter(|&&rule| !continues(rule)).map(|&rule| describe(rule)).collect();
    words.sort_by_key(|word| (word.starts_with('`'), word.clone()));
    words.dedup();
    words
}

fn describe(rule: Rule) -> String {
    if let Some(text) = fixed_text(rule) {
        return format!("`{text}`");
    }
    match rule {
        Rule::file | Rule::item | Rule::repaired_file | Rule::repaired_item => {
            "an algorithm, a procedure, a `let` or an import"
        }
        Rule::statement => "a statement",
        Rule::name | Rule::parameter | Rule::clause => "a name",
        Rule::string => "text in double quotes",
        Rule::collective => "a collective",
        Rule::protocol_name => "a protocol",
        Rule::line_end => "the end of the line",
        _ => "an expression",
    }
    .to_owned()
}

fn fixed_text(rule: Rule) -> Option<&'static str> {
    Some(match rule {
        Rule::kw_algorithm => "algorithm",
        Rule::kw_by => "by",
        Rule::kw_chunks => "chunks",
        Rule::kw_else => "else",
        Rule::kw_ensure => "ensure",
        Rule::kw_for => "for",
        Rule::kw_if => "if",
        Rule::kw_import => "import",
        Rule::kw_in => "in",
        Rule::kw_let => "let",
        Rule::kw_procedure => "procedure",
        Rule::kw_protocol => "protocol",
        Rule::kw_require => "require",
        Rule::kw_scratch => "scratch",
        Rule::arrow => "->",
        Rule::close_curly => "}",
        Rule::close_round => ")",
        Rule::close_square => "]",
        Rule::colon => ":",
        Rule::comma => ",",
        Rule::dots => "..",
        Rule::equals => "=",
        Rule::open_curly => "{",
        Rule::open_round => "(",
        Rule::open_square => "[",
        Rule::plus_equals => "+=",
        Rule::same => "==",
        _ => return None,
    })
}

/// Recognises a misspelt keyword, and the habits of other languages.
fn advice(before: &str, rest: &str, tried: &[Rule]) -> Option<String> {
    let token = first_token(rest);
    let doubled = rest.starts_with(&token.repeat(2)) || before.ends_with(token);
    let habit = match token {
        "&" if doubled => "write `and`",
        "|" if doubled => "write `or`",
        "/" if doubled => "a comment starts with `#`, and `/` already rounds down",
        "!" => "write `not`",
        "=" if tried.contains(&Rule::operator) || tried.contains(&Rule::same) => {
            "a comparison is written `==`"
        }
        "," if tried.contains(&Rule::close_square) => {
            "each index has its brackets: `[rank][chunk]`"
        }
        "step" if tried.contains(&Rule::kw_by) => "a stride is written `start..end by stride`",
        ":" if tried.contains(&Rule::close_square) => "a range is written `start..end`",
        ":" if tried.contains(&Rule::open_curly) => "a body goes between `{` and `}`",
        "\"" if !rest[1..].lines().next().unwrap_or_default().contains('"') => {
            "the closing quote must be on the same line"
        }
        "{" if tried.contains(&Rule::colon) => "name the collective, as in `name(): allreduce {`",
        "+" if tried.contains(&Rule::statement) => "to continue a line, end it with the operator",
        _ => {
            let statement = before.rsplit(['\n', '\r', '{', ';']).next()?.trim();
            let word = if statement.is_empty() { token } else { statement };
            let keyword = closest(word, OPENERS.split(' '))?;
            let misspelt = keyword != word && first_token(word) == word;
            return misspelt.then(|| format!("did you mean `{keyword}`?"));
        }
    };
    Some(habit.to_owned())
}
