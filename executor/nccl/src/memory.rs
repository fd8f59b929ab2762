//! Memory that ranks in other processes can reach directly.

use crate::background::Job;
use crate::comm::{Comm, Handle};
use crate::status::{Failure, Out, Result, Status, entry, required};
use crate::{device, group};
use msccl_base::fork::PerProcess;
use msccl_base::lock;
use msccl_executor::internal::log_unused;
use msccl_executor::{Address, Buffer, Registration};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

static ALLOCATED: PerProcess<Mutex<BTreeMap<Address, Buffer>>> = PerProcess::new();

/// The handle of a registration, or an `ncclWindow_t`. None is given out twice.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(usize);

/// Each with its address. They end with their communicator at the latest.
pub type Registrations = Mutex<BTreeMap<Ticket, (Address, Registration)>>;

impl Ticket {
    /// Gives `out` a new one, for a buffer that makes sense.
    fn issue(out: Out<Ticket>, address: Address, bytes: usize) -> Result<Ticket> {
        static ISSUED: AtomicUsize = AtomicUsize::new(1);
        let ticket = required(out, "the place for the handle")?.write(Ticket(0));
        if address == 0 && bytes > 0 {
            return Err(Failure::argument("`buff` is null"));
        }
        *ticket = Ticket(ISSUED.fetch_add(1, Ordering::Relaxed));
        Ok(*ticket)
    }

    fn hand_in(self, comm: &Comm) -> Result<()> {
        match lock(&comm.registrations).remove(&self) {
            None if self.0 != 0 => Err(Failure::argument("this communicator has no such handle")),
            _ => Ok(()),
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(out: Out<Address>, bytes: usize) -> Status {
    entry("ncclMemAlloc", || {
        let address = required(out, "ptr")?.write(0);
        let buffer = device::current()?.allocate_shared(bytes)?;
        *address = buffer.address();
        lock(ALLOCATED.get()).insert(*address, buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(address: Address) -> Status {
    entry("ncclMemFree", || {
        // Freeing waits for the GPU, so it must not happen under the lock.
        let buffer = lock(ALLOCATED.get()).remove(&address);
        if buffer.is_none() && address != 0 {
            return Err(Failure::argument(format_args!("{address:#x} is not from ncclMemAlloc")));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(
    comm: Handle,
    address: Address,
    bytes: usize,
    out: Out<Ticket>,
) -> Status {
    entry("ncclCommRegister", || {
        let (comm, ticket) = (comm.find()?, Ticket::issue(out, address, bytes)?);
        lock(&comm.registrations).insert(ticket, (address, Registration::new(address, bytes)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: Handle, ticket: Ticket) -> Status {
    entry("ncclCommDeregister", || ticket.hand_in(&*comm.find()?))
}

/// Every window serves every call, in order, wherever in it a buffer lies, which meets the first two flags.
#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowRegister(
    comm: Handle,
    address: Address,
    bytes: usize,
    out: Out<Ticket>,
    flags: c_int,
) -> Status {
    entry("ncclCommWindowRegister", || {
        let (comm, ticket) = (comm.find()?, Ticket::issue(out, address, bytes)?);
        if flags & !0b11 != 0 {
            log_unused(format_args!(
                "a window's flags {:#x} have no effect on msccl",
                flags & !0b11
            ));
        }
        let register = move |comm: &Comm| {
            let registration = comm.ready()?.register_window(address, bytes)?;
            lock(&comm.registrations).insert(ticket, (address, registration));
            Ok(())
        };
        group::meet(Job::on(comm, register)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommWindowDeregister(comm: Handle, ticket: Ticket) -> Status {
    entry("ncclCommWindowDeregister", || ticket.hand_in(&*comm.find()?))
}

#[unsafe(no_mangle)]
extern "C" fn ncclWinGetUserPtr(comm: Handle, ticket: Ticket, out: Out<Address>) -> Status {
    entry("ncclWinGetUserPtr", || {
        let address = lock(&comm.find()?.registrations).get(&ticket).map(|it| it.0);
        required(out, "outUserPtr")?.write(
            address.ok_or_else(|| Failure::argument("this communicator has no such window"))?,
        );
        Ok(())
    })
}
