//! Chooses among the copies of NVRTC that a machine has.
//!
//! Several are common: the toolkit's, and one in each Python environment. A driver loads only the
//! cubins of its own or an earlier major release of CUDA, and each release knows only some GPUs:
//! CUDA 13 has dropped `sm_70`, and `sm_100` came with 12.8.

use super::python::nvidia_packages;
use super::rtc::{Rtc, install_root, load};
use crate::{Error, Result};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

/// The major releases that compile the kernel, the preferred one first.
const RELEASES: [u32; 2] = [13, 12];
/// Where those lie within pip's package `nvidia`.
const PACKAGE_FOLDERS: [&str; 2] = ["cu13/lib", "cuda_nvrtc/lib"];

/// The first NVRTC that knows `sm_{capability}` and whose cubins `driver`, a release of CUDA, loads.
pub(super) fn find(capability: u32, driver: Option<(u32, u32)>) -> Result<&'static Rtc> {
    // A process keeps its choice, whatever libraries it loads later.
    type Chosen = BTreeMap<(u32, Option<(u32, u32)>), &'static Rtc>;
    static CHOSEN: PerProcess<Mutex<Chosen>> = PerProcess::new();
    let mut chosen = lock(CHOSEN.get());
    if let Some(rtc) = chosen.get(&(capability, driver)) {
        return Ok(rtc);
    }
    let mut unfit = Vec::new();
    for rtc in copies(driver.map_or(u32::MAX, |it| it.0)) {
        let obstacle = match driver {
            _ if !rtc.capabilities.contains(&capability) => "does not know that GPU".to_owned(),
            Some((major, minor)) if !rtc.is_older_than((major + 1, 0)) => {
                format!("is too new for the driver, which is that of CUDA {major}.{minor}")
            }
            _ => return Ok(chosen.entry((capability, driver)).or_insert(Box::leak(Box::new(rtc)))),
        };
        let line = format!("{} at `{}` {obstacle}", rtc.name, rtc.file.display());
        if !unfit.contains(&line) {
            unfit.push(line);
        }
    }
    let needs_12 = capability < 75 || driver.is_some_and(|it| it.0 < 13);
    let (toolkit, suffix) =
        if needs_12 { ("the toolkit of CUDA 12", "-cu12") } else { ("the CUDA toolkit", "") };
    let found =
        if unfit.is_empty() { String::new() } else { format!(": {}", unfit.join(", and ")) };
    Err(Error::device(format!(
        "cannot find NVRTC (libnvrtc.so) for sm_{capability}{found}; install {toolkit}, or `pip \
         install nvidia-cuda-nvrtc{suffix}`"
    )))
}

/// Loads each copy only when those before it have been passed over. One that the process has loaded
/// comes first, since it matches the application's runtime; then the loader's path, and the folders.
fn copies(newest_release: u32) -> impl Iterator<Item = Rtc> {
    let toolkit = install_root("CUDA_HOME", "/usr/local/cuda").join("lib64");
    let packages =
        nvidia_packages().into_iter().flat_map(|it| PACKAGE_FOLDERS.map(|at| it.join(at)));
    let folders = [PathBuf::new(), toolkit].into_iter().chain(packages).map(|it| (it, 0));
    let places: Vec<_> = [(PathBuf::new(), libc::RTLD_NOLOAD)].into_iter().chain(folders).collect();
    let names = |fit: bool| -> Vec<_> {
        let releases = RELEASES.into_iter().filter(|&it| (it <= newest_release) == fit);
        releases.map(|it| format!("libnvrtc.so.{it}")).collect()
    };
    // The bare name may be a later release, but also the toolkit's stub. Releases that are too new are
    // sought only for the error to name them.
    let mut files = Vec::new();
    for names in [names(true), vec!["libnvrtc.so".to_owned()], names(false)] {
        for (folder, flags) in &places {
            files.extend(names.iter().map(|name| (folder.join(name), *flags)));
        }
    }
    files.into_iter().filter_map(|(file, flags)| Rtc::nvrtc(load(file, flags)?))
}
