//! How ranks find each other and swap small records. No data of a collective passes here.

mod frame;
mod hub;
mod job;
mod threads;
mod unique_id;

pub use job::Job;
pub use threads::ThreadMeeting;
pub use unique_id::UniqueId;

use crate::{Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// One rank's seat at a meeting of all ranks.
pub trait Meeting: Send {
    /// Gives every rank's record, in rank order, once all have given theirs.
    fn all_gather(&mut self, record: Vec<u8>) -> Result<Vec<Vec<u8>>>;
}

/// Gathers what each rank has made. If any has failed, all fail, with that rank's reason.
pub fn share<T>(meeting: &mut dyn Meeting, outcome: Result<T>) -> Result<Vec<T>>
where
    T: Serialize + DeserializeOwned,
{
    let record = serde_json::to_vec(&outcome.as_ref().map_err(Error::to_string));
    let records = meeting.all_gather(record.map_err(Error::usage)?);
    outcome?;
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
pub fn share_part<K, T>(meeting: &mut dyn Meeting, outcome: Result<(K, T)>) -> Result<(K, Vec<T>)>
where
    T: Serialize + DeserializeOwned,
{
    let (kept, shared) = match outcome {
        Ok((kept, shared)) => (Ok(kept), Ok(shared)),
        Err(error) => (Err(error.clone()), Err(error)),
    };
    let all = share(meeting, shared)?;
    Ok((kept?, all))
}

/// Takes `rank`'s seat at the meeting that `id` names.
pub fn attend(
    id: &UniqueId,
    rank: usize,
    ranks: usize,
    timeout: std::time::Duration,
) -> Result<impl Meeting + use<>> {
    id.attend(rank, ranks, timeout)
}
