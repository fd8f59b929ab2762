//! A UCX worker, with one endpoint for each other worker, which all of its channels use.

use super::api::*;
use super::demux::{ChannelId, Connection, Demux, Inbox, Offer, on_error, on_message};
use super::puts::{self, Put, Puts, RemoteMemory};
use super::settings::Settings;
use super::{Bell, Event, LONGEST_HEADER_WITH_BODY, Landing, Lanes, MemoryType, descriptors};
use crate::{Address, Error, Result};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

const MESSAGE_ID: u32 = 0;
/// Closing an endpoint at once needs no peer, so only a fault in UCX takes this long.
const CLOSING: Duration = Duration::from_secs(10);
/// How long a worker that closes waits for connections to finish being made.
const CONNECTING: Duration = Duration::from_secs(1);
const STUCK: &str = "another communicator's bytes did not move, so their connection was closed";
const NO_NATIVE_PUT: &str = "no transport can write its GPU's memory directly";

struct Request {
    handle: Handle,
    channel: ChannelId,
    /// UCX may read a send's until it ends.
    header: Vec<u8>,
    has_body: bool,
    /// That of a send. `None` for a receive.
    connection: Option<usize>,
}

pub(super) struct Worker {
    api: &'static Api,
    /// Both are zero once it is closed.
    context: Handle,
    worker: Handle,
    descriptor: RawFd,
    /// Boxed, since UCX has its address. No borrow of it lasts through a call to UCX.
    demux: Box<RefCell<Demux>>,
    /// By the other worker's address. One that works stays open, since that worker may count on it.
    endpoints: BTreeMap<Vec<u8>, Handle>,
    /// The RDMA endpoints that may still be exchanging addresses with their peers, each with a request that ends when
    /// it has. UCX 1.13 aborts the process if such an endpoint is closed, or its worker is.
    connecting: BTreeMap<Handle, Handle>,
    requests: Vec<Request>,
    next_channel: ChannelId,
    /// A worker that has registered memory has only the one channel that is named here.
    puts: Option<(ChannelId, Puts)>,
    /// Whether other workers of this machine may reach it without the network.
    has_local_transport: bool,
}

/// Naming the memory's type keeps UCX from asking the GPU's driver for it.
fn of_host_memory() -> RequestParams {
    RequestParams { mask: RequestParams::MEMORY_TYPE, ..RequestParams::default() }
}

impl Worker {
    pub fn open(settings: &Settings) -> Result<Worker> {
        let api = Api::get()?;
        descriptors::make_room()?;
        let mut it = Worker {
            api,
            context: settings.open_context(api)?,
            worker: 0,
            descriptor: -1,
            demux: Box::default(),
            endpoints: BTreeMap::new(),
            connecting: BTreeMap::new(),
            requests: Vec::new(),
            next_channel: 0,
            puts: None,
            has_local_transport: settings.has_local_transport(),
        };
        if let Some(memory) = settings.puts {
            // SAFETY: the context is live.
            unsafe { puts::check_support(api, it.context, memory) }?;
        }
        let params = WorkerParams {
            mask: WorkerParams::THREAD_MODE | WorkerParams::FLAGS,
            thread_mode: WorkerParams::ONE_THREAD_AT_A_TIME,
            flags: WorkerParams::IGNORE_REQUEST_LEAK,
            ..WorkerParams::default()
        };
        let handler = HandlerParams {
            mask: HandlerParams::ALL,
            id: MESSAGE_ID,
            flags: HandlerParams::WHOLE_MESSAGES,
            on_message,
            argument: it.callback_argument(),
        };
        // SAFETY: the handles are live, and the demux outlives the worker.
        unsafe {
            api.check((api.ucp_worker_create)(it.context, &params, &mut it.worker), "listen")?;
            api.check((api.ucp_worker_set_am_recv_handler)(it.worker, &handler), "receive")?;
            api.check((api.ucp_worker_get_efd)(it.worker, &mut it.descriptor), "sleep")?;
        }
        Ok(it)
    }

    fn callback_argument(&self) -> *mut c_void {
        std::ptr::from_ref(&*self.demux).cast_mut().cast()
    }

