//! Gives the code that makes cached entries a digest, so that another build never reads them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::Path;

/// All that a prediction or a rank's encoded program depends on.
const FOLDERS: [&str; 10] = [
    "src",
    "../algorithms/builtins",
    "../algorithms/library",
    "../algorithms/src",
    "../compiler/src",
    "../cost/src",
    "../dsl/src",
    "../kernels/src",
    "../topology/src",
    "../wiring/src",
];

fn add(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        (path, std::fs::read(path)?).hash(hasher);
        return Ok(());
    }
    let mut entries = path.read_dir()?.map(|it| Ok(it?.path())).collect::<io::Result<Vec<_>>>()?;
    entries.retain(|it| it.file_name().is_some_and(|name| name.as_encoded_bytes()[0] != b'.'));
    entries.sort();
    entries.iter().try_for_each(|entry| add(entry, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for folder in FOLDERS {
        println!("cargo::rerun-if-changed={folder}");
        add(Path::new(folder), &mut hasher)?;
    }
    println!("cargo::rustc-env=MSCCL_BUILD={:016x}", hasher.finish());
    Ok(())
}
