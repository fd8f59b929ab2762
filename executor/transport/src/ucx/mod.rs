//! Messages over UCX, each a small header and a body that lands where its header says. They may
//! arrive in any order.

mod api;
mod settings;
mod signals;

use crate::{Address, Error, Result};
use api::*;
use settings::{LONGEST_TCP_BODY, Settings};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::os::fd::RawFd;
use std::ptr::null;

const MESSAGE_ID: u32 = 0;

/// Gives the place for a body of some length with this header, or refuses the message.
pub type Landing = Box<dyn Fn(&[u8], u64) -> Option<Address> + Send>;

pub enum Event {
    /// The header of a message whose body has landed.
    Arrived(Vec<u8>),
    /// The number of a connection, and why it broke.
    Broken(usize, String),
}

/// A large body that waits with its sender.
struct Offer {
    header: Vec<u8>,
    descriptor: Handle,
    place: Range<Address>,
}

/// What UCX's callbacks leave behind.
struct Mailroom {
    api: &'static Api,
    landing: Landing,
    endpoints: Vec<Handle>,
    events: VecDeque<Event>,
    offers: Vec<Offer>,
}

pub struct Worker {
    api: &'static Api,
    context: Handle,
    worker: Handle,
    descriptor: RawFd,
    /// A longer body is better sent as several.
    pub longest_body: u64,
    /// Boxed, since UCX has its address. No borrow of it lasts through a call to UCX.
    mailroom: Box<RefCell<Mailroom>>,
    /// Requests, each with its header, and those that send with their connection.
    sending: Vec<(Handle, Vec<u8>, usize)>,
    receiving: Vec<(Handle, Vec<u8>)>,
}

/// Naming the memory's type keeps UCX from asking the GPU's driver for it.
fn of_host_memory() -> RequestParams {
    RequestParams { mask: RequestParams::MEMORY_TYPE, ..RequestParams::default() }
}

unsafe extern "C" fn on_message(
    mailroom: *mut c_void,
    header: *const u8,
    header_bytes: usize,
    body: *mut u8,
    bytes: usize,
    attributes: *const u64,
) -> Status {
    if header_bytes == 0 {
        return Status::OK;
    }
    // SAFETY: UCX gives our own argument and a whole message, and `Worker::open`'s caller vouches
    // for the landing place.
    unsafe {
        let mut mailroom = (*mailroom.cast::<RefCell<Mailroom>>()).borrow_mut();
        let header = std::slice::from_raw_parts(header, header_bytes).to_vec();
        let Some(place) = (mailroom.landing)(&header, bytes as u64) else { return Status::OK };
        if *attributes & HandlerParams::RENDEZVOUS != 0 {
            let place = place..place + bytes as u64;
            mailroom.offers.push(Offer { header, descriptor: body as Handle, place });
            return Status::IN_PROGRESS;
        }
        std::ptr::copy_nonoverlapping(body, place as *mut u8, bytes);
        mailroom.events.push_back(Event::Arrived(header));
    }
    Status::OK
}

unsafe extern "C" fn on_error(mailroom: *mut c_void, endpoint: Handle, status: Status) {
    // SAFETY: UCX gives our own argument.
    let mut mailroom = unsafe { &*mailroom.cast::<RefCell<Mailroom>>() }.borrow_mut();
    let connection = mailroom.endpoints.iter().position(|&it| it == endpoint);
    let reason = mailroom.api.describe(status);
    mailroom.events.extend(connection.map(|it| Event::Broken(it, reason)));
}

