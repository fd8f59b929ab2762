//! From pest's pairs to the tree: one walk that follows imports and turns names into slots.
//!
//! A name is seen from its definition to the end of the braces around it. A fault leaves a
//! placeholder in the tree and the walk goes on, so that one run reports every wrong name.

mod expression;
mod scope;
mod statement;

use crate::syntax::{self, Pair, Rule, extent, parts};
use crate::tree::{self, Routine, Statement, Tree};
use crate::{Algorithm, Import, Imported, Importer, Parameter, Signature, limits, suggest};
use msccl_compiler::{Code, CollectiveKind, Diagnostic, FileId, Sources, Span};
use rustc_hash::FxHashMap;
use scope::{Meaning, Scope};

/// More faults than this are mostly echoes, and each wrong name costs a search for a suggestion.
const REPORTED_FAULTS: usize = 20;

pub fn resolve(
    sources: &mut Sources,
    file: FileId,
    importer: Importer<'_>,
) -> Result<Algorithm, Vec<Diagnostic>> {
    let mut resolver = Resolver {
        sources,
        importer,
        file,
        source_bytes: 0,
        exports: FxHashMap::default(),
        scope: Scope::default(),
        nesting: 0,
        constants: Vec::new(),
        routines: Vec::new(),
        variables: vec!["input".to_owned(), "output".to_owned()],
        faults: Vec::new(),
    };
    match resolver.main_file() {
        Ok(algorithm) if resolver.faults.is_empty() => return Ok(algorithm),
        Ok(_) => {}
        Err(fatal) => resolver.faults.push(fatal),
    }
    Err(resolver.faults)
}

struct Resolver<'a> {
    sources: &'a mut Sources,
    importer: Importer<'a>,
    /// The file that is being walked.
    file: FileId,
    source_bytes: usize,
    /// What each file defines, or `None` while it is being walked.
    exports: FxHashMap<String, Option<Vec<(String, Meaning)>>>,
    scope: Scope,
    nesting: usize,
    constants: Vec<Statement>,
    routines: Vec<Routine>,
    variables: Vec<String>,
    faults: Vec<Diagnostic>,
}

/// The next part of a rule, where the grammar promises one.
fn next<'a>(parts: &mut impl Iterator<Item = Pair<'a>>) -> Pair<'a> {
    parts.next().expect("the grammar requires this part")
}

