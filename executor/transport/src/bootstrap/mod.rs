//! How ranks find each other and swap small records. No data of a collective passes here.

mod job;
mod joining;
mod listener;
mod mailbox;
mod meeting;
mod rendezvous;
mod request;
mod session;
mod socket;
mod unique_id;
mod waiting;

pub use job::Job;
pub use joining::Joining;
pub use meeting::Bootstrap;
pub use msccl_base::wait::Interrupt;
pub use unique_id::{UniqueId, id_at};

use crate::{Error, ErrorKind, Result};
use mailbox::Content;
use request::Key;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// The name of the rendezvous or mailbox that has this key. Callers send it in place of the key.
fn digest(key: &Key) -> Key {
    Sha256::digest(key).into()
}

/// `None` if there are no such ranks.
fn name_missing(mut ranks: impl Iterator<Item = usize>) -> Option<String> {
    let first = ranks.next()?;
    Some(match ranks.count() {
        0 => format!("rank {first}"),
        more => format!("rank {first} and {more} more"),
    })
}

/// Gathers what each rank has made. If any has failed, all fail, with that rank's reason.
pub fn share<T>(bootstrap: &mut Bootstrap, outcome: Result<T>) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned,
{
    let record = serde_json::to_vec(&outcome.as_ref().map_err(Error::to_string));
    let content = if outcome.is_ok() { Content::Record } else { Content::RecordOfFailure };
    let records = bootstrap.all_gather(content(record.map_err(Error::usage)?));
    outcome.map_err(|own| match &records {
        // A peer's memory cannot be mapped once the peer is dead, and only the meeting names it.
        Err(lost) if own.kind() == ErrorKind::System => {
            Error::new(lost.kind(), format!("{lost}; this rank had failed too: {own}"))
        }
        _ => own,
    })?;
    let read = |(rank, record): (usize, &Vec<u8>)| match serde_json::from_slice(record) {
        Ok(Ok::<T, String>(value)) => Ok(value),
        Ok(Err(reason)) => Err(Error::remote(format!("rank {rank} failed: {reason}"))),
        Err(_) => Err(Error::new(
            ErrorKind::InvalidUsage,
            format!(
                "rank {rank} made another call than this rank, or runs another version of msccl"
            ),
        )),
    };
    records?.iter().enumerate().map(read).collect()
}

/// As [`share`], for a step that also makes something for the rank to keep.
pub fn share_part<K, T>(bootstrap: &mut Bootstrap, outcome: Result<(K, T)>) -> Result<(K, Vec<T>)>
where
    T: Serialize + DeserializeOwned,
{
    let (kept, shared) = match outcome {
        Ok((kept, shared)) => (Ok(kept), Ok(shared)),
        Err(error) => (Err(error.clone()), Err(error)),
    };
    let all = share(bootstrap, shared)?;
    Ok((kept?, all))
}
