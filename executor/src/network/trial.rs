//! Tries puts between GPUs at start-up.
//!
//! UCX registers a GPU's memory without complaint even if no NIC can reach it, and a host's PCIe settings can lose
//! what a NIC writes there. So each rank puts a few words to its neighbours in the tree, on each of its rails, and
//! reads theirs back through the driver. Those connections are needed anyway, and they join all hosts.

use super::GpuSlots;
use super::links::Links;
use super::messages::{Item, Place, Region};
use crate::{Error, Result};
use msccl_base::wait::Wait;
use msccl_devices::Driver;
use msccl_wiring::tree_peers;
use std::time::{Duration, Instant};

/// As many as a rank can have rails.
const WORDS: u64 = 32;
const WORD_BYTES: u64 = size_of::<u64>() as u64;

/// They differ between communicators, so that what an earlier one has left in the memory cannot pass.
fn words_of(rank: usize, nonce: u64) -> [u64; WORDS as usize] {
    std::array::from_fn(|at| nonce ^ (rank as u64) << 32 ^ at as u64)
}

pub(super) fn run(
    links: &mut Links,
    (driver, slots): (&dyn Driver, GpuSlots),
    nonce: u64,
) -> Result<()> {
    let rank = links.rank;
    let neighbours: Vec<_> = tree_peers(rank, links.ranks()).filter(|&it| it != rank).collect();
    let offset_of = |sender: usize| slots.first_slot + sender as u64 * WORDS * WORD_BYTES;
    let own = slots.outbox() + offset_of(rank);
    // SAFETY: the slots of one half have room for the words of all ranks, and no kernel uses them yet.
    let written = unsafe { driver.write(own, bytemuck::bytes_of(&words_of(rank, nonce))) };
    let rails = WORDS.min(links.channel.sending_rails() as u64);
    for &peer in &neighbours {
        for rail in 0..rails {
            let [start, end] = [rail, rail + 1].map(|it| it * WORDS / rails * WORD_BYTES);
            let place = Place { region: Region::GpuInbox, offset: offset_of(rank) + start };
            // SAFETY: as above.
            unsafe { links.send(peer, own + start..own + end, place) };
        }
        links.tell(peer, Item::EndOfTrial);
    }
    await_neighbours(links).and(written)?;
    for peer in neighbours {
        let mut found = [0u64; WORDS as usize];
        // SAFETY: as above.
        unsafe {
            driver.read(slots.inbox() + offset_of(peer), bytemuck::bytes_of_mut(&mut found))
        }?;
        if found != words_of(peer, nonce) {
            return Err(Error::device(format!(
                "what rank {peer} wrote has not reached its GPU; check the host's IOMMU and PCIe ACS settings"
            )));
        }
    }
    Ok(())
}

/// It goes on after a failure, since a neighbour cannot connect to a rank that has stopped polling.
fn await_neighbours(links: &mut Links) -> Result<()> {
    // The links report a connection that is never made at their own limit, and that is the better message.
    let (wait, limit) = (Wait::start(), links.connecting_limit * 5 / 4);
    let (start, mut told) = (Instant::now(), Vec::new());
    loop {
        let has_news = links.progress();
        if let Some(error) = links.trouble(0) {
            for peer in links.with_gaps().filter(|it| !told.contains(it)).collect::<Vec<_>>() {
                links.tell(peer, Item::Failure(&error.to_string()));
                told.push(peer);
            }
            links.flush();
        }
        let is_over = links.have_ended_trial() && links.unsent().is_none();
        if is_over || start.elapsed() > limit {
            let late =
                || (!is_over).then(|| Error::remote(format!("a put has not landed in {limit:?}")));
            return links.trouble(0).or_else(late).map_or(Ok(()), Err);
        }
        wait.check_abort()?;
        if !has_news {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
