//! Values that C names by an `int`. No number is used twice, so a stale one is an error.

use crate::status::{Failure, Result};
use std::collections::BTreeMap;
use std::ffi::c_int;

pub struct Numbered<T> {
    values: BTreeMap<c_int, T>,
    next: c_int,
}

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Numbered<T> {
    pub const fn new() -> Self {
        Numbered { values: BTreeMap::new(), next: 0 }
    }

    pub fn insert(&mut self, value: T) -> Result<c_int> {
        let next = self.next.checked_add(1).ok_or_else(|| Failure::usage("no handles are left"))?;
        self.values.insert(self.next, value);
        Ok(std::mem::replace(&mut self.next, next))
    }

    pub fn get(&self, number: c_int) -> Option<&T> {
        self.values.get(&number)
    }

    pub fn get_mut(&mut self, number: c_int) -> Option<&mut T> {
        self.values.get_mut(&number)
    }

    pub fn remove(&mut self, number: c_int) -> Option<T> {
        self.values.remove(&number)
    }
}