impl Worker {
    /// # Safety
    /// What `landing` gives may be written until the worker is dropped.
    pub unsafe fn open(landing: Landing) -> Result<Worker> {
        let api = Api::get()?;
        let settings = Settings::new(api.version())?;
        let (endpoints, events, offers) = Default::default();
        let mut it = Worker {
            api,
            context: open_context(api, &settings)?,
            longest_body: if settings.only_tcp { LONGEST_TCP_BODY } else { u64::MAX },
            worker: 0,
            descriptor: -1,
            mailroom: Box::new(RefCell::new(Mailroom { api, landing, endpoints, events, offers })),
            sending: Vec::new(),
            receiving: Vec::new(),
        };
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
        // SAFETY: the handles are live, and the mailroom outlives the worker.
        unsafe {
            api.check((api.ucp_worker_create)(it.context, &params, &mut it.worker), "listen")?;
            api.check((api.ucp_worker_set_am_recv_handler)(it.worker, &handler), "receive")?;
            api.check((api.ucp_worker_get_efd)(it.worker, &mut it.descriptor), "sleep")?;
        }
        Ok(it)
    }

    fn callback_argument(&self) -> *mut c_void {
        std::ptr::from_ref(&*self.mailroom).cast_mut().cast()
    }

    /// What another worker needs to connect to this one.
    pub fn address(&self) -> Result<Vec<u8>> {
        let mut found = WorkerAttributes {
            mask: WorkerAttributes::ADDRESS | WorkerAttributes::ADDRESS_FLAGS,
            address_flags: WorkerAttributes::NETWORK_ONLY,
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

    /// Connections are numbered in the order in which they are made.
    ///
    /// # Safety
    /// `address` is what another worker gave.
    pub unsafe fn connect(&mut self, address: &[u8], name: &str) -> Result<()> {
        let params = EndpointParams {
            mask: EndpointParams::ADDRESS_AND_ERROR_HANDLING,
            address: address.as_ptr(),
            error_mode: EndpointParams::REPORT_PEER_FAILURE,
            on_error,
            argument: self.callback_argument(),
            unused: [0; 8],
        };
        let mut endpoint = 0;
        // SAFETY: as the caller promises, and the mailroom outlives the endpoint.
        let status = unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.api.check(status, format_args!("reach {name} (see NCCL_SOCKET_IFNAME)"))?;
        self.mailroom.borrow_mut().endpoints.push(endpoint);
        Ok(())
    }

    /// # Safety
    /// `body` may be read until the worker is dropped.
    pub unsafe fn send(&mut self, connection: usize, header: Vec<u8>, body: Range<Address>) {
        let endpoint = self.mailroom.borrow().endpoints[connection];
        // SAFETY: as the caller promises, and the header is kept for as long as the request.
        let request = unsafe {
            (self.api.ucp_am_send_nbx)(
                endpoint,
                MESSAGE_ID,
                header.as_ptr(),
                header.len(),
                body.start as *const u8,
                (body.end - body.start) as usize,
                &of_host_memory(),
            )
        };
        match Status::of_operation(request) {
            Status::IN_PROGRESS => self.sending.push((request, header, connection)),
            status => self.note_sent(connection, status),
        }
    }

    fn note_sent(&self, connection: usize, status: Status) {
        if status != Status::OK {
            let broken = Event::Broken(connection, self.api.describe(status));
            self.mailroom.borrow_mut().events.push_back(broken);
        }
    }

    /// A body that fails to come is passed over: the failure of its connection tells of it.
    fn note_received(&self, header: Vec<u8>, status: Status) {
        if status == Status::OK {
            self.mailroom.borrow_mut().events.push_back(Event::Arrived(header));
        }
    }

    /// A connection on which a message has yet to leave.
    pub fn unsent(&self) -> Option<usize> {
        self.sending.first().map(|it| it.2)
    }

    /// Moves bytes without blocking. True if there may be more to move at once.
    pub fn progress(&mut self) -> bool {
        let api = self.api;
        // SAFETY: the worker is live.
        let busy = unsafe { (api.ucp_worker_progress)(self.worker) } != 0;
        let offers = std::mem::take(&mut self.mailroom.borrow_mut().offers);
        for Offer { header, descriptor, place } in offers {
            let (to, bytes) = (place.start as *mut u8, (place.end - place.start) as usize);
            // SAFETY: the descriptor is used once, and `open`'s caller vouches for the place.
            let request = unsafe {
                (api.ucp_am_recv_data_nbx)(self.worker, descriptor, to, bytes, &of_host_memory())
            };
            match Status::of_operation(request) {
                Status::IN_PROGRESS => self.receiving.push((request, header)),
                status => self.note_received(header, status),
            }
        }
        for (request, header) in std::mem::take(&mut self.receiving) {
            match self.finish(request) {
                Status::IN_PROGRESS => self.receiving.push((request, header)),
                status => self.note_received(header, status),
            }
        }
        for (request, header, connection) in std::mem::take(&mut self.sending) {
            match self.finish(request) {
                Status::IN_PROGRESS => self.sending.push((request, header, connection)),
                status => self.note_sent(connection, status),
            }
        }
        busy
    }

    /// Frees a request that has ended.
    fn finish(&self, request: Handle) -> Status {
        // SAFETY: our lists hold only live requests, and forget those that end.
        unsafe {
            let status = (self.api.ucp_request_check_status)(request);
            if status != Status::IN_PROGRESS {
                (self.api.ucp_request_free)(request);
            }
            status
        }
    }

    pub fn next_event(&mut self) -> Option<Event> {
        self.mailroom.borrow_mut().events.pop_front()
    }

    /// A descriptor that turns readable when there is work, or `None` if there is some already.
    pub fn arm(&mut self) -> Option<RawFd> {
        // SAFETY: the worker is live.
        let armed = unsafe { (self.api.ucp_worker_arm)(self.worker) } == Status::OK;
        (armed && self.mailroom.borrow().events.is_empty()).then_some(self.descriptor)
    }
}

fn open_context(api: &Api, settings: &Settings) -> Result<Handle> {
    let params = ContextParams {
        mask: ContextParams::FEATURES,
        features: ContextParams::FEATURE_MESSAGES | ContextParams::FEATURE_WAKEUP,
        ..ContextParams::default()
    };
    let (mut config, mut context) = (0, 0);
    // SAFETY: the strings are C strings, and the configuration is released after its last use.
    unsafe {
        api.check((api.ucp_config_read)(null(), null(), &mut config), "read its variables")?;
        let set = |(name, value): &(&str, String)| {
            let text = |text: &str| CString::new(text).map_err(Error::usage);
            let status =
                (api.ucp_config_modify)(config, text(name)?.as_ptr(), text(value)?.as_ptr());
            api.check(status, format_args!("take {name}={value}"))
        };
        let opened = settings.values.iter().try_for_each(set).and_then(|()| {
            let status =
                (api.ucp_init_version)(VERSION.0, VERSION.1, &params, config, &mut context);
            api.check(status, "start (see NCCL_SOCKET_IFNAME)")
        });
        (api.ucp_config_release)(config);
        opened.map(|()| context)
    }
}

/// Drops whatever is still on its way.
impl Drop for Worker {
    fn drop(&mut self) {
        let api = self.api;
        let endpoints = std::mem::take(&mut self.mailroom.borrow_mut().endpoints);
        let at_once = RequestParams {
            mask: RequestParams::FLAGS,
            flags: RequestParams::CLOSE_AT_ONCE,
            ..RequestParams::default()
        };
        // SAFETY: each handle is live, and is ended once, before the object that it belongs to.
        unsafe {
            for endpoint in endpoints {
                let request = (api.ucp_ep_close_nbx)(endpoint, &at_once);
                if Status::of_operation(request) == Status::IN_PROGRESS {
                    while self.finish(request) == Status::IN_PROGRESS {
                        (api.ucp_worker_progress)(self.worker);
                    }
                }
            }
            let requests = self.sending.iter().map(|it| it.0);
            for request in requests.chain(self.receiving.iter().map(|it| it.0)) {
                (api.ucp_request_free)(request);
            }
            if self.worker != 0 {
                (api.ucp_worker_destroy)(self.worker);
            }
            (api.ucp_cleanup)(self.context);
        }
    }
}
