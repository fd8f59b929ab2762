//! Feeds the model from the stand-in HIP runtime, so that the check follows the real back end through
//! every test of the suite.

use super::{Checked, Machine, Mutant};
use crate::emulated::Monitor;
use crate::emulated::shim::{Entry, Launch, Operation, Run};
use msccl_base::{Address, lock};
use msccl_devices::{Backend, Device, DeviceInternals, Handle, MemoryKind};
use msccl_kernels::Routine;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};

/// The record of `tests/hip_runtime/observer.h`, which explains it.
#[repr(C)]
struct Observer {
    allocated_uncached: extern "C" fn(u32, Address, u64),
    freed: extern "C" fn(u32, Address, u64),
    copies: extern "C" fn(u32, Address, u64, bool),
    run: unsafe extern "C" fn(u32, *const c_char, Run, *const u64, usize, u32, u32),
}

/// By ordinal. They are those of the latest test, since a stand-in runs one test at a time.
static GPUS: Mutex<Vec<Arc<Checked>>> = Mutex::new(Vec::new());

fn gpu(ordinal: u32) -> Arc<Checked> {
    Arc::clone(&lock(&GPUS)[ordinal as usize])
}

extern "C" fn allocated_uncached(ordinal: u32, start: Address, bytes: u64) {
    gpu(ordinal).allocated(start..start + bytes, MemoryKind::Polled);
}

extern "C" fn freed(ordinal: u32, start: Address, bytes: u64) {
    gpu(ordinal).freed(start..start + bytes);
}

extern "C" fn copies(ordinal: u32, start: Address, bytes: u64, to_gpu: bool) {
    match to_gpu {
        true => gpu(ordinal).host_writes(start..start + bytes),
        // The recorder's thread reads tallies while calls write them, and tells by their tags which words are whole.
        false if std::thread::current().name() == Some("msccl-record") => {}
        false => gpu(ordinal).host_reads(start..start + bytes),
    }
}

unsafe extern "C" fn run(
    ordinal: u32,
    name: *const c_char,
    run: Run,
    arguments: *const u64,
    bytes: usize,
    blocks: u32,
    threads: u32,
) {
    // SAFETY: the stand-in passes a routine of the kernel, with its name and its arguments in whole words.
    let launch = unsafe {
        let name = CStr::from_ptr(name).to_str().unwrap();
        let routine = Routine::ALL.into_iter().find(|it| it.symbol() == name).unwrap();
        let arguments = std::slice::from_raw_parts(arguments, bytes.div_ceil(8)).to_vec();
        let entry = Entry { routine, run };
        Launch::new(&raw const entry as Handle, (blocks, threads), arguments, 0)
    };
    gpu(ordinal).run(launch);
}

/// From now on the stand-in reports to a new model.
pub(crate) fn observe(mutant: Option<Mutant>) -> Machine {
    static OBSERVER: Observer = Observer { allocated_uncached, freed, copies, run };
    let device = Device::open(Backend::Hip, 0).unwrap();
    let machine = Machine::new(device.driver().gpu().unwrap().gpu_info().warp_lanes, 0);
    lock(&machine.state).mutant = mutant;
    let gpus = 0..Backend::Hip.device_count().unwrap();
    *lock(&GPUS) = gpus.map(|_| Arc::new(machine.add_gpu())).collect();
    // SAFETY: the back end has loaded this library for good, and the function has this type.
    unsafe {
        let runtime = libloading::Library::new("libamdhip64.so.7").unwrap();
        runtime.get::<extern "C" fn(&'static Observer)>("stand_in_observe").unwrap()(&OBSERVER);
    }
    machine
}

/// Runs a test over a stand-in, and under HIP checks the order of all its accesses.
pub(crate) fn checked(test: impl FnOnce()) {
    let machine = (Backend::detect() == Backend::Hip).then(|| observe(None));
    test();
    // Only a kernel that reports a fault makes a claim. Its waits then give up, and order nothing.
    let has_failed =
        |it: &Machine| it.calls_made().iter().any(|it| it.operation == Operation::Claim);
    machine.filter(|it| !has_failed(it)).inspect(|it| it.assert_ordered());
}