    /// What another worker needs to connect to this one.
    pub fn address(&self) -> Result<Vec<u8>> {
        self.check_open()?;
        let mut found = WorkerAttributes {
            mask: WorkerAttributes::ADDRESS | WorkerAttributes::ADDRESS_FLAGS,
            address_flags: if self.has_local_transport {
                0
            } else {
                WorkerAttributes::NETWORK_ONLY
            },
            ..WorkerAttributes::default()
        };
        // SAFETY: the address is copied before it is released.
        unsafe {
            self.api.check((self.api.ucp_worker_query)(self.worker, &mut found), "name itself")?;
            let bytes =
                std::slice::from_raw_parts(found.address as _, found.address_bytes).to_vec();
            (self.api.ucp_worker_release_address)(self.worker, found.address);
            Ok(bytes)
        }
    }

    pub fn is_open(&self) -> bool {
        self.worker != 0
    }

    fn check_open(&self) -> Result<()> {
        if self.is_open() { Ok(()) } else { Err(Error::remote(STUCK)) }
    }

    pub fn is_shared(&self) -> bool {
        self.demux.borrow().inboxes.len() > 1
    }

    /// # Safety
    /// What `landing` gives may be written until the channel is removed.
    pub unsafe fn add_channel(&mut self, landing: Landing, bell: Arc<Bell>) -> ChannelId {
        let (connections, events) = Default::default();
        let inbox = Inbox { landing, connections, events, bell, is_armed: false };
        self.next_channel += 1;
        self.demux.borrow_mut().inboxes.insert(self.next_channel, inbox);
        self.next_channel
    }

    /// # Safety
    /// `channel` is the worker's only one. Peers may write the memory until that is removed.
    pub unsafe fn register(
        &mut self,
        channel: ChannelId,
        memory: (Range<Address>, MemoryType),
    ) -> Result<()> {
        self.check_open()?;
        // SAFETY: removing the channel closes the worker, which drops the puts before the context.
        self.puts = Some((channel, unsafe { Puts::register(self.api, self.context, memory) }?));
        Ok(())
    }

    pub fn registered_memory(&self) -> Option<RemoteMemory> {
        self.puts.as_ref().map(|it| it.1.own.clone())
    }

    /// Adds a connection to the channel's list even if it fails, so that all rails number them alike.
    ///
    /// # Safety
    /// `address` and `memory` are what another worker gave.
    pub unsafe fn connect(
        &mut self,
        channel: ChannelId,
        (address, memory): (&[u8], Option<&RemoteMemory>),
        remote: ChannelId,
        name: &str,
    ) -> Result<()> {
        // SAFETY: as the caller promises.
        let endpoint = unsafe { self.endpoint_to(address, name) };
        let connection = Connection { endpoint: endpoint.as_ref().ok().copied(), remote };
        let number = self.demux.borrow_mut().inbox(channel).connections.len();
        self.demux.borrow_mut().inbox(channel).connections.push(connection);
        let endpoint = endpoint?;
        let Some(((_, puts), memory)) = self.puts.as_mut().zip(memory) else { return Ok(()) };
        // SAFETY: as the caller promises.
        let status = unsafe { puts.aim((number, endpoint), memory) };
        self.api.check(status, format_args!("use the key to the GPU's memory of {name}"))
    }

    /// # Safety
    /// As for [`Worker::connect`].
    unsafe fn endpoint_to(&mut self, address: &[u8], name: &str) -> Result<Handle> {
        self.check_open()?;
        if let Some(&endpoint) = self.endpoints.get(address) {
            return Ok(endpoint);
        }
        descriptors::make_room()?;
        let params = EndpointParams {
            mask: EndpointParams::ADDRESS_AND_ERROR_HANDLING,
            address: address.as_ptr(),
            error_mode: EndpointParams::REPORT_PEER_FAILURE,
            on_error,
            argument: self.callback_argument(),
            unused: [0; 8],
        };
        let mut endpoint = 0;
        // SAFETY: as the caller promises, and the demux outlives the endpoint.
        let status = unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.api.check(status, format_args!("reach {name} (see NCCL_SOCKET_IFNAME)"))?;
        self.endpoints.insert(address.into(), endpoint);
        // SAFETY: the endpoint is live.
        if !unsafe { Lanes::of(self.api, endpoint) }.are_all_tcp() {
            // SAFETY: as above.
            let flush = unsafe { (self.api.ucp_ep_flush_nbx)(endpoint, &RequestParams::default()) };
            let is_pending = Status::of_operation(flush) == Status::IN_PROGRESS;
            self.connecting.extend(is_pending.then_some((endpoint, flush)));
        }
        Ok(endpoint)
    }

    pub fn is_connecting(&mut self, channel: ChannelId, connection: usize) -> bool {
        let endpoint = self.demux.borrow_mut().inbox(channel).connections[connection].endpoint;
        endpoint
            .is_some_and(|it| self.connecting.contains_key(&it) && !self.connected().contains(&it))
    }

