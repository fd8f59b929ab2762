//! The first fault of a communicator, as its kernel reports it, and the way to abort a kernel.

use super::control::Control;
use crate::log::Log;
use crate::network::Alarm;
use crate::{Buffer, Device, Error, ErrorKind, Options, Result};
use msccl_devices::DeviceInternals;
use msccl_devices::MemoryKind;
use msccl_kernels::records::*;
use std::mem::offset_of;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// A call's signature holds its count in these bits, or all ones, under a hash of everything.
pub(super) const COUNT_BITS: u32 = 28;
pub(super) const COUNT_MASK: u64 = (1 << COUNT_BITS) - 1;

pub(super) struct Faults {
    pub watch: Watch,
    report: Buffer,
    first: OnceLock<Error>,
    rank: usize,
    log: Log,
}

impl Faults {
    pub fn new(device: &Device, rank: usize, control: &Control, options: &Options) -> Result<Self> {
        let report = device.allocate_as(size_of::<Report>(), MemoryKind::Host)?;
        let timeout_ms = (options.bounded_timeout().as_millis() as u64).max(1);
        let watch = Watch { failed: control.failed, report: report.address(), timeout_ms };
        let faults =
            Faults { watch, report, first: OnceLock::new(), rank, log: options.log.clone() };
        (0..size_of::<Report>())
            .step_by(8)
            .for_each(|offset| faults.field(offset).store(0, Ordering::Release));
        Ok(faults)
    }

    fn field(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the report is host memory that this owns, and is made of aligned words.
        unsafe { AtomicU64::from_ptr((self.report.address() as usize + offset) as *mut u64) }
    }

    pub fn abort(&self) {
        // A fault that came before the abort is the better explanation.
        let _ = self.check();
        self.field(offset_of!(Report, abort)).store(1, Ordering::Release);
    }

    pub fn check(&self) -> Result<()> {
        let read = |offset| self.field(offset).load(Ordering::Acquire);
        let cause = match read(offset_of!(Report, cause)) {
            0 if read(offset_of!(Report, abort)) == 0 => return Ok(()),
            0 => CAUSE_ABORTED,
            cause => cause as u32,
        };
        let describe = || {
            let (block, step) = (read(offset_of!(Report, block)), read(offset_of!(Report, step)));
            let (peer, detail) = (read(offset_of!(Report, peer)), read(offset_of!(Report, detail)));
            let error =
                self.describe(cause, Report { block, step, peer, detail, ..Report::default() });
            self.log.warn(self.rank, &error);
            error
        };
        Err(self.first.get_or_init(describe).clone())
    }

    fn describe(&self, cause: u32, Report { block, step, peer, detail, .. }: Report) -> Error {
        let rank = self.rank;
        let waited =
            format!("waited {:?} (MSCCL_TIMEOUT)", Duration::from_millis(self.watch.timeout_ms));
        match cause {
            CAUSE_ABSENT => Error::remote(format!(
                "rank {rank} {waited} before step 0 for rank {peer}, which has died or has not made this call"
            )),
            CAUSE_STALLED => Error::remote(format!(
                "rank {rank} block {block} step {step} {waited} for rank {peer}"
            )),
            CAUSE_SEND_STALLED => {
                Error::remote(format!("rank {rank} {waited} for rank {peer} to receive"))
            }
            CAUSE_RECEIVE_STALLED => {
                Error::remote(format!("rank {rank} {waited} for rank {peer} to send"))
            }
            CAUSE_MESSAGE_SIZE => Error::usage(format!(
                "rank {peer} sent {detail} bytes, and rank {rank} receives another size"
            )),
            CAUSE_MISMATCH => {
                let count = detail & COUNT_MASK;
                let more = if count == COUNT_MASK { " or more" } else { "" };
                Error::usage(format!(
                    "at step 0, rank {rank} found rank {peer} in a different call, with count {count}{more}; \
                     ranks must agree on collective, count, type, op, root and algorithm, and on \
                     placement in an all-to-all or a loaded schedule"
                ))
            }
            _ => Error::new(ErrorKind::Aborted, format!("rank {rank} was aborted")),
        }
    }
}

impl Alarm for Faults {
    fn check(&self) -> Result<()> {
        Faults::check(self)
    }

    fn raise(&self, error: Error) {
        if self.check().is_ok() && self.first.set(error.clone()).is_ok() {
            self.log.warn(self.rank, error);
        }
        self.abort();
    }
}
