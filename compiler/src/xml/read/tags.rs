//! Elements and attribute values, each with its place in the text.

use super::findings::{Fault, Findings};
use crate::{Code, Diagnostic, FileId, Span};
use quick_xml::Reader;
use quick_xml::events::attributes::AttrError;
use quick_xml::events::{BytesStart, Event};
use std::borrow::Cow;
use std::num::IntErrorKind;

const MOST_ATTRIBUTES: usize = 16;
const ELEMENT_NAMES: [&str; 4] = ["algo", "gpu", "tb", "step"];

/// An element of the format.
pub(super) struct Element {
    pub name: &'static str,
    pub attributes: &'static [&'static str],
}

#[derive(Clone, Copy)]
struct Text<'a> {
    whole: &'a str,
    file: FileId,
}

impl<'a> Text<'a> {
    /// The parser lends out pieces of the text, so a piece's address tells where it stands.
    fn offset(self, piece: &[u8]) -> usize {
        piece.as_ptr().addr() - self.whole.as_ptr().addr()
    }

    fn piece(self, piece: &[u8]) -> &'a str {
        &self.whole[self.offset(piece)..][..piece.len()]
    }

    fn span(self, piece: &[u8]) -> Span {
        let start = self.offset(piece);
        Span::new(self.file, start..start + piece.len())
    }

    fn error_at(self, offset: usize, message: String) -> Diagnostic {
        let start = offset.min(self.whole.len());
        Diagnostic::error(Code::Syntax, message).label(Span::new(self.file, start..start), "here")
    }
}

/// A cursor that descends through the document one element at a time.
pub(super) struct Tags<'a> {
    text: Text<'a>,
    reader: Reader<&'a [u8]>,
    /// The parser's positions start after a byte-order mark.
    origin: usize,
    open: Vec<(&'a str, Span)>,
}

impl<'a> Tags<'a> {
    pub fn new(whole: &'a str, file: FileId) -> Self {
        let body = whole.trim_start_matches('\u{feff}');
        let mut reader = Reader::from_str(body);
        reader.config_mut().expand_empty_elements = true;
        let origin = whole.len() - body.len();
        Tags { text: Text { whole, file }, reader, origin, open: Vec::new() }
    }

    pub fn root(&mut self, root: &'static Element, found: &mut Findings) -> Result<Tag<'a>, Fault> {
        let missing = |what: &str| format!("expected an `{}` element, found {what}", root.name);
        match self.next_start()? {
            Some((start, span)) if start.name().as_ref() == root.name.as_bytes() => {
                self.tag(&start, span, root, found)
            }
            Some((start, span)) => {
                let message = missing(&format!("`{}`", self.text.piece(start.name().as_ref())));
                Err(Diagnostic::error(Code::Syntax, message).label(span, "the root").into())
            }
            None => Err(self.text.error_at(usize::MAX, missing("the end of the file")).into()),
        }
    }

    /// Enters the open element's next child, or gives `None` and leaves the open element.
    pub fn child(
        &mut self,
        element: &'static Element,
        findings: &mut Findings,
    ) -> Result<Option<Tag<'a>>, Fault> {
        while let Some((start, span)) = self.next_start()? {
            if start.name().as_ref() == element.name.as_bytes() {
                return self.tag(&start, span, element, findings).map(Some);
            }
            self.skip_unknown(&start, span, findings)?;
        }
        Ok(None)
    }

    /// Leaves an element that the format gives no children.
    pub fn leave(&mut self, findings: &mut Findings) -> Result<(), Fault> {
        while let Some((start, span)) = self.next_start()? {
            self.skip_unknown(&start, span, findings)?;
        }
        Ok(())
    }

    pub fn end(&mut self) -> Result<(), Fault> {
        let Some((_, span)) = self.next_start()? else { return Ok(()) };
        Err(Diagnostic::error(Code::Syntax, "the file goes on after its `algo` element")
            .label(span, "a second root")
            .help("a file holds one schedule")
            .into())
    }

    fn position(&self) -> usize {
        self.origin + self.reader.buffer_position() as usize
    }

    /// The next opening tag, or `None` at a closing tag or at the end of a complete file.
    fn next_start(&mut self) -> Result<Option<(BytesStart<'a>, Span)>, Fault> {
        loop {
            let before = self.position();
            let event = self.reader.read_event().map_err(|error| self.malformed(&error))?;
            match event {
                Event::Start(start) => {
                    let span = Span::new(self.text.file, before..self.position());
                    self.open.push((self.text.piece(start.name().as_ref()), span));
                    return Ok(Some((start, span)));
                }
                Event::End(_) => {
                    self.open.pop();
                    return Ok(None);
                }
                Event::Eof => return self.open.last().map_or(Ok(None), |it| Err(unclosed(it))),
                Event::Text(text) if text.trim_ascii().is_empty() => {}
                Event::Text(text) => return Err(stray(self.text.span(text.trim_ascii()))),
                Event::CData(_) | Event::GeneralRef(_) => {
                    return Err(stray(Span::new(self.text.file, before..self.position())));
                }
                _ => {}
            }
        }
    }

