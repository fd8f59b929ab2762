//! A meeting of threads, which needs no socket.

use super::Meeting;
use crate::{Error, Result};
use msccl_base::lock;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

#[derive(Default)]
struct Table {
    round: u64,
    given: Vec<Option<Vec<u8>>>,
    last: Arc<Vec<Vec<u8>>>,
    gone: Option<usize>,
}

pub struct ThreadMeeting {
    table: Arc<(Mutex<Table>, Condvar)>,
    rank: usize,
    timeout: Duration,
}

impl ThreadMeeting {
    pub fn seats(ranks: usize, timeout: Duration) -> Vec<ThreadMeeting> {
        let table = Table { given: vec![None; ranks], ..Table::default() };
        let table = Arc::new((Mutex::new(table), Condvar::new()));
        (0..ranks).map(|rank| ThreadMeeting { table: Arc::clone(&table), rank, timeout }).collect()
    }
}

impl Meeting for ThreadMeeting {
    fn all_gather(&mut self, record: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let (table, changed) = &*self.table;
        let mut table = lock(table);
        let round = table.round;
        table.given[self.rank] = Some(record);
        if table.given.iter().all(Option::is_some) {
            table.last = Arc::new(table.given.iter_mut().filter_map(Option::take).collect());
            table.round += 1;
            changed.notify_all();
        }
        let pending = |table: &mut Table| table.round == round && table.gone.is_none();
        let waited = changed.wait_timeout_while(table, self.timeout, pending);
        let (table, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if table.round == round {
            let absent = table.gone.or(table.given.iter().position(Option::is_none));
            return Err(Error::remote(format!("rank {} did not come", absent.unwrap_or(0))));
        }
        let records = Arc::clone(&table.last);
        drop(table);
        Ok(records.to_vec())
    }
}

impl Drop for ThreadMeeting {
    fn drop(&mut self) {
        lock(&self.table.0).gone.get_or_insert(self.rank);
        self.table.1.notify_all();
    }
}
