//! Finds pip's packages, in which both makers ship their libraries, by the layout of Python's
//! installations. Asking Python would start a process from within the application.

use super::rtc::file_of;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

/// The folders that may hold packages, the nearest to this process first.
pub(super) fn site_folders() -> Vec<PathBuf> {
    let installed: Vec<_> = prefixes().iter().flat_map(|it| package_folders(it)).collect();
    own_folder().into_iter().chain(paths_in("PYTHONPATH")).chain(installed).collect()
}

/// The folders of the package `nvidia` that exist, in the same order.
pub(super) fn nvidia_packages() -> Vec<PathBuf> {
    let mut packages = Vec::new();
    for package in site_folders().iter().map(|it| it.join("nvidia")).chain(loaded_package()) {
        if package.is_dir() && !packages.contains(&package) {
            packages.push(package);
        }
    }
    packages
}

/// Where the wheel that holds this code is installed. Its Python may not be on the path.
fn own_folder() -> Option<PathBuf> {
    let file = file_of(own_folder as *const c_void)?;
    Some(file.parent().filter(|it| it.ends_with("pymsccl"))?.parent()?.into())
}

/// The package from which the process has loaded another library, as PyTorch does.
fn loaded_package() -> Option<PathBuf> {
    let files = loaded_files();
    // Each library lies in `nvidia/COMPONENT/lib`.
    let mut packages = files.iter().filter_map(|it| it.ancestors().nth(3));
    packages.find(|it| it.ends_with("nvidia")).map(Into::into)
}

pub(super) fn loaded_files() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    maps.lines().filter_map(|line| Some(line[line.find('/')?..].into())).collect()
}

/// Relative entries are left out, so that no library is loaded from the working directory.
fn paths_in(variable: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(variable).unwrap_or_default();
    std::env::split_paths(&list).filter(|it| it.is_absolute()).collect()
}

/// The prefixes under which the first `python3` on the path has packages.
fn prefixes() -> Vec<PathBuf> {
    let mut pythons = paths_in("PATH").into_iter().map(|it| it.join("python3"));
    let Some(python) = pythons.find(|it| it.is_file()) else { return Vec::new() };
    let prefix_of = |python: &Path| python.ancestors().nth(2).map(PathBuf::from);
    let mut prefixes = Vec::from_iter(prefix_of(&python));
    // pyenv puts scripts on the path, and keeps the interpreters beside their folder.
    if let Some(shims) = python.parent().filter(|it| it.ends_with("shims")) {
        prefixes.extend(entries(&shims.with_file_name("versions"), ""));
    }
    prefixes.extend(paths_in("PYTHONUSERBASE"));
    prefixes.extend(paths_in("HOME").iter().map(|it| it.join(".local")));
    // A virtual environment links to its base. Debian's pip installs under `local` in that.
    let base = python.canonicalize().ok().and_then(|it| prefix_of(&it));
    prefixes.extend(base.into_iter().flat_map(|it| [it.join("local"), it]));
    prefixes
}

fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let releases = ["lib", "lib64"].into_iter().flat_map(|it| entries(&prefix.join(it), "python3"));
    releases.flat_map(|it| ["site-packages", "dist-packages"].map(|name| it.join(name))).collect()
}

/// In order of name, so that all ranks of a host choose alike.
fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let named = all.filter(|it| it.file_name().to_string_lossy().starts_with(start));
    let mut paths: Vec<_> = named.map(|it| it.path()).collect();
    paths.sort();
    paths
}
