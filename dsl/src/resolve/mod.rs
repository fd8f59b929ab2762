//! From pest's pairs to the tree: one walk that follows imports and turns names into slots.
//!
//! A name is seen from its definition to the end of the braces around it. A fault leaves a
//! placeholder in the tree and the walk goes on, so that one run reports every wrong name. The walk
//! also leaves an [`Outline`] of the names.

mod composition;
mod expression;
mod scope;
mod statement;

use crate::recover::{Recovery, recover, tokens};
use crate::syntax::{self, Pair, Rule, extent, parts};
use crate::tree::{self, Definition, Routine, Statement, Tree};
use crate::{
    Import, Imported, Importer, Outline, Parameter, Signature, SymbolKind, limits, suggest,
};
use msccl_compiler::{Code, CollectiveKind, Diagnostic, FileId, Sources, Span};
use rustc_hash::{FxHashMap, FxHashSet};
use scope::{Binding, Meaning, Scope};

/// More faults than this are mostly echoes, and each wrong name costs a search for a suggestion.
const REPORTED_FAULTS: usize = 20;

/// The tree is only fit to run if the outline has no faults.
pub fn resolve(
    sources: &mut Sources,
    file: FileId,
    importer: Importer<'_>,
) -> (Outline, Option<Tree>) {
    let mut resolver = Resolver {
        sources,
        importer,
        main: file,
        file,
        source_bytes: 0,
        exports: FxHashMap::default(),
        scope: Scope::default(),
        nesting: 0,
        constants: Vec::new(),
        imported: Vec::new(),
        routines: Vec::new(),
        variables: vec!["input".to_owned(), "output".to_owned()],
        unread_words: FxHashSet::default(),
        misses_import: false,
        outline: Outline::default(),
    };
    let tree = resolver.walk_file();
    let mut outline = resolver.outline;
    // Syntax errors are found before the names around them, but are best read in the file's order.
    if !outline.gaps.is_empty() {
        let place =
            |fault: &Diagnostic| fault.labels.first().map(|it| (it.span.file, it.span.start));
        outline.faults.sort_by_key(place);
    }
    (outline, tree)
}

struct Resolver<'a> {
    sources: &'a mut Sources,
    importer: Importer<'a>,
    /// The file that imports all others.
    main: FileId,
    /// The file that is being walked.
    file: FileId,
    source_bytes: usize,
    /// Each file, and what it defines or `None` while it is being walked.
    exports: FxHashMap<String, (FileId, Option<Exports>)>,
    scope: Scope,
    nesting: usize,
    constants: Vec<Statement>,
    imported: Vec<(Signature, Definition)>,
    routines: Vec<Routine>,
    variables: Vec<String>,
    /// The words of statements that could not be read. Any of them may have been defined there.
    unread_words: FxHashSet<String>,
    /// Whether an import could not be read, which may have defined any name.
    misses_import: bool,
    outline: Outline,
}

type Exports = Vec<(String, Binding)>;

/// The next part of a rule, where the grammar promises one.
fn next<'a>(parts: &mut impl Iterator<Item = Pair<'a>>) -> Pair<'a> {
    parts.next().expect("the grammar requires this part")
}

