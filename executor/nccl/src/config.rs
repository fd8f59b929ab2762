//! `ncclConfig_t`. Releases only append to it, so only the start that all of them share is read.

use crate::status::{Failure, Result};
use msccl_executor::Options;
use std::ffi::{c_int, c_uint};

const MAGIC: c_uint = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    _version: c_uint,
    blocking: c_int,
    // The rest came with 2.17.
    _cluster_size: c_int,
    _min_blocks: c_int,
    max_blocks: c_int,
}

/// What a configuration asks of a communicator.
#[derive(Clone, Copy, Default)]
pub struct Wishes {
    max_blocks: Option<u32>,
}

impl Wishes {
    /// # Safety
    /// `config` is null, or as long as its first field says.
    pub unsafe fn read(config: *const Config) -> Result<Wishes> {
        if config.is_null() {
            return Ok(Wishes::default());
        }
        // SAFETY: each field is read only if `size` covers it.
        let (blocking, max_blocks) = unsafe {
            let size = (*config).size;
            if size < std::mem::offset_of!(Config, _cluster_size) || (*config).magic != MAGIC {
                return Err(Failure::argument("`config` is not from NCCL_CONFIG_INITIALIZER"));
            }
            let whole = size >= size_of::<Config>();
            ((*config).blocking, if whole { (*config).max_blocks } else { UNSET })
        };
        if ![UNSET, 0, 1].contains(&blocking) {
            return Err(Failure::argument(format_args!("`blocking` is {blocking}, not 0 or 1")));
        }
        match max_blocks {
            UNSET => Ok(Wishes::default()),
            1.. => Ok(Wishes { max_blocks: Some(max_blocks as u32) }),
            _ => Err(Failure::argument(format_args!("`maxCTAs` is {max_blocks}, below 1"))),
        }
    }

    /// As in NCCL, the environment has the last word.
    pub fn options(self) -> Result<Options> {
        let mut options = Options::from_env()?;
        options.max_blocks = options.max_blocks.or(self.max_blocks);
        Ok(options)
    }
}