    pub fn lanes(&self, channel: ChannelId, connection: usize) -> Lanes {
        let endpoint = self.demux.borrow_mut().inbox(channel).connections[connection].endpoint;
        // SAFETY: a connection has its endpoint only while that is live.
        endpoint.map(|it| unsafe { Lanes::of(self.api, it) }).unwrap_or_default()
    }

    /// Nothing is sent on a broken connection, of which the channel has been told.
    ///
    /// # Safety
    /// `body` may be read until it has left, or the channel is removed.
    pub unsafe fn send(
        &mut self,
        channel: ChannelId,
        connection: usize,
        parts: &[&[u8]],
        body: Range<Address>,
    ) {
        let Connection { endpoint, remote } =
            self.demux.borrow_mut().inbox(channel).connections[connection];
        let Some(endpoint) = endpoint else { return };
        let mut header = Vec::with_capacity(128);
        header.extend(remote.to_le_bytes());
        parts.iter().for_each(|part| header.extend_from_slice(part));
        let (mut head, mut data, mut params) = (&header[..], body.clone(), of_host_memory());
        if body.is_empty() && header.len() > LONGEST_HEADER_WITH_BODY {
            // UCX limits a header but not a body, so all but the channel's id travels as that.
            let rest;
            (head, rest) = header.split_at(size_of::<ChannelId>());
            data = rest.as_ptr_range().start as Address..rest.as_ptr_range().end as Address;
            (params.mask, params.flags) =
                (params.mask | RequestParams::FLAGS, RequestParams::SEND_EAGERLY);
        }
        // SAFETY: as the caller promises, and the header is kept for as long as the request.
        let handle = unsafe {
            (self.api.ucp_am_send_nbx)(
                endpoint,
                MESSAGE_ID,
                head.as_ptr(),
                head.len(),
                data.start as *const u8,
                (data.end - data.start) as usize,
                &params,
            )
        };
        let (has_body, connection) = (!body.is_empty(), Some(connection));
        let request = Request { handle, channel, header, has_body, connection };
        self.settle(request, Status::of_operation(handle));
    }

    /// Writes `body` to this offset of the peer's registered memory, and sends the header once it has landed.
    ///
    /// # Safety
    /// Both ranges lie in registered memory.
    pub unsafe fn put(&mut self, connection: usize, parts: &[&[u8]], body: (Range<Address>, u64)) {
        let Some((channel, puts)) = &mut self.puts else { return };
        let endpoint = self.demux.borrow_mut().inbox(*channel).connections[connection].endpoint;
        if let Some(endpoint) = endpoint {
            // SAFETY: as the caller promises, and a connection has its endpoint only while that is live.
            unsafe { puts.start((connection, endpoint), parts.concat(), body) };
        }
    }

    /// Sends the headers of the puts that have landed, and tells of those that have failed.
    fn announce_puts(&mut self) {
        let Some((channel, ended)) = self.puts.as_mut().map(|it| (it.0, it.1.take_ended())) else {
            return;
        };
        for Put { connection, header, status, .. } in ended {
            let event = match status {
                Status::OK => {
                    // SAFETY: there is no body.
                    unsafe { self.send(channel, connection, &[&header], 0..0) };
                    continue;
                }
                // A connection that is lost cancels its puts too, but its channel has heard of the loss by now.
                Status::CANCELLED => Event::Unsent(connection, NO_NATIVE_PUT.into()),
                _ if status.is_loss_of_connection() => {
                    Event::Broken(connection, self.api.describe(status))
                }
                _ => Event::Unsent(connection, self.api.describe(status)),
            };
            self.demux.borrow_mut().deliver(channel, event);
        }
    }

    /// Keeps a request that goes on, and tells its channel of one that has ended.
    fn settle(&mut self, request: Request, status: Status) {
        let event = match (status, request.connection) {
            (Status::IN_PROGRESS, _) => return self.requests.push(request),
            (Status::OK, None) => Event::Arrived(request.header),
            (Status::OK, Some(_)) => return,
            (_, None) => Event::Unreceived {
                header: request.header,
                reason: self.api.describe(status),
                is_connection_lost: status.is_loss_of_connection(),
            },
            (_, Some(connection)) if status.is_loss_of_connection() => {
                Event::Broken(connection, self.api.describe(status))
            }
            (_, Some(connection)) => Event::Unsent(connection, self.api.describe(status)),
        };
        self.demux.borrow_mut().deliver(request.channel, event);
    }

