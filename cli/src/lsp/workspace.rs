//! The files as the editor has them, saved or not, and their addresses.

use msccl_dsl::{Import, Imported};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use tempfile::TempDir;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');
/// How [`msccl_algorithms::import`] starts the name of a library.
const LIBRARY: &str = "library ";
/// The most folder entries that a search for sources looks at.
const SEARCHED_ENTRIES: usize = 200_000;

/// The texts of the open files, by name. A file's name is its real path, or, if it has never been
/// saved, its address.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Texts(pub BTreeMap<String, Arc<str>>);

impl Texts {
    /// An import gets the editor's text, where it has one.
    pub fn import(&self, request: Import<'_>) -> Result<Imported, String> {
        let Import::File { from, path } = request else { return msccl_algorithms::import(request) };
        let name = real_path(&Path::new(from).with_file_name("").join(path));
        let text = match self.0.get(&name) {
            Some(text) => text.to_string(),
            None => msccl_algorithms::import(request)?.text,
        };
        Ok(Imported { name, text })
    }

    pub fn read(&self, name: &str) -> Option<Arc<str>> {
        Some(self.import(Import::File { from: "", path: name }).ok()?.text.into())
    }
}

fn real_path(path: &Path) -> String {
    path.canonicalize().as_deref().unwrap_or(path).to_string_lossy().into_owned()
}

pub fn name_of(uri: &str) -> String {
    match uri.strip_prefix("file://") {
        Some(path) => real_path(Path::new(&*percent_decode_str(path).decode_utf8_lossy())),
        None => uri.to_owned(),
    }
}

#[derive(Default)]
pub struct Workspace {
    pub texts: Texts,
    /// The address under which the editor opened each file, which may lead through a link.
    pub uris: BTreeMap<String, String>,
    pub folders: Vec<String>,
    /// Holds read-only copies of the libraries, which an editor can only show as files.
    libraries: OnceLock<Option<TempDir>>,
}

impl Workspace {
    /// An open file keeps its name, even if saving it has since given it another real path.
    pub fn name_of(&self, uri: &str) -> String {
        self.uris.iter().find(|it| it.1 == uri).map_or_else(|| name_of(uri), |it| it.0.clone())
    }

    pub fn uri_of(&self, name: &str) -> Option<String> {
        if let Some(uri) = self.uris.get(name) {
            return Some(uri.clone());
        }
        let path = name.strip_prefix(LIBRARY).map_or(Some(name.into()), |it| self.library(it))?;
        Some(format!("file://{}", utf8_percent_encode(path.to_str()?, ESCAPED)))
    }

    pub fn is_library(&self, name: &str) -> bool {
        let folder = self.libraries.get().and_then(Option::as_ref);
        name.starts_with(LIBRARY)
            || folder.is_some_and(|it| name.starts_with(&real_path(it.path())))
    }

    fn library(&self, name: &str) -> Option<PathBuf> {
        let folder = self.libraries.get_or_init(|| TempDir::with_prefix("msccl-libraries-").ok());
        let path = folder.as_ref()?.path().join(format!("{name}.msccl"));
        if !path.exists() {
            fs::write(&path, msccl_algorithms::import(Import::Library(name)).ok()?.text).ok()?;
            fs::set_permissions(&path, fs::Permissions::from_mode(0o444)).ok()?;
        }
        Some(path)
    }

    /// The sources that might import `name`: those that are open, beside it, or anywhere in the
    /// editor's folders but in hidden ones. `None` if the folders are too large to search.
    pub fn possible_importers(&self, name: &str) -> Option<Vec<String>> {
        let mut found: Vec<String> =
            self.texts.0.keys().cloned().chain([name.to_owned()]).collect();
        let mut pending: Vec<_> = self.folders.iter().map(|it| (PathBuf::from(it), true)).collect();
        pending.extend(Path::new(name).parent().map(|it| (it.to_owned(), false)));
        let mut left = SEARCHED_ENTRIES;
        while let Some((folder, descends)) = pending.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                left = left.checked_sub(1)?;
                let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
                if entry.file_type().is_ok_and(|it| it.is_dir()) {
                    pending.extend((descends && !is_hidden).then(|| (entry.path(), true)));
                } else if entry.path().extension().is_some_and(|it| it == "msccl") {
                    found.push(real_path(&entry.path()));
                }
            }
        }
        found.sort();
        found.dedup();
        Some(found)
    }
}