impl Resolver<'_> {
    fn span(&self, pair: &Pair<'_>) -> Span {
        Span::new(self.file, extent(pair))
    }

    fn report(&mut self, fault: Diagnostic) {
        // What is left of a broken statement may look like a misplaced one.
        let is_echo = fault.code == Code::Syntax
            && self.outline.gaps.last().is_some_and(|it| it.file == self.file);
        if !is_echo && self.outline.faults.len() < REPORTED_FAULTS {
            self.outline.faults.push(fault);
        }
    }

    fn file_name(&self) -> String {
        self.sources.name(self.file).unwrap_or_default().to_owned()
    }

    /// Defines the top-level names of the current file. For the main file, gives its algorithm.
    fn walk_file(&mut self) -> Option<Tree> {
        let text = self.sources.text(self.file).cloned().unwrap_or_default();
        self.exports.insert(self.file_name(), (self.file, None));
        self.source_bytes += text.len();
        let mut exports = Vec::new();
        let tree = if self.source_bytes > limits::SOURCE_BYTES {
            let (name, limit) = (self.file_name(), limits::SOURCE_BYTES >> 20);
            let message = format!("{name} takes the source past the limit of {limit} MiB");
            self.report(Diagnostic::error(Code::Limit, message));
            self.misses_import = true;
            None
        } else {
            match syntax::parse(Rule::file, &text) {
                Ok(file) => self.items(file, &text, &mut exports),
                Err(failure) => {
                    self.broken_items(recover(self.file, &text, failure), &text, &mut exports)
                }
            }
        };
        for &(_, (_, symbol)) in &exports {
            symbol.into_iter().for_each(|it| self.outline.symbols[it].is_exported = true);
        }
        self.exports.insert(self.file_name(), (self.file, Some(exports)));
        tree
    }

    fn broken_items(
        &mut self,
        recovery: Recovery,
        text: &str,
        exports: &mut Exports,
    ) -> Option<Tree> {
        recovery.faults.into_iter().for_each(|fault| self.report(fault));
        for gap in recovery.gaps {
            let words = tokens(&text[gap.clone()]).into_iter().map(|(_, word)| word.to_owned());
            self.unread_words.extend(words);
            self.outline.gaps.push(Span::new(self.file, gap));
        }
        self.misses_import |= recovery.repaired.is_none() || self.unread_words.contains("import");
        let repaired = recovery.repaired?;
        self.items(syntax::parse(Rule::repaired_file, &repaired).ok()?, &repaired, exports)
    }

    fn items(&mut self, file: Pair<'_>, text: &str, exports: &mut Exports) -> Option<Tree> {
        let mut items = parts(file).flat_map(parts);
        for item in items.by_ref() {
            match item.as_rule() {
                Rule::import => {
                    if let Err(fault) = self.import(next(&mut parts(item))) {
                        self.report(fault);
                        self.misses_import = true;
                    }
                }
                Rule::block => _ = self.block(item),
                Rule::algorithm => {
                    let name = next(&mut parts(item.clone()));
                    let (signature, definition) =
                        self.scoped(extent(&item), |this| this.algorithm(item, text));
                    let mut tree = None;
                    if self.file == self.main {
                        self.outline.signature = signature;
                        tree = Some(self.take_tree(definition));
                    } else if let Some(it) = signature.filter(|it| !self.scope.defines(&it.name)) {
                        let meaning = Meaning::Algorithm(self.imported.len());
                        self.define(&name, SymbolKind::Procedure, meaning, 0);
                        self.imported.push((it, definition));
                        exports.extend(self.scope.latest());
                    }
                    if let Some(extra) = items.next() {
                        let keyword = self.span(&next(&mut extra.into_inner()));
                        self.report(
                            Diagnostic::error(Code::Syntax, "the algorithm must end its file")
                                .label(keyword, "this comes after it")
                                .help("a file holds one algorithm, after the definitions that it uses"),
                        );
                    }
                    return tree;
                }
                _ => {
                    let constant = self.statement(item);
                    self.constants.extend(constant);
                    exports.extend(self.scope.latest());
                }
            }
        }
        None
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
            let imported = self.sources.add(&name, text);
            let importing = std::mem::replace(&mut self.file, imported);
            let scope = std::mem::take(&mut self.scope);
            self.walk_file();
            (self.file, self.scope) = (importing, scope);
        }
        let (file, Some(exports)) = &self.exports[&name] else {
            return Err(refuse(Code::Import, format!("{name} imports itself")));
        };
        self.outline.imports.push((span, *file));
        for (name, binding) in exports {
            // A file may be imported for its procedures alone, so its algorithm hides no name.
            if matches!(binding.0, Meaning::Algorithm(_)) && self.scope.defines(name) {
                continue;
            }
            self.scope.define(name, *binding);
            if let Some(symbol) = binding.1.filter(|_| self.file == self.main) {
                self.outline.symbols[symbol].sight = span.bytes().end..usize::MAX;
            }
        }
        Ok(())
    }

    fn algorithm(&mut self, pair: Pair<'_>, text: &str) -> (Option<Signature>, Definition) {
        let start = pair.as_span().start();
        let mut parts_of_pair = parts(pair).peekable();
        let name = next(&mut parts_of_pair).as_str().to_owned();
        let list = parts_of_pair.next_if(|part| part.as_rule() == Rule::parameters);
        let (declared, parameters) = self.parameters(list, text);
        let collective = next(&mut parts_of_pair);
        let span = Span::new(self.file, start..collective.as_span().end());
        let collective = self.collective(&collective).map_err(|fault| self.report(fault)).ok();
        let description = description(&text[..start]);
        let signature = collective.map(|collective| Signature {
            name,
            collective,
            parameters: declared,
            description,
        });
        (signature, Definition { parameters, body: self.block(next(&mut parts_of_pair)), span })
    }

    fn take_tree(&mut self, main: Definition) -> Tree {
        Tree {
            constants: std::mem::take(&mut self.constants),
            main,
            imported: std::mem::take(&mut self.imported),
            routines: std::mem::take(&mut self.routines),
            variables: std::mem::take(&mut self.variables),
        }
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
            let (variable, span) =
                (self.formal(&name, SymbolKind::Parameter, first), self.span(&name));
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
