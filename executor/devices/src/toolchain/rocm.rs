//! Finds ROCm's libraries.
//!
//! A process must have one HIP runtime, since a second would know none of the first one's streams
//! and memory. PyTorch's wheels bring their own, either in `torch/lib` or through AMD's package
//! `rocm-sdk-core`. So a copy that is loaded comes first, and then those that PyTorch would load if
//! it were imported later. The system's come last.

use super::python::{loaded_files, site_folders};
use super::rtc::{install_root, load, try_load};
use libloading::os::unix::Library;
use std::path::PathBuf;

pub(crate) const RUNTIME: &str = "libamdhip64";
pub(super) const COMPILER: &str = "libhiprtc";

/// AMD's packages have only the names with a release, and `torch/lib` only the bare one.
const SUFFIXES: [&str; 4] = [".so", ".so.7", ".so.6", ".so.5"];
const PACKAGE_FOLDERS: [&str; 2] = ["_rocm_sdk_core/lib", "torch/lib"];

pub(crate) fn loaded_file(library: &str) -> Option<PathBuf> {
    let start = format!("{library}.so");
    let is_it = |name: &std::ffi::OsStr| name.to_string_lossy().starts_with(&start);
    loaded_files().into_iter().find(|it| it.file_name().is_some_and(is_it))
}

/// The error says why a file that exists did not load, if there is one.
pub(crate) fn open(library: &str) -> Result<&'static Library, String> {
    let names = SUFFIXES.map(|suffix| format!("{library}{suffix}"));
    let mut loaded = loaded_file(library).into_iter().chain(names.iter().map(PathBuf::from));
    if let Some(found) = loaded.find_map(|it| load(it, libc::RTLD_NOLOAD)) {
        return Ok(found);
    }
    let mut cause = None;
    for file in folders().iter().flat_map(|folder| names.iter().map(|it| folder.join(it))) {
        match try_load(&file, 0) {
            Ok(found) => return Ok(found),
            Err(error) if file.is_absolute() && file.exists() => _ = cause.get_or_insert(error),
            Err(_) => {}
        }
    }
    Err(cause.unwrap_or_else(|| format!("there is no {library}.so")))
}

/// The empty one stands for the loader's path.
fn folders() -> Vec<PathBuf> {
    let beside_runtime = loaded_file(RUNTIME).and_then(|it| it.parent().map(PathBuf::from));
    let packages = site_folders().into_iter().flat_map(|it| PACKAGE_FOLDERS.map(|at| it.join(at)));
    let root = install_root("ROCM_PATH", "/opt/rocm").join("lib");
    let system = match std::env::var_os("ROCM_PATH").is_some_and(|it| !it.is_empty()) {
        true => [root, PathBuf::new()],
        false => [PathBuf::new(), root],
    };
    beside_runtime.into_iter().chain(packages.filter(|it| it.is_dir())).chain(system).collect()
}
