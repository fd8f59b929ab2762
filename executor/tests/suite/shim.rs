//! Builds the kernel's source behind the host shim, loads it and runs its routines.

use msccl_base::{Address, lock};
use msccl_devices::{GpuInfo, Handle};
use msccl_kernels::{KernelSpec, Routine};
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::process::Command;
use std::sync::Mutex;

/// This and the three records after it are those of `kernels/host/observer.h`, which explains them.
#[repr(u32)]
#[allow(dead_code, reason = "the shim makes them")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    LoadPlain,
    StorePlain,
    LoadLine,
    StoreLine,
    LoadRelaxed,
    StoreRelaxed,
    LoadAcquire,
    StoreRelease,
    StoreReleaseDevice,
    Claim,
    FenceSystem,
    ReleaseEarlierLaunches,
    AwaitEarlierLaunches,
    Barrier,
    WarpConverge,
    WarpVote,
    PollFailed,
    Pause,
    Resume,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Site {
    /// The address of a C string that lives for ever, or zero.
    file: usize,
    pub line: u32,
}

#[repr(C)]
pub struct Event {
    pub operation: Operation,
    pub thread: u32,
    pub address: Address,
    pub bytes: u32,
    pub changes_nothing: bool,
    pub site: Site,
}

#[repr(C)]
pub struct Conditions {
    delay_seed: u64,
    observe: Option<unsafe extern "C" fn(*mut c_void, &Event)>,
    context: *mut c_void,
}

impl Site {
    pub fn new(file: &'static CStr, line: u32) -> Site {
        Site { file: file.as_ptr() as usize, line }
    }

    pub fn file(self) -> &'static str {
        // SAFETY: the string is static, or in a library that is never unloaded.
        let name = (self.file != 0).then(|| unsafe { CStr::from_ptr(self.file as *const c_char) });
        name.unwrap_or_default().to_str().unwrap()
    }
}

pub type Run = unsafe extern "C" fn(*const u64, u32, u32, &Conditions);

/// What a routine's handle points to.
#[derive(Clone, Copy)]
pub struct Entry {
    pub routine: Routine,
    pub run: Run,
}

/// Gives a shared library.
pub fn compile(spec: &KernelSpec, gpu: &GpuInfo) -> Vec<u8> {
    let mut source = tempfile::NamedTempFile::new().unwrap();
    source.write_all(spec.source(&Routine::ALL).as_bytes()).unwrap();
    let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/host/build"));
    build.args([gpu.warp_lanes, gpu.line_lanes].map(|it| it.to_string()));
    let built = build.stdin(source.reopen().unwrap()).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    built.stdout
}

/// Takes what `compile` gave. A library is loaded once, and stays until the process ends.
pub fn load(image: &[u8]) -> [Handle; Routine::ALL.len()] {
    static LOADED: Mutex<BTreeMap<Vec<u8>, [Handle; Routine::ALL.len()]>> =
        Mutex::new(BTreeMap::new());
    *lock(&LOADED).entry(image.to_vec()).or_insert_with(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, image).unwrap();
        // SAFETY: the library is the kernel.
        let library = unsafe { libloading::Library::new(file.path()) };
        let library = Box::leak(Box::new(library.unwrap()));
        Routine::ALL.map(|routine| {
            // SAFETY: the shim gives each routine a function of this name and type.
            let run = *unsafe { library.get(format!("{}_under", routine.symbol())) }.unwrap();
            Box::into_raw(Box::new(Entry { routine, run })) as Handle
        })
    })
}

pub struct Launch {
    entry: Entry,
    pub blocks: u32,
    pub threads: u32,
    pub arguments: Vec<u64>,
    delay_seed: u64,
}

impl Launch {
    /// # Safety
    /// `function` points to an [`Entry`] that takes these arguments, whose memory outlives the launch.
    pub unsafe fn new(
        function: Handle,
        (blocks, threads): (u32, u32),
        arguments: Vec<u64>,
        delay_seed: u64,
    ) -> Launch {
        // SAFETY: as the caller promises.
        let entry = unsafe { *(function as *const Entry) };
        Launch { entry, blocks, threads, arguments, delay_seed }
    }

    pub fn routine(&self) -> Routine {
        self.entry.routine
    }

    /// Returns when the launch has ended. All events come on this thread.
    pub fn run(self, mut observer: Option<&mut dyn FnMut(&Event)>) {
        unsafe extern "C" fn observe(context: *mut c_void, event: &Event) {
            // SAFETY: the context is the observer below, which nothing else uses meanwhile.
            unsafe { (*context.cast::<&mut dyn FnMut(&Event)>())(event) }
        }
        let conditions = Conditions {
            delay_seed: self.delay_seed,
            observe: observer.is_some().then_some(observe),
            context: observer.as_mut().map_or(std::ptr::null_mut(), |it| (&raw mut *it).cast()),
        };
        // SAFETY: as the caller of `new` has promised.
        unsafe { (self.entry.run)(self.arguments.as_ptr(), self.blocks, self.threads, &conditions) }
    }
}
