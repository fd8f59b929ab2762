//! A process's settings: its environment, and behind that the files in which sites keep NCCL's.
//!
//! NCCL copies those files into the environment. That is not safe beside other threads, so here they
//! are only looked up, and other libraries do not see them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

const SITE_FILE: &str = "/etc/nccl.conf";

#[derive(Default)]
struct Files {
    values: BTreeMap<String, String>,
    problems: Vec<String>,
}

static FILES: LazyLock<Files> = LazyLock::new(|| {
    let mut files = Files::default();
    let named = std::env::var_os("NCCL_CONF_FILE").filter(|it| !it.is_empty()).map(PathBuf::from);
    let usual = std::env::home_dir().filter(|_| named.is_none()).map(|it| it.join(".nccl.conf"));
    for path in [&named, &usual, &Some(SITE_FILE.into())].into_iter().flatten() {
        match std::fs::read(path) {
            Ok(bytes) => files.add(path, &encoding_rs::UTF_8.decode(&bytes).0),
            Err(cause) if cause.kind() == NotFound && named.as_ref() != Some(path) => {}
            Err(cause) => files.problems.push(format!("cannot read {}: {cause}", path.display())),
        }
    }
    files
});

impl Files {
    /// As in NCCL, the first value of a name counts.
    fn add(&mut self, path: &Path, text: &str) {
        let lines = (1..).zip(text.lines().map(str::trim));
        for (number, line) in lines.filter(|it| !it.1.is_empty() && !it.1.starts_with('#')) {
            let setting = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
            match setting.filter(|it| !it.0.contains(char::is_whitespace)) {
                Some((name, value)) => _ = self.values.entry(name.into()).or_insert(value.into()),
                None => self.problems.push(format!(
                    "{}:{number}: the line is not NAME=VALUE, and is passed over",
                    path.display()
                )),
            }
        }
    }
}

fn text(value: OsString) -> String {
    value.to_string_lossy().into_owned()
}

/// `None` if it is unset or empty. An empty value in the environment also hides that of a file.
pub fn get(name: &str) -> Option<String> {
    let value = std::env::var_os(name).map(text).or_else(|| FILES.values.get(name).cloned());
    value.filter(|it| !it.trim().is_empty())
}

/// Reads the value of a variable that is 0 or 1. An empty one gives `None`.
pub fn switch(value: &str) -> Result<Option<bool>, String> {
    match value.trim() {
        "" => Ok(None),
        "0" => Ok(Some(false)),
        "1" => Ok(Some(true)),
        other => Err(format!("`{other}` is not valid; the values are 0, 1")),
    }
}

/// Empty values are among them, since one such as that of CUDA_VISIBLE_DEVICES has a meaning.
pub fn all() -> BTreeMap<String, String> {
    let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    FILES.values.clone().into_iter().chain(environment).collect()
}

/// What is wrong with the files. As in NCCL, none of it stops a job.
pub fn problems() -> &'static [String] {
    &FILES.problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_counts_and_other_lines_are_named() {
        let mut files = Files::default();
        let own = "# mine\r\n\r\nNCCL_SOCKET_IFNAME==eth1\r\n NCCL_DEBUG = INFO \r\nexport NCCL_ALGO=Ring";
        files.add(Path::new("own"), own);
        files.add(Path::new("site"), "NCCL_DEBUG=WARN\nNCCL_IB_TC=106\nNCCL_PROTO\n");
        let values: Vec<_> = files.values.iter().map(|it| format!("{} {}", it.0, it.1)).collect();
        assert_eq!(values, ["NCCL_DEBUG INFO", "NCCL_IB_TC 106", "NCCL_SOCKET_IFNAME =eth1"]);
        let places: Vec<_> = files.problems.iter().filter_map(|it| it.split(": ").next()).collect();
        assert_eq!(places, ["own:5", "site:3"]);
    }
}