    fn malformed(&self, error: &quick_xml::Error) -> Fault {
        let at = self.origin + self.reader.error_position() as usize;
        Box::new(match error {
            quick_xml::Error::Syntax(cause) => self
                .text
                .error_at(at, cause.to_string())
                .help("the file may be cut short, or a quote may be missing"),
            quick_xml::Error::IllFormed(cause) => self.text.error_at(at, cause.to_string()),
            other => self.text.error_at(at, other.to_string()),
        })
    }

    fn skip_unknown(
        &mut self,
        start: &BytesStart<'a>,
        span: Span,
        findings: &mut Findings,
    ) -> Result<(), Fault> {
        let name = self.text.piece(start.name().as_ref());
        self.open.pop();
        if ELEMENT_NAMES.contains(&name) {
            let parent = self.open.last().map_or("", |(name, _)| name);
            let message = format!("`{name}` cannot stand directly inside `{parent}`");
            return Err(Diagnostic::error(Code::Syntax, message)
                .label(span, "misplaced")
                .help("the nesting is `algo`, `gpu`, `tb`, `step`; is a tag above left open?")
                .into());
        }
        findings.add(&format!("<{name}"), || {
            ignored("element", name, &ELEMENT_NAMES).label(span, "ignored, with its content")
        });
        self.reader.read_to_end(start.name()).map_err(|error| self.malformed(&error))?;
        Ok(())
    }

    fn tag(
        &self,
        start: &BytesStart<'a>,
        span: Span,
        element: &'static Element,
        findings: &mut Findings,
    ) -> Result<Tag<'a>, Fault> {
        let text = self.text;
        let mut values = [None; MOST_ATTRIBUTES];
        for attribute in start.attributes().with_checks(false) {
            let attribute = attribute.map_err(|error| bad_attribute(text, start, &error))?;
            let (key, name) = (attribute.key.as_ref(), text.piece(attribute.key.as_ref()));
            let Some(index) = element.attributes.iter().position(|known| *known == name) else {
                findings.add(&format!("{name}="), || {
                    ignored("attribute", name, element.attributes).label(text.span(key), "ignored")
                });
                continue;
            };
            if values[index].replace(text.piece(&attribute.value)).is_some() {
                let fault = Diagnostic::error(Code::Syntax, format!("`{name}` is given twice"));
                return Err(fault.label(text.span(key), "the second").into());
            }
        }
        Ok(Tag { text, element, values, span })
    }
}

fn unclosed(&(name, span): &(&str, Span)) -> Fault {
    Diagnostic::error(Code::Syntax, format!("the file ends inside a `{name}` element"))
        .label(span, "never closed")
        .help("the file may be cut short")
        .into()
}

fn stray(span: Span) -> Fault {
    Diagnostic::error(Code::Syntax, "expected a tag, found text")
        .label(Span { len: span.len.min(1), ..span }, "text starts here")
        .help("remarks go between `<!--` and `-->`")
        .into()
}

fn bad_attribute(text: Text<'_>, start: &BytesStart<'_>, error: &AttrError) -> Diagnostic {
    let (at, cause) = match *error {
        AttrError::ExpectedEq(at) => (at, "expected `=` after an attribute's name"),
        AttrError::ExpectedValue(at) => (at, "expected a value after `=`"),
        AttrError::UnquotedValue(at) => (at, "an attribute's value needs straight quotes"),
        AttrError::ExpectedQuote(at, _) => (at, "an attribute's value lacks its closing quote"),
        AttrError::Duplicated(at, _) => (at, "an attribute is given twice"),
    };
    text.error_at(text.offset(start) + at, cause.to_owned())
}

fn ignored(what: &str, name: &str, known: &[&str]) -> Diagnostic {
    let warning = Diagnostic::warning(Code::Ignored, format!("unknown {what} `{name}`"));
    let is_near = |it: &&&str| {
        it.eq_ignore_ascii_case(name) || (it.len() > 2 && strsim::osa_distance(it, name) == 1)
    };
    match known.iter().find(is_near) {
        Some(near) => warning.help(format!("did you mean `{near}`?")),
        None => warning,
    }
}

/// An opening tag and the values of its known attributes.
pub(super) struct Tag<'a> {
    text: Text<'a>,
    element: &'static Element,
    values: [Option<&'a str>; MOST_ATTRIBUTES],
    pub span: Span,
}

