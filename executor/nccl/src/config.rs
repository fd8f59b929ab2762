//! `ncclConfig_t` and `ncclCollConfig_t`. Releases only append to them, so each is read as far as its
//! size says, and the rest counts as unset.

use crate::status::{Failure, Result};
use msccl_executor::Options;
use msccl_executor::internal::log_unused;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;

const MAGIC: c_uint = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Head {
    size: usize,
    magic: c_uint,
    _version: c_uint,
}

const HEAD: Head = Head { size: 0, magic: MAGIC, _version: 0 };

/// Gives the size of the record that starts with `head`.
pub fn check_head(head: &Head, name: &str, initializer: &str) -> Result<usize> {
    if head.size <= size_of::<Head>() || head.magic != MAGIC {
        return Err(Failure::argument(format_args!("`{name}` is not from {initializer}")));
    }
    Ok(head.size)
}

/// Lays what the caller has over `unset`.
///
/// # Safety
/// `T` starts with a [`Head`] and takes any bits. `given` is null, or as long as its head says.
unsafe fn read_over<T>(given: *const T, mut unset: T, initializer: &str) -> Result<T> {
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(head) = given.cast::<Head>().as_ref() {
            let size = check_head(head, "config", initializer)?;
            given.cast::<u8>().copy_to((&raw mut unset).cast(), size.min(size_of::<T>()));
        }
    }
    Ok(unset)
}

/// Takes each field with whether it asks for anything.
fn warn_of_unused(record: &str, fields: &[(&str, bool)]) {
    for (name, _) in fields.iter().filter(|it| it.1) {
        log_unused(format_args!("`{name}` of {record} has no effect on msccl"));
    }
}

#[repr(C)]
pub struct Config {
    head: Head,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    net_name: *const c_char,
    split_share: c_int,
    traffic_class: c_int,
    name: *const c_char,
    before_graphs: [c_int; BEFORE_GRAPHS.len()],
    graph_usage_mode: c_int,
    after_graphs: [c_int; AFTER_GRAPHS.len()],
}

const BEFORE_GRAPHS: [&str; 6] = [
    "collnetEnable",
    "CTAPolicy",
    "shrinkShare",
    "nvlsCTAs",
    "nChannelsPerNetPeer",
    "nvlinkCentricSched",
];
const AFTER_GRAPHS: [&str; 8] = [
    "numRmaCtx",
    "maxP2pPeers",
    "graphStreamOrdering",
    "launchOrderImplicit",
    "numRmaSig",
    "rmaEagerInit",
    "hostCftMode",
    "nvlsHostMode",
];

/// What a configuration asks of a communicator.
#[derive(Clone, Default)]
pub struct Wishes {
    non_blocking: Option<bool>,
    max_blocks: Option<u32>,
    mixes_graphs: Option<bool>,
    name: Option<String>,
}

