//! The list of schedules that MSCCL_CONFIG names.

use msccl_compiler::{Protocol, SizeRange};
use quick_xml::events::{BytesStart, Event};
use std::path::Path;

/// One `load` element. Its range replaces the file's own.
pub(super) struct Entry {
    pub path: String,
    pub protocol: Option<Protocol>,
    pub sizes: SizeRange,
}

pub(super) fn read(path: &str) -> Result<Vec<Entry>, String> {
    let text = super::read_text(path)?;
    let mut reader = quick_xml::Reader::from_str(&text);
    let (mut entries, mut has_root, mut open) = (Vec::new(), false, 0);
    loop {
        let start = reader.buffer_position() as usize;
        let placed = |problem: String| {
            let line = 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
            format!("{path}:{line}: {problem}")
        };
        let event = reader.read_event().map_err(|cause| placed(cause.to_string()))?;
        open += i32::from(matches!(event, Event::Start(_)));
        match event {
            Event::Start(tag) | Event::Empty(tag) => match (tag.name().as_ref(), has_root) {
                (b"msccl_algos", false) => has_root = true,
                (b"load", true) => entries.push(entry(&tag, path).map_err(placed)?),
                (other, _) => {
                    let wanted = if has_root { "load" } else { "msccl_algos" };
                    let found = String::from_utf8_lossy(other);
                    return Err(placed(format!("expected <{wanted}>, found <{found}>")));
                }
            },
            Event::End(_) => open -= 1,
            Event::Eof if has_root && open == 0 => return Ok(entries),
            Event::Eof => return Err(placed("expected a whole <msccl_algos> element".into())),
            _ => {}
        }
    }
}

fn entry(tag: &BytesStart<'_>, config: &str) -> Result<Entry, String> {
    let (mut path, mut protocol, mut sizes) = (None, None, SizeRange::default());
    for attribute in tag.attributes() {
        let attribute = attribute.map_err(|cause| cause.to_string())?;
        let value = attribute.unescape_value().map_err(|cause| cause.to_string())?;
        let bytes = || value.trim().parse().map_err(|_| format!("`{value}` is not a byte count"));
        // MSCCL reads `minbytes`, and its own tools write `minBytes`.
        match String::from_utf8_lossy(attribute.key.as_ref()).to_ascii_lowercase().as_str() {
            "path" => path = Some(locate(&value, config)),
            "proto" => protocol = Some(value.trim().parse()?),
            "minbytes" => sizes.min = bytes()?,
            "maxbytes" if value.trim() == "-1" => sizes.max = None,
            "maxbytes" => sizes.max = Some(bytes()?),
            other => {
                return Err(format!(
                    "`{other}` is not an attribute of <load>; it has path, proto, minbytes, maxbytes"
                ));
            }
        }
    }
    if let Some(end) = sizes.max {
        if end <= sizes.min {
            return Err("maxbytes must be above minbytes, or -1 for no limit".into());
        }
        // Here the upper end does not count.
        sizes.max = Some(end - 1);
    }
    Ok(Entry { path: path.ok_or("<load> needs a `path`")?, protocol, sizes })
}

/// MSCCL takes a relative path from the working directory. Failing that, it lies beside the list.
fn locate(path: &str, config: &str) -> String {
    let beside = Path::new(config).with_file_name("").join(path);
    if Path::new(path).exists() || !beside.exists() {
        path.to_owned()
    } else {
        beside.display().to_string()
    }
}
