//! Reads the small text files that settings and options name.

use std::io::Read;

pub fn read_text(path: &str) -> Result<String, String> {
    read_text_within(path, 1 << 24)
}

/// As [`read_text`], for a file of up to `limit` bytes.
pub fn read_text_within(path: &str, limit: u64) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("cannot read `{path}`: {cause}"))?;
    if bytes.len() as u64 > limit {
        return Err(format!("`{path}` is past the limit of {limit} bytes"));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