impl<'a> Tag<'a> {
    fn raw(&self, name: &str) -> Option<&'a str> {
        self.values[self.element.attributes.iter().position(|known| *known == name)?]
    }

    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// Where the attribute's value stands, or the whole tag if it has none.
    pub fn span_of(&self, name: &str) -> Span {
        self.raw(name).map_or(self.span, |value| self.text.span(value.as_bytes()))
    }

    /// An error about one attribute's value.
    pub fn error(&self, code: Code, name: &str, cause: impl std::fmt::Display) -> Diagnostic {
        let value: String = self.raw(name).unwrap_or_default().chars().take(40).collect();
        Diagnostic::error(code, format!("`{name}=\"{value}\"` {cause}"))
            .label(self.span_of(name), "here")
    }

    pub fn text(&self, name: &str) -> Result<Cow<'a, str>, Fault> {
        let raw = self.raw(name).ok_or_else(|| {
            let message = format!("`{}` lacks the attribute `{name}`", self.element.name);
            Diagnostic::error(Code::Syntax, message).label(self.span, format!("needs `{name}`"))
        })?;
        quick_xml::escape::unescape(raw.trim_ascii()).map_err(|_| {
            let fault = self.error(Code::Syntax, name, "has an `&` that starts no known entity");
            fault.help("write `&amp;` for `&`").into()
        })
    }

    /// Refuses the spellings that upstream's C parser reads as something else than they say.
    pub fn integer(&self, name: &str) -> Result<i64, Fault> {
        if let Some(Ok(value)) = self.raw(name).map(parse_integer) {
            return Ok(value);
        }
        parse_integer(&self.text(name)?).map_err(|misread| {
            let (code, cause, help) = misread.explanation();
            self.error(code, name, cause).help(help).into()
        })
    }

    pub fn optional_integer(&self, name: &str) -> Result<Option<i64>, Fault> {
        self.has(name).then(|| self.integer(name)).transpose()
    }

    /// A number from 0 to `limit`.
    pub fn count(&self, name: &str, limit: u64) -> Result<u64, Fault> {
        match u64::try_from(self.integer(name)?) {
            Ok(value) if value <= limit => Ok(value),
            Ok(_) => Err(self.error(Code::Limit, name, format!("is past the limit of {limit}"))),
            Err(_) => Err(self.error(Code::Shape, name, "cannot be negative")),
        }
        .map_err(Box::new)
    }

    pub fn rank(&self, name: &str, ranks: usize, code: Code) -> Result<usize, Fault> {
        usize::try_from(self.integer(name)?).ok().filter(|rank| *rank < ranks).ok_or_else(|| {
            let help = format!("`ngpus` is {ranks}, so the ranks are 0 to {}", ranks - 1);
            self.error(code, name, "is not a rank").help(help).into()
        })
    }
}

enum Misread {
    Octal(i64),
    Junk(i64),
    TooLarge,
}

impl Misread {
    fn explanation(self) -> (Code, &'static str, String) {
        match self {
            Misread::Octal(value) => (
                Code::Syntax,
                "has a leading zero",
                format!("MSCCL and RCCL read it as octal, giving {value}; drop the zero"),
            ),
            Misread::Junk(value) => (
                Code::Syntax,
                "is not a whole number",
                format!("MSCCL and RCCL silently read it as {value}; write plain digits, no unit"),
            ),
            Misread::TooLarge => {
                (Code::Limit, "is too large", "numbers must fit in 63 bits".to_owned())
            }
        }
    }
}

fn parse_integer(word: &str) -> Result<i64, Misread> {
    let (sign, digits) = match word.strip_prefix('-') {
        Some(digits) => (-1, digits),
        None => (1, word.strip_prefix('+').unwrap_or(word)),
    };
    let (radix, digits) = match digits.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &digits[2..]),
        [b'0', _, ..] => (8, digits),
        _ => (10, digits),
    };
    let end = digits.find(|it: char| !it.is_digit(radix)).unwrap_or(digits.len());
    let upstream = match i64::from_str_radix(&digits[..end], radix) {
        Ok(value) => sign * value,
        Err(error) if *error.kind() == IntErrorKind::Empty => return Err(Misread::Junk(0)),
        Err(_) => return Err(Misread::TooLarge),
    };
    let is_whole = end == digits.len();
    // Below 8, both readings of a leading zero agree.
    if is_whole && (radix != 8 || upstream.abs() < 8) {
        Ok(upstream)
    } else if radix == 8 && digits.bytes().all(|it| it.is_ascii_digit()) {
        Err(Misread::Octal(upstream))
    } else {
        Err(Misread::Junk(upstream))
    }
}