impl Resolver<'_> {
    fn span(&self, pair: &Pair<'_>) -> Span {
        Span::new(self.file, extent(pair))
    }

    fn report(&mut self, fault: Diagnostic) {
        if self.faults.len() < REPORTED_FAULTS {
            self.faults.push(fault);
        }
    }

    fn file_name(&self) -> String {
        self.sources.name(self.file).unwrap_or_default().to_owned()
    }

    fn main_file(&mut self) -> Result<Algorithm, Diagnostic> {
        let text = self.sources.text(self.file).cloned().unwrap_or_default();
        match self.items(&text)? {
            Some(algorithm) => self.algorithm(algorithm, &text),
            None => Err(Diagnostic::error(
                Code::Syntax,
                format!("{} holds no algorithm", self.file_name()),
            )
            .help("a schedule looks like `algorithm name(ranks = 8): allreduce { ... }`")),
        }
    }

    /// Defines the top-level names of the current file, and gives its algorithm.
    fn items<'t>(&mut self, text: &'t str) -> Result<Option<Pair<'t>>, Diagnostic> {
        self.source_bytes += text.len();
        if self.source_bytes > limits::SOURCE_BYTES {
            let (name, limit) = (self.file_name(), limits::SOURCE_BYTES >> 20);
            let message = format!("{name} takes the source past the limit of {limit} MiB");
            return Err(Diagnostic::error(Code::Limit, message));
        }
        self.exports.insert(self.file_name(), None);
        let (mut algorithm, mut exports) = (None, Vec::new());
        for item in parts(syntax::parse(self.file, text)?).flat_map(parts) {
            if algorithm.is_some() {
                let keyword = next(&mut item.into_inner());
                return Err(Diagnostic::error(Code::Syntax, "the algorithm must end its file")
                    .label(self.span(&keyword), "this comes after it")
                    .help("a file holds one algorithm, after the definitions that it uses"));
            }
            match item.as_rule() {
                Rule::algorithm => algorithm = Some(item),
                Rule::import => self.import(next(&mut parts(item)))?,
                _ => {
                    let constant = self.statement(item);
                    self.constants.extend(constant);
                    exports.extend(self.scope.latest());
                }
            }
        }
        self.exports.insert(self.file_name(), Some(exports));
        Ok(algorithm)
    }

    fn import(&mut self, target: Pair<'_>) -> Result<(), Diagnostic> {
        let (span, from) = (self.span(&target), self.file_name());
        let refuse = |code, message| Diagnostic::error(code, message).label(span, "imported here");
        let request = match target.as_rule() {
            Rule::string => Import::File { from: &from, path: target.as_str().trim_matches('"') },
            _ => Import::Library(target.as_str()),
        };
        let Imported { name, text } =
            (self.importer)(request).map_err(|cause| refuse(Code::Import, cause))?;
        if !self.exports.contains_key(&name) {
            if self.exports.len() > limits::IMPORTS {
                let message = format!("more than {} files are imported", limits::IMPORTS);
                return Err(refuse(Code::Limit, message));
            }
            let imported = self.sources.add(&name, text.as_str());
            let importing = std::mem::replace(&mut self.file, imported);
            let scope = std::mem::take(&mut self.scope);
            self.items(&text)?;
            (self.file, self.scope) = (importing, scope);
        }
        let Some(exports) = &self.exports[&name] else {
            return Err(refuse(Code::Import, format!("{name} imports itself")));
        };
        for (name, meaning) in exports {
            self.scope.define(name, *meaning);
        }
        Ok(())
    }

    fn algorithm(&mut self, pair: Pair<'_>, text: &str) -> Result<Algorithm, Diagnostic> {
        let start = pair.as_span().start();
        let mut parts_of_pair = parts(pair).peekable();
        let name = next(&mut parts_of_pair).as_str().to_owned();
        let list = parts_of_pair.next_if(|part| part.as_rule() == Rule::parameters);
        let (declared, parameters) = self.parameters(list, text);
        let collective = next(&mut parts_of_pair);
        let span = Span::new(self.file, start..collective.as_span().end());
        let collective = self.collective(&collective)?;
        let body = self.block(next(&mut parts_of_pair));
        let description = description(&text[..start]);
        Ok(Algorithm {
            signature: Signature { name, collective, parameters: declared, description },
            tree: Tree {
                constants: std::mem::take(&mut self.constants),
                parameters,
                body,
                routines: std::mem::take(&mut self.routines),
                variables: std::mem::take(&mut self.variables),
                span,
            },
        })
    }

    fn parameters(
        &mut self,
        list: Option<Pair<'_>>,
        text: &str,
    ) -> (Vec<Parameter>, Vec<tree::Parameter>) {
        let first = self.variables.len();
        let parameter = |pair| {
            let mut parts = parts(pair);
            let (name, default) = (next(&mut parts), parts.next());
            let written = default.as_ref().map(|default| text[extent(default)].to_owned());
            let default = default.map(|default| self.expression(default));
            let (variable, span) = (self.formal(&name, first), self.span(&name));
            let declared = Parameter { name: name.as_str().to_owned(), default: written };
            (declared, tree::Parameter { variable, default, span })
        };
        list.into_iter().flat_map(parts).map(parameter).unzip()
    }

    fn collective(&self, word: &Pair<'_>) -> Result<CollectiveKind, Diagnostic> {
        word.as_str().parse().map_err(|message: String| {
            let names = CollectiveKind::ALL.map(CollectiveKind::name);
            let mut fault = Diagnostic::error(Code::UnknownName, message);
            fault.help =
                suggest::closest(word.as_str(), names).map(|it| format!("did you mean `{it}`?"));
            fault.label(self.span(word), "not a collective")
        })
    }
}

/// The first line of the comment that ends `before`.
fn description(before: &str) -> String {
    let lines = before.trim_start_matches('\u{feff}').trim_end_matches([' ', '\t']).lines();
    let comment = lines.rev().map_while(|line| line.trim().strip_prefix('#'));
    comment.last().unwrap_or_default().trim().to_owned()
}
