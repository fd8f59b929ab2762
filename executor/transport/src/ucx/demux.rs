//! What UCX's callbacks leave behind, sorted by channel. Every header starts with its channel's id.

use super::api::{Handle, HandlerParams, Status};
use super::landing::copy_body;
use super::{Bell, Event, Landing};
use crate::Address;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

/// A worker never gives one out twice, so a late message finds no channel.
pub(super) type ChannelId = u64;

/// A large body that waits with its sender.
pub(super) struct Offer {
    pub channel: ChannelId,
    pub header: Vec<u8>,
    pub descriptor: Handle,
    pub place: Range<Address>,
}

#[derive(Clone, Copy)]
pub(super) struct Connection {
    /// `None` once it has broken.
    pub endpoint: Option<Handle>,
    pub remote: ChannelId,
}

pub(super) struct Inbox {
    pub landing: Landing,
    pub connections: Vec<Connection>,
    pub events: Vec<Event>,
    pub bell: Arc<Bell>,
    /// Its thread has armed the worker, and may be asleep.
    pub is_armed: bool,
}

impl Inbox {
    pub fn wake(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.bell.ring();
        }
    }
}

#[derive(Default)]
pub(super) struct Demux {
    pub inboxes: BTreeMap<ChannelId, Inbox>,
    pub offers: Vec<Offer>,
    pub failures: Vec<(Handle, Status)>,
}

impl Demux {
    pub fn inbox(&mut self, channel: ChannelId) -> &mut Inbox {
        self.inboxes.get_mut(&channel).expect("a channel is removed only when it is dropped")
    }

    pub fn deliver(&mut self, channel: ChannelId, event: Event) {
        if let Some(inbox) = self.inboxes.get_mut(&channel) {
            inbox.events.push(event);
            inbox.wake();
        }
    }

    /// Tells every channel that uses the endpoint.
    pub fn report_loss(&mut self, endpoint: Handle, reason: &str) {
        for inbox in self.inboxes.values_mut() {
            for index in 0..inbox.connections.len() {
                if inbox.connections[index].endpoint.take_if(|it| *it == endpoint).is_some() {
                    inbox.events.push(Event::Broken(index, reason.into()));
                    inbox.wake();
                }
            }
        }
    }
}

/// # Safety
/// Only UCX calls it, with a demux as its argument.
pub(super) unsafe extern "C" fn on_message(
    demux: *mut c_void,
    header: *const u8,
    header_bytes: usize,
    body: *mut u8,
    bytes: usize,
    attributes: *const u64,
) -> Status {
    if header_bytes < size_of::<ChannelId>() {
        return Status::OK;
    }
    // SAFETY: UCX gives our own argument and a whole message, and whoever added the channel vouches
    // for the landing place.
    unsafe {
        let mut demux = (*demux.cast::<RefCell<Demux>>()).borrow_mut();
        let channel = ChannelId::from_le_bytes(header.cast::<[u8; _]>().read());
        let is_offered = *attributes & HandlerParams::RENDEZVOUS != 0;
        let (header, bytes) = match &std::slice::from_raw_parts(header, header_bytes)
            [size_of::<ChannelId>()..]
        {
            // A long header has come in place of a body.
            [] if bytes > 0 && !is_offered => (std::slice::from_raw_parts(body, bytes).to_vec(), 0),
            rest => (rest.to_vec(), bytes),
        };
        let land = |inbox: &mut Inbox| (inbox.landing)(&header, bytes as u64);
        let Some((place, reader)) = demux.inboxes.get_mut(&channel).and_then(land) else {
            return Status::OK;
        };
        if is_offered {
            let place = place..place + bytes as u64;
            demux.offers.push(Offer { channel, header, descriptor: body as Handle, place });
            return Status::IN_PROGRESS;
        }
        if bytes > 0 {
            copy_body(std::slice::from_raw_parts(body, bytes), place as *mut u8, reader);
        }
        demux.deliver(channel, Event::Arrived(header));
    }
    Status::OK
}

/// # Safety
/// As for [`on_message`].
pub(super) unsafe extern "C" fn on_error(demux: *mut c_void, endpoint: Handle, status: Status) {
    // SAFETY: UCX gives our own argument.
    unsafe { &*demux.cast::<RefCell<Demux>>() }.borrow_mut().failures.push((endpoint, status));
}
