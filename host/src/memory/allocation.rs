//! Allocating, with an error rather than an abort when there is no room.

use std::sync::atomic::Ordering;

use fusedstep_kernels::abi::Ptr;

use crate::backend::Space;
use crate::{Device, Error, Result};

/// Bytes that are freed when their owner and every graph that uses them have gone.
pub struct Allocation {
    /// Dangling, but not null, if there are no bytes.
    pub(super) start: Ptr<u8>,
    pub(super) bytes: usize,
    space: Space,
    pub device: Device,
}

impl Allocation {
    /// Memory with no particular contents. `what` names it in the error if there is no room.
    pub(super) fn new(
        space: Space,
        device: &Device,
        what: &'static str,
        wanted: u128,
    ) -> Result<Self> {
        let no_room = || Error::OutOfMemory { what, bytes: wanted, device: device.to_string() };
        let bytes = isize::try_from(wanted).map_err(|_| no_room())? as usize;
        let address = match bytes {
            0 => 0,
            _ => device.backend().allocate(space, bytes)?.ok_or_else(no_room)?,
        };
        device.allocation_counter().fetch_add(bytes, Ordering::Relaxed);
        Ok(Self { start: Ptr::new(address), bytes, space, device: device.clone() })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes != 0 {
            // SAFETY: these are the allocation's arguments, and nothing else refers to it.
            unsafe { self.device.backend().free(self.space, self.start.address(), self.bytes) };
            self.device.allocation_counter().fetch_sub(self.bytes, Ordering::Relaxed);
        }
    }
}

/// An empty vector with room for `len` values, or an error rather than an abort.
pub fn host_vec<T>(what: &'static str, len: usize) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let bytes = len as u128 * size_of::<T>() as u128;
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory {
        what,
        bytes,
        device: "the host".into(),
    })?;
    Ok(values)
}
