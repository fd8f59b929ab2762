//! One-sided writes from a worker's registered memory to another's.
//!
//! UCX orders a put with nothing else. So a flush of the endpoint follows each, and ends when the peer's NIC has
//! taken the bytes. Only then does the worker send the header that announces them, through the same NIC.

use super::api::*;
use crate::{Address, Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

/// Numbered as in UCX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryType {
    Host = 0,
    Cuda = 1,
}

/// What a peer needs to write to a worker's registered memory.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RemoteMemory {
    start: Address,
    packed_key: Vec<u8>,
}

/// A put whose header has yet to be sent.
pub(super) struct Put {
    pub connection: usize,
    pub header: Vec<u8>,
    /// The write and the flush, as far as they go on.
    requests: Vec<Handle>,
    /// The first failure of either.
    pub status: Status,
}

impl Put {
    fn follow(&mut self, request: Handle, status: Status) {
        match status {
            Status::IN_PROGRESS => self.requests.push(request),
            _ if self.status == Status::OK => self.status = status,
            _ => {}
        }
    }
}

pub(super) struct Puts {
    api: &'static Api,
    context: Handle,
    registration: Handle,
    memory_type: MemoryType,
    pub own: RemoteMemory,
    /// By connection: the start of the peer's memory, and its key.
    targets: BTreeMap<usize, (Address, Handle)>,
    pub pending: Vec<Put>,
}

/// Fails unless the context's transports know this type of memory.
///
/// # Safety
/// The context is live.
pub(super) unsafe fn check_support(api: &Api, context: Handle, wanted: MemoryType) -> Result<()> {
    let mut found =
        ContextAttributes { mask: ContextAttributes::MEMORY_TYPES, ..ContextAttributes::default() };
    // SAFETY: as the caller promises.
    api.check(unsafe { (api.ucp_context_query)(context, &mut found) }, "list its types of memory")?;
    match found.memory_types >> wanted as u32 & 1 {
        0 => Err(Error::new(ErrorKind::System, "UCX lacks its CUDA module (ucx-cuda on Red Hat)")),
        _ => Ok(()),
    }
}

impl Puts {
    /// # Safety
    /// The context and the memory outlive the result.
    pub unsafe fn register(
        api: &'static Api,
        context: Handle,
        (memory, memory_type): (Range<Address>, MemoryType),
    ) -> Result<Puts> {
        let params = MapParams {
            mask: MapParams::RANGE_AND_MEMORY_TYPE,
            address: memory.start,
            bytes: memory.end - memory.start,
            memory_type: memory_type as _,
            ..MapParams::default()
        };
        let (mut registration, mut key, mut key_bytes) = (0, std::ptr::null_mut(), 0);
        // SAFETY: as the caller promises.
        let status = unsafe { (api.ucp_mem_map)(context, &params, &mut registration) };
        api.check(status, "register the GPU's memory")?;
        let own = RemoteMemory { start: memory.start, packed_key: Vec::new() };
        let (targets, pending) = Default::default();
        let mut it = Puts { api, context, registration, memory_type, own, targets, pending };
        // SAFETY: the key is copied before it is released.
        unsafe {
            let status = (api.ucp_rkey_pack)(context, registration, &mut key, &mut key_bytes);
            api.check(status, "make a key to the GPU's memory")?;
            it.own.packed_key = std::slice::from_raw_parts(key, key_bytes).to_vec();
            (api.ucp_rkey_buffer_release)(key);
        }
        Ok(it)
    }

    /// Lets a connection's puts write to its peer's memory.
    ///
    /// # Safety
    /// The endpoint is live, and `theirs` is what its peer's worker gave.
    pub unsafe fn aim(
        &mut self,
        (connection, endpoint): (usize, Handle),
        theirs: &RemoteMemory,
    ) -> Status {
        let Entry::Vacant(place) = self.targets.entry(connection) else { return Status::OK };
        let (unpack, mut key) = (self.api.ucp_ep_rkey_unpack, 0);
        // SAFETY: as the caller promises.
        let status = unsafe { unpack(endpoint, theirs.packed_key.as_ptr(), &mut key) };
        if status == Status::OK {
            place.insert((theirs.start, key));
        }
        status
    }

    /// Writes `body` to this `offset` of the peer's memory.
    ///
    /// # Safety
    /// The endpoint is live, and is that of the connection. Both ranges lie in registered memory.
    pub unsafe fn start(
        &mut self,
        (connection, endpoint): (usize, Handle),
        header: Vec<u8>,
        (body, offset): (Range<Address>, u64),
    ) {
        let mut put = Put { connection, header, requests: Vec::new(), status: Status::OK };
        // With the registration named, UCX need not ask the GPU's driver what the memory is.
        let params = RequestParams {
            mask: RequestParams::MEMORY_TYPE | RequestParams::REGISTRATION,
            memory_type: self.memory_type as _,
            registration: self.registration,
            ..RequestParams::default()
        };
        let (from, bytes) = (body.start as *const u8, (body.end - body.start) as usize);
        match self.targets.get(&connection) {
            // SAFETY: as the caller promises.
            Some(&(start, key)) => unsafe {
                let write =
                    (self.api.ucp_put_nbx)(endpoint, from, bytes, start + offset, key, &params);
                put.follow(write, Status::of_operation(write));
                let flush = (self.api.ucp_ep_flush_nbx)(endpoint, &RequestParams::default());
                put.follow(flush, Status::of_operation(flush));
            },
            None => put.status = Status::CANCELLED,
        }
        self.pending.push(put);
    }

    /// Takes those that have landed, or have failed.
    pub fn take_ended(&mut self) -> Vec<Put> {
        for put in &mut self.pending {
            for request in std::mem::take(&mut put.requests) {
                // SAFETY: a put keeps only live requests.
                put.follow(request, unsafe { self.api.finish(request) });
            }
        }
        self.pending.extract_if(.., |it| it.requests.is_empty()).collect()
    }

    /// Comes before a connection's endpoint is closed, as UCX asks. A put that is still under way needs the key
    /// for longer, which is then destroyed with the rest.
    pub fn forget(&mut self, connection: usize) {
        if self.pending.iter().all(|it| it.connection != connection)
            && let Some((_, key)) = self.targets.remove(&connection)
        {
            // SAFETY: the key is live, and no put uses it.
            unsafe { (self.api.ucp_rkey_destroy)(key) }
        }
    }
}

/// The worker is not polled afterwards, but it and its context still exist.
impl Drop for Puts {
    fn drop(&mut self) {
        let requests = self.pending.iter().flat_map(|it| &it.requests);
        // SAFETY: each handle is live, and is ended once.
        unsafe {
            requests.for_each(|&it| (self.api.ucp_request_free)(it));
            self.targets.values().for_each(|it| (self.api.ucp_rkey_destroy)(it.1));
            (self.api.ucp_mem_unmap)(self.context, self.registration);
        }
    }
}