    fn requests_of(&self, channel: ChannelId) -> impl Iterator<Item = &Request> {
        self.requests.iter().filter(move |it| it.channel == channel)
    }

    pub fn unsent(&self, channel: ChannelId) -> Option<usize> {
        let put = || Some(self.puts.as_ref()?.1.pending.first()?.connection);
        self.requests_of(channel).find_map(|it| it.connection).or_else(put)
    }

    /// Nothing tells when a peer's put comes, so registered memory is in use until the worker is closed.
    pub fn uses_memory_of(&self, channel: ChannelId) -> bool {
        self.puts.is_some() || self.requests_of(channel).any(|it| it.has_body)
    }

    /// Moves every channel's bytes, on the thread of one. True if there may be more to move at once.
    pub fn progress(&mut self, channel: ChannelId) -> bool {
        self.demux.borrow_mut().inbox(channel).is_armed = false;
        if !self.is_open() {
            return false;
        }
        let api = self.api;
        // SAFETY: the worker is live.
        let busy = unsafe { (api.ucp_worker_progress)(self.worker) } != 0;
        self.follow_up();
        self.announce_puts();
        busy
    }

    /// Acts on what the callbacks have left. Closing an endpoint lets them leave more.
    fn follow_up(&mut self) {
        loop {
            let offers = std::mem::take(&mut self.demux.borrow_mut().offers);
            for Offer { channel, header, descriptor, place } in offers {
                let (to, bytes) = (place.start as *mut u8, (place.end - place.start) as usize);
                let receive = self.api.ucp_am_recv_data_nbx;
                // SAFETY: the descriptor is used once, and the channel's owner vouches for the place.
                let handle =
                    unsafe { receive(self.worker, descriptor, to, bytes, &of_host_memory()) };
                let request = Request { handle, channel, header, has_body: true, connection: None };
                self.settle(request, Status::of_operation(handle));
            }
            for request in std::mem::take(&mut self.requests) {
                let status = self.finish(request.handle);
                self.settle(request, status);
            }
            let Some((endpoint, status)) = self.demux.borrow_mut().failures.pop() else {
                return;
            };
            self.disconnect(endpoint, &self.api.describe(status));
        }
    }

    /// Frees a request that has ended.
    fn finish(&self, request: Handle) -> Status {
        // SAFETY: our lists hold only live requests, and forget those that end.
        unsafe { self.api.finish(request) }
    }

    /// The endpoints that can be closed.
    fn connected(&mut self) -> Vec<Handle> {
        let mut connecting = std::mem::take(&mut self.connecting);
        connecting.retain(|_, &mut flush| self.finish(flush) == Status::IN_PROGRESS);
        self.connecting = connecting;
        self.endpoints.values().copied().filter(|it| !self.connecting.contains_key(it)).collect()
    }

    /// Drops whatever is on its way through the endpoint, and tells its channels.
    fn disconnect(&mut self, endpoint: Handle, reason: &str) {
        let known = self.endpoints.len();
        self.endpoints.retain(|_, it| *it != endpoint);
        if self.endpoints.len() == known {
            return;
        }
        if let Some((channel, puts)) = &mut self.puts {
            let mut demux = self.demux.borrow_mut();
            let connections = demux.inbox(*channel).connections.iter().enumerate();
            connections
                .filter(|it| it.1.endpoint == Some(endpoint))
                .for_each(|it| puts.forget(it.0));
        }
        self.demux.borrow_mut().report_loss(endpoint, reason);
        if let Some(flush) = self.connecting.remove(&endpoint) {
            // SAFETY: the request is live, and UCX frees it once it has ended.
            unsafe { (self.api.ucp_request_free)(flush) };
        }
        let at_once = RequestParams {
            mask: RequestParams::FLAGS,
            flags: RequestParams::CLOSE_AT_ONCE,
            ..RequestParams::default()
        };
        // SAFETY: the endpoint was live, and nothing refers to it any more.
        unsafe {
            let request = (self.api.ucp_ep_close_nbx)(endpoint, &at_once);
            if Status::of_operation(request) == Status::IN_PROGRESS {
                // How it ends does not matter, since the channels have been told of a loss already.
                let start = Instant::now();
                while self.finish(request) == Status::IN_PROGRESS {
                    if start.elapsed() > CLOSING {
                        return (self.api.ucp_request_free)(request);
                    }
                    (self.api.ucp_worker_progress)(self.worker);
                }
            }
        }
    }