impl Wishes {
    /// # Safety
    /// `config` is null, or as long as its first field says.
    pub unsafe fn read(config: *const Config) -> Result<Wishes> {
        let unset = Config {
            head: HEAD,
            blocking: UNSET,
            cluster_size: UNSET,
            min_blocks: UNSET,
            max_blocks: UNSET,
            net_name: null(),
            split_share: UNSET,
            traffic_class: UNSET,
            name: null(),
            before_graphs: [UNSET; _],
            graph_usage_mode: UNSET,
            after_graphs: [UNSET; _],
        };
        // SAFETY: as the caller promises.
        let it = unsafe { read_over(config, unset, "NCCL_CONFIG_INITIALIZER") }?;
        if ![UNSET, 0, 1].contains(&it.blocking) {
            return Err(Failure::argument(format_args!(
                "`blocking` is {}, not 0 or 1",
                it.blocking
            )));
        }
        if it.max_blocks != UNSET && it.max_blocks < 1 {
            return Err(Failure::argument(format_args!("`maxCTAs` is {}, below 1", it.max_blocks)));
        }
        let numbers = [
            ("cgaClusterSize", it.cluster_size),
            ("minCTAs", it.min_blocks),
            ("splitShare", it.split_share),
            ("trafficClass", it.traffic_class),
        ];
        let numbers = (numbers.into_iter())
            .chain(BEFORE_GRAPHS.into_iter().zip(it.before_graphs))
            .chain(AFTER_GRAPHS.into_iter().zip(it.after_graphs));
        let fields = numbers
            .map(|(name, value)| (name, value > 0))
            .chain([("netName", !it.net_name.is_null())]);
        warn_of_unused("ncclConfig_t", &fields.collect::<Vec<_>>());
        let given = |value: c_int| (value != UNSET).then_some(value);
        Ok(Wishes {
            non_blocking: given(it.blocking).map(|it| it == 0),
            max_blocks: given(it.max_blocks).map(|it| it as u32),
            // Modes 0 and 1 promise that no graph runs beside another call.
            mixes_graphs: given(it.graph_usage_mode).map(|it| !matches!(it, 0 | 1)),
            // SAFETY: a name is a C string.
            name: (!it.name.is_null())
                .then(|| unsafe { CStr::from_ptr(it.name) }.to_string_lossy().into_owned()),
        })
    }

    /// As in NCCL, the environment has the last word, here and in `options`.
    pub fn non_blocking(&self, otherwise: bool) -> bool {
        let blocking = msccl_base::variables::get("NCCL_COMM_BLOCKING")
            .and_then(|it| it.trim().parse::<u8>().ok());
        blocking.filter(|&it| it <= 1).map(|it| it == 0).or(self.non_blocking).unwrap_or(otherwise)
    }

    /// What these wishes make of `inherited`, which is the environment's or a parent's.
    pub fn options(&self, inherited: &Options) -> Options {
        let mut options = inherited.clone();
        options.max_ctas = self.max_blocks.or(options.max_ctas);
        if msccl_base::variables::get("NCCL_GRAPH_MIXING_SUPPORT").is_none() {
            options.mixes_graphs = self.mixes_graphs.or(options.mixes_graphs);
        }
        options.name.clone_from(&self.name);
        options
    }
}

#[repr(C)]
pub struct CallConfig {
    head: Head,
    /// Other vendors' options, which NCCL too passes over.
    _extensions: *const c_void,
    blocks: [c_int; BLOCK_FIELDS.len()],
    algorithms: *const c_char,
    _forces_algorithms: c_int,
    policy: c_int,
    profiler_tag: u64,
    launch_event: usize,
}

const BLOCK_FIELDS: [&str; 4] = ["minCTAs", "maxCTAs", "nvlsCTAs", "cgaClusterSize"];

impl CallConfig {
    /// Gives the event that is to be recorded for the call's launch, if any.
    ///
    /// # Safety
    /// As for [`Wishes::read`].
    pub unsafe fn read(config: *const CallConfig) -> Result<Option<usize>> {
        let unset = CallConfig {
            head: HEAD,
            _extensions: null(),
            blocks: [UNSET; _],
            algorithms: null(),
            _forces_algorithms: 1,
            policy: UNSET,
            profiler_tag: 0,
            launch_event: 0,
        };
        // SAFETY: as the caller promises, and the selection is null or a C string.
        let (it, selects) = unsafe {
            let it = read_over(config, unset, "NCCL_COLLCONFIG_INITIALIZER")?;
            let selects = it.algorithms.as_ref().is_some_and(|&first| first != 0);
            (it, selects)
        };
        let blocks: [_; BLOCK_FIELDS.len()] =
            std::array::from_fn(|at| (BLOCK_FIELDS[at], it.blocks[at] > 0));
        let others = [
            ("algSelection", selects),
            ("CTAPolicy", it.policy > 0),
            ("userProfilerTag", it.profiler_tag != 0),
        ];
        [&blocks[..], &others]
            .into_iter()
            .for_each(|fields| warn_of_unused("ncclCollConfig_t", fields));
        Ok((it.launch_event != 0).then_some(it.launch_event))
    }
}
