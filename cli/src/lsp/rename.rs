//! Finding and renaming every mention of a name, in whichever files import it.

use super::analysis::{Analysis, SourceRange};
use super::positions::Lines;
use super::workspace::{Texts, Workspace};
use msccl_dsl::{Symbol, SymbolKind};
use std::ops::Range;

/// The parameters that callers fill in by name.
const FILLED_IN: [&str; 5] = ["ranks", "chunks", "root", "nodes", "gpus"];

/// A file that can see a name, and where in its own text it mentions it.
struct Mentions {
    name: String,
    analysis: Analysis,
    places: Vec<Range<usize>>,
}

fn mentions(
    workspace: &Workspace,
    from: &Analysis,
    symbol: &Symbol,
) -> Result<Vec<Mentions>, String> {
    let identity = from.identity(symbol);
    let names = match symbol.is_exported {
        true => workspace
            .possible_importers(identity.0)
            .ok_or("the editor's folders hold too many files to search")?,
        false => vec![identity.0.to_owned()],
    };
    let search = |name: String| {
        let text = workspace.texts.0.get(&name).cloned().or_else(|| workspace.texts.read(&name))?;
        let analysis =
            Analysis::new(&name, text.contains(&symbol.name).then_some(text)?, &workspace.texts);
        let outline = &analysis.outline;
        let index = outline.symbols.iter().position(|it| analysis.identity(it) == identity)?;
        let own = outline.mentions.iter().filter(|it| it.1 == index && it.0.file == analysis.file);
        let mut places: Vec<_> = own.map(|it| it.0.bytes()).collect();
        places.sort_by_key(|it| it.start);
        Some(Mentions { name, analysis, places })
    };
    Ok(names.into_iter().filter_map(search).collect())
}

fn places(files: &[Mentions]) -> Vec<SourceRange> {
    let of_file = |file: &Mentions| {
        let lines = Lines::new(&file.analysis.text);
        let place = |bytes: &Range<usize>| SourceRange {
            name: file.name.clone(),
            range: lines.range(bytes.clone()),
        };
        file.places.iter().map(place).collect::<Vec<_>>()
    };
    files.iter().flat_map(of_file).collect()
}

pub fn references(
    workspace: &Workspace,
    from: &Analysis,
    symbol: &Symbol,
) -> Result<Vec<SourceRange>, String> {
    Ok(places(&mentions(workspace, from, symbol)?))
}

pub fn check_renamable(
    workspace: &Workspace,
    from: &Analysis,
    symbol: &Symbol,
) -> Result<(), String> {
    let name = &symbol.name;
    if workspace.is_library(from.identity(symbol).0) {
        Err(format!("`{name}` belongs to a library"))
    } else if symbol.kind == SymbolKind::Setting || is_filled_in(symbol, name) {
        Err(format!("`{name}` has its meaning from its name"))
    } else {
        Ok(())
    }
}

fn is_filled_in(symbol: &Symbol, name: &str) -> bool {
    symbol.kind == SymbolKind::Parameter && FILLED_IN.contains(&name)
}

/// The places to write `new` at. It is refused unless every name then stands for what it did.
pub fn rename(
    workspace: &Workspace,
    from: &Analysis,
    symbol: &Symbol,
    new: &str,
) -> Result<Vec<SourceRange>, String> {
    check_renamable(workspace, from, symbol)?;
    if !msccl_dsl::is_name(new) || is_filled_in(symbol, new) {
        return Err(format!(
            "`{new}` cannot be the new name: it is no name, or has a meaning of its own"
        ));
    }
    let files = mentions(workspace, from, symbol)?;
    let mut renamed: Texts = workspace.texts.clone();
    for Mentions { name, analysis, places } in &files {
        let gaps = analysis.outline.gaps.iter().filter(|it| it.file == analysis.file);
        let mut words = gaps
            .filter_map(|it| analysis.text.get(it.bytes()))
            .flat_map(|it| it.split(|c: char| !c.is_alphanumeric() && c != '_'));
        if words.any(|it| it == symbol.name) {
            return Err(format!("{name} has `{}` in a statement with a syntax error", symbol.name));
        }
        let mut text = analysis.text.to_string();
        places.iter().rev().for_each(|it| text.replace_range(it.clone(), new));
        renamed.0.insert(name.clone(), text.into());
    }
    let meanings = |it: &Analysis| {
        (it.outline.mentions.iter().map(|it| it.1).collect::<Vec<_>>(), it.outline.faults.len())
    };
    for Mentions { name, analysis, .. } in &files {
        if meanings(&Analysis::new(name, renamed.0[name].clone(), &renamed)) != meanings(analysis) {
            return Err(format!("`{new}` would clash with another `{new}` in {name}"));
        }
    }
    Ok(places(&files))
}
