//! The one layout of a source.
//!
//! Only what stands between tokens changes, so meaning and comments stay. Where a statement goes
//! over several lines is the author's choice, and is kept. The layout settles the spaces between
//! tokens, indentation, blank lines, and the places of braces.

use crate::syntax::{self, Pair, Rule};
use msccl_compiler::{Code, Diagnostic, FileId};

const INDENT: &str = "    ";

/// `text` in the standard layout, or its syntax errors.
pub fn format(file: FileId, text: &str) -> Result<String, Vec<Diagnostic>> {
    if text.len() > crate::limits::SOURCE_BYTES {
        let message =
            format!("the source is past the limit of {} MiB", crate::limits::SOURCE_BYTES >> 20);
        return Err(vec![Diagnostic::error(Code::Limit, message)]);
    }
    crate::on_large_stack(|| {
        let tree = syntax::parse(Rule::file, text)
            .map_err(|failure| crate::recover::recover(file, text, failure).faults)?;
        let mut printer = Printer { text, ..Printer::default() };
        printer.walk(tree, Rule::file);
        printer.trivia(text.len(), false);
        if !printer.out.is_empty() {
            printer.out.push('\n');
        }
        Ok(printer.out)
    })
}

/// A bracket that is still open.
struct Open {
    is_brace: bool,
    /// The indentation of its closing bracket, if that starts a line.
    indent: usize,
}

#[derive(Default)]
struct Printer<'t> {
    text: &'t str,
    out: String,
    /// How much of `text` has been written.
    done: usize,
    open: Vec<Open>,
    /// The indentation of the line being written, and of the first line of its statement.
    line_indent: usize,
    statement_indent: usize,
    /// Whether the next token is the first of a statement.
    starts_statement: bool,
    /// Whether the last token wants no space after it.
    is_tight: bool,
    /// Whether the last thing written opens a bracket, and whether it is a comment.
    after_opening: bool,
    after_comment: bool,
    /// Whether the next token must start a line.
    must_break: bool,
}

impl Printer<'_> {
    fn walk(&mut self, pair: Pair<'_>, parent: Rule) {
        let rule = pair.as_rule();
        let children: Vec<_> = pair.clone().into_inner().collect();
        match rule {
            Rule::line_end | Rule::EOI => {}
            Rule::item | Rule::statement => {
                self.starts_statement = true;
                children.into_iter().for_each(|child| self.walk(child, rule));
            }
            Rule::block => self.block(children, pair.as_str().contains(['\n', '\r'])),
            Rule::range | Rule::members => {
                let last = children.len() - 1;
                for (index, child) in children.into_iter().enumerate() {
                    let is_dots = child.as_rule() == Rule::dots;
                    self.is_tight |= is_dots && index > 0;
                    self.walk(child, rule);
                    self.is_tight |= is_dots && index < last;
                }
            }
            _ if children.is_empty() => self.token(&pair, parent),
            _ => children.into_iter().for_each(|child| self.walk(child, rule)),
        }
    }

    /// A block that is not all on one line has its statements on lines between its braces.
    fn block(&mut self, children: Vec<Pair<'_>>, is_tall: bool) {
        let mut outer = 0;
        for child in children {
            let rule = child.as_rule();
            self.must_break |= is_tall && rule == Rule::close_curly;
            self.walk(child, Rule::block);
            if rule == Rule::open_curly {
                (self.must_break, outer) = (is_tall, self.statement_indent);
            }
        }
        self.statement_indent = outer;
    }

    /// The indentation of a line that does not start with a closing bracket.
    fn inner_indent(&self, continues_statement: bool) -> usize {
        match self.open.last() {
            Some(open) if !open.is_brace => open.indent + 1,
            _ if continues_statement => self.statement_indent + 1,
            open => open.map_or(0, |it| it.indent + 1),
        }
    }

    fn new_line(&mut self, indent: usize, after_blank: bool) {
        if !self.out.is_empty() {
            self.out.push_str(if after_blank && !self.after_opening { "\n\n" } else { "\n" });
        }
        self.out.push_str(&INDENT.repeat(indent));
        self.line_indent = indent;
    }

    /// Writes the comments up to `end`, and gives the number of line ends after the last of them.
    fn trivia(&mut self, end: usize, continues_statement: bool) -> usize {
        let between = self.text[self.done..end].replace("\r\n", "\n");
        let mut breaks = 0;
        for (index, line) in between.split(['\n', '\r']).enumerate() {
            breaks += usize::from(index > 0);
            let Some(start) = line.find('#') else { continue };
            if breaks == 0 && !self.out.is_empty() {
                self.out.push(' ');
            } else {
                self.new_line(self.inner_indent(continues_statement), breaks > 1);
                self.after_opening = false;
            }
            self.out.push_str(line[start..].trim_end());
            (breaks, self.after_comment) = (0, true);
        }
        breaks
    }

    fn token(&mut self, pair: &Pair<'_>, parent: Rule) {
        use Rule::*;
        let (rule, starts_statement) = (pair.as_rule(), std::mem::take(&mut self.starts_statement));
        let closes = matches!(rule, close_curly | close_round | close_square);
        let opens = matches!(rule, open_curly | open_round | open_square);
        // A body's `{`, and the `else` after a body, belong on the line before.
        let clings =
            !starts_statement && (rule == open_curly || rule == kw_else && parent == choice);
        let breaks = self.trivia(pair.as_span().start(), !(starts_statement || closes || clings));
        if self.after_comment || self.must_break || (breaks > 0 && !clings) || self.out.is_empty() {
            let indent = match self.open.last() {
                Some(open) if closes => open.indent,
                _ if clings => self.statement_indent,
                _ => self.inner_indent(!starts_statement),
            };
            self.new_line(indent, breaks > 1 && !closes && !clings);
        } else if starts_statement && !self.after_opening {
            self.out.push_str("; ");
        } else {
            let attaches = matches!(rule, comma | colon | close_round | close_square)
                || opens && matches!(parent, arguments | parameters | formals | subscript)
                || rule == close_curly && self.after_opening;
            if !attaches && !self.is_tight {
                self.out.push(' ');
            }
        }
        self.out.push_str(pair.as_str());

        if starts_statement {
            self.statement_indent = self.line_indent;
        }
        if opens {
            let is_brace = rule == open_curly;
            let indent = if is_brace { self.statement_indent } else { self.line_indent };
            self.open.push(Open { is_brace, indent });
        } else if closes {
            self.open.pop();
        }
        self.is_tight =
            matches!(rule, open_round | open_square) || rule == prefix && pair.as_str() != "not";
        (self.after_opening, self.after_comment, self.must_break) = (opens, false, false);
        self.done = pair.as_span().end();
    }
}
