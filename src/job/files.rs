//! Finds a job's files, and tells their formats apart by how they start.

use super::nccl_log::NcclLog;
use super::{Job, profile};
use crate::counts::read_within_limit;
use crate::{Error, Result};
use flate2::bufread::MultiGzDecoder;
use msccl_record::Record;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Enough to hold all that a trace has before its events.
const OPENING_BYTES: u64 = 1 << 20;

const FORMATS: &str = "a record from MSCCL_RECORD, a PyTorch profiler trace, or a log from \
    NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=INIT,COLL";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Format {
    Record,
    Profile,
    Log,
}

pub(super) fn read_all(job: &mut Job, paths: &[&Path]) -> Result<()> {
    let (mut log, mut formats, mut seen) = (NcclLog::default(), BTreeSet::new(), BTreeSet::new());
    for &path in paths {
        let is_folder = path.is_dir();
        let files = if is_folder { files_in(path)? } else { vec![path.to_owned()] };
        let mut skipped = Vec::new();
        for file in &files {
            if !seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
                continue;
            }
            match read(job, &mut log, file)? {
                Some(format) => {
                    formats.insert(format);
                    job.files.push(file.display().to_string());
                }
                None => skipped.push(format!("`{}`", file.display())),
            }
        }
        if skipped.len() == files.len() {
            let verb = if is_folder { "holds nothing that is" } else { "is not" };
            return Err(Error::Usage(format!("`{}` {verb} {FORMATS}", path.display())));
        } else if !skipped.is_empty() {
            let names = msccl_topology::abridge(skipped, ", ");
            job.notes.push(format!("skipped what is no record, trace or log of calls: {names}"));
        }
    }
    if formats.len() > 1 {
        return Err(Error::Usage(
            "records, traces and logs would count the same calls twice; give one kind of file"
                .into(),
        ));
    }
    log.add_to(job);
    Ok(())
}

/// Hidden files are the drafts of a job that was killed, or what an archiver has left.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folder.read_dir().and_then(|it| it.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = entries.map_err(|cause| unreadable(folder, cause))?;
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|it| it.as_encoded_bytes()[0] == b'.');
    files.retain(|path| path.is_file() && !is_hidden(path));
    files.sort();
    Ok(files)
}

fn unreadable(path: &Path, cause: io::Error) -> Error {
    Error::Unreadable { path: path.display().to_string(), cause }
}

/// `None` if the file has none of the formats.
fn read(job: &mut Job, log: &mut NcclLog, path: &Path) -> Result<Option<Format>> {
    let failed = |cause| unreadable(path, cause);
    let invalid = |problem| Error::Usage(format!("`{}`: {problem}", path.display()));
    let (mut rest, mut opening) = (open_text(path).map_err(failed)?, Vec::new());
    rest.by_ref().take(OPENING_BYTES).read_to_end(&mut opening).map_err(failed)?;
    let start = String::from_utf8_lossy(&opening).into_owned();
    let has =
        |word: &str| start.trim_start().starts_with('{') && start.contains(&format!("\"{word}\""));
    let text = BufReader::new(Cursor::new(opening).chain(rest));
    if has(msccl_record::FORMAT) {
        let text = read_within_limit(text).map_err(failed)?;
        let record = Record::parse(&String::from_utf8_lossy(&text)).map_err(invalid)?;
        job.add_record(record).map_err(invalid).map(|()| Some(Format::Record))
    } else if has("traceEvents") {
        profile::read(job, text).map_err(invalid).map(|()| Some(Format::Profile))
    } else {
        Ok(log.read(text).map_err(failed)?.then_some(Format::Log))
    }
}

/// As UTF-8 without a byte order mark. Traces and logs may have gigabytes, and so are streamed.
fn open_text(path: &Path) -> io::Result<Box<dyn BufRead>> {
    let mut source: Box<dyn BufRead> = Box::new(BufReader::new(File::open(path)?));
    if source.fill_buf()?.starts_with(&GZIP_MAGIC) {
        source = Box::new(BufReader::new(MultiGzDecoder::new(source)));
    }
    match encoding_rs::Encoding::for_bom(source.fill_buf()?) {
        Some((encoding, length)) if encoding == encoding_rs::UTF_8 => source.consume(length),
        Some((encoding, _)) => {
            let text = encoding.decode(&read_within_limit(source)?).0.into_owned();
            return Ok(Box::new(Cursor::new(text)));
        }
        None => {}
    }
    Ok(source)
}
