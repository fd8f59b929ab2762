//! What a rank and the hub say to each other: a hello, then frames.

use bytemuck::{Pod, Zeroable};
use std::io::{self, Read, Write};

pub(super) type Secret = [u8; 32];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Hello {
    pub secret: Secret,
    pub rank: u32,
    pub ranks: u32,
    pub timeout_ms: u64,
}

const LONGEST: u32 = 16 << 20;
/// In a frame's length: it holds the reason why the meeting is over.
const FAILURE: u32 = 1 << 31;

pub(super) fn push(out: &mut Vec<u8>, frame: Result<&[u8], &str>) {
    let (mark, body) = frame.map_or_else(|reason| (FAILURE, reason.as_bytes()), |body| (0, body));
    out.extend((body.len() as u32 | mark).to_le_bytes());
    out.extend(body);
}

pub(super) fn write(mut to: impl Write, frame: Result<&[u8], &str>) -> io::Result<()> {
    let mut bytes = Vec::new();
    push(&mut bytes, frame);
    to.write_all(&bytes)
}

pub(super) fn read(mut from: impl Read) -> io::Result<Result<Vec<u8>, String>> {
    let mut header = [0; 4];
    from.read_exact(&mut header)?;
    let header = u32::from_le_bytes(header);
    if header & !FAILURE > LONGEST {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; (header & !FAILURE) as usize];
    from.read_exact(&mut body)?;
    Ok(if header & FAILURE == 0 {
        Ok(body)
    } else {
        Err(String::from_utf8_lossy(&body).into_owned())
    })
}