    pub fn take_events(&mut self, channel: ChannelId, into: &mut Vec<Event>) {
        into.append(&mut self.demux.borrow_mut().inbox(channel).events);
    }

    /// A closed worker gives a descriptor that `poll` passes over.
    pub fn arm(&mut self, channel: ChannelId) -> Option<RawFd> {
        // A put may end with no event that would wake a sleeper, and its header must then leave.
        if self.puts.as_ref().is_some_and(|it| !it.1.pending.is_empty()) {
            return None;
        }
        let status = match self.is_open() {
            // SAFETY: the worker is live.
            true => unsafe { (self.api.ucp_worker_arm)(self.worker) },
            false => Status::OK,
        };
        let (armed, mut demux) = (status == Status::OK, self.demux.borrow_mut());
        if !armed && status != Status::BUSY {
            demux.deliver(channel, Event::Failed(self.api.describe(status)));
        }
        let is_idle = armed && demux.offers.is_empty() && demux.failures.is_empty();
        let inbox = demux.inbox(channel);
        inbox.is_armed = is_idle && inbox.events.is_empty();
        inbox.is_armed.then_some(self.descriptor)
    }

    pub fn refuse_messages(&mut self, channel: ChannelId) {
        self.demux.borrow_mut().inbox(channel).landing = Box::new(|_, _| None);
    }

    /// When it returns, UCX touches none of the channel's memory, whatever that has cost the others.
    pub fn remove_channel(&mut self, channel: ChannelId) {
        let sends =
            self.requests_of(channel).filter(|it| it.has_body).filter_map(|it| it.connection);
        for connection in sends.collect::<Vec<_>>() {
            let endpoint = self.demux.borrow_mut().inbox(channel).connections[connection].endpoint;
            if let Some(endpoint) = endpoint.filter(|it| self.connected().contains(it)) {
                self.disconnect(endpoint, STUCK);
            }
        }
        self.progress(channel);
        if self.uses_memory_of(channel) {
            self.close();
        }
        let mut demux = self.demux.borrow_mut();
        demux.inboxes.remove(&channel);
        // The worker is not armed any more.
        demux.inboxes.values_mut().for_each(Inbox::wake);
    }

    /// A peer may have begun to connect just now, and UCX answers it through an endpoint of its own. As with ours, it
    /// aborts if that is closed before the answer has left. True once nothing is left to send.
    fn finish_answering(&self) -> bool {
        let start = Instant::now();
        // Polling may bring another peer, so only a flush that ends at once settles it.
        loop {
            // SAFETY: the worker is live.
            let flush =
                unsafe { (self.api.ucp_worker_flush_nbx)(self.worker, &RequestParams::default()) };
            if Status::of_operation(flush) != Status::IN_PROGRESS {
                return true;
            }
            loop {
                if start.elapsed() > CONNECTING {
                    return false;
                }
                // SAFETY: as above.
                unsafe { (self.api.ucp_worker_progress)(self.worker) };
                if self.finish(flush) != Status::IN_PROGRESS {
                    break;
                }
            }
        }
    }

    fn close(&mut self) {
        let start = Instant::now();
        while self.connected().len() < self.endpoints.len() && start.elapsed() < CONNECTING {
            // SAFETY: a worker that has endpoints is live.
            unsafe { (self.api.ucp_worker_progress)(self.worker) };
        }
        for endpoint in self.connected() {
            self.disconnect(endpoint, STUCK);
        }
        // With a connection that never completed, the worker is leaked. It is not polled again, so it does nothing more.
        let can_end = self.endpoints.is_empty() && (!self.is_open() || self.finish_answering());
        self.puts = None;
        if can_end {
            // SAFETY: each handle is live, and is ended once, before the object that it belongs to.
            unsafe {
                self.requests.iter().for_each(|it| (self.api.ucp_request_free)(it.handle));
                if self.worker != 0 {
                    (self.api.ucp_worker_destroy)(self.worker);
                }
                if self.context != 0 {
                    (self.api.ucp_cleanup)(self.context);
                }
            }
        }
        self.connecting.clear();
        for endpoint in std::mem::take(&mut self.endpoints).into_values() {
            self.demux.borrow_mut().report_loss(endpoint, STUCK);
        }
        (self.worker, self.context, self.descriptor) = (0, 0, -1);
        self.requests.clear();
        let mut demux = self.demux.borrow_mut();
        (demux.offers, demux.failures) = Default::default();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close();
    }
}
