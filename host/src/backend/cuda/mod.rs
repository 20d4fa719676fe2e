//! NVIDIA GPUs. No other module names `cust` or the driver.

mod context;
mod current;
mod driver;
mod hopper;
mod in_flight;
mod queue;
mod staging;

use std::ptr;

use fusedstep_kernels::abi::{Batch, Matrix, TensorMap};
use fusedstep_kernels::kernel::Entry;

use self::context::Context;
use self::driver::call;
use self::queue::{CudaEvent, CudaQueue};
use super::{Abilities, Backend, Event, Queue, RawStream, Space};
use crate::{Error, Result};

pub struct Cuda(&'static Context);

impl Cuda {
    pub fn open(ordinal: u32) -> Result<Self> {
        Context::get(ordinal).map(Self)
    }
}

impl Backend for Cuda {
    fn name(&self) -> &str {
        &self.0.name
    }

    fn abilities(&self) -> Abilities {
        self.0.abilities
    }

    fn tensor_map(&self, matrix: Matrix, batch: Batch, box_rows: u32) -> Result<TensorMap> {
        let _current = self.0.enter()?;
        let hopper = self.0.hopper.as_ref().expect("only Hopper's kernels take tensor maps");
        hopper.tensor_map(matrix, batch, box_rows)
    }

    fn allocate(&self, space: Space, bytes: usize) -> Result<Option<u64>> {
        let _current = self.0.enter()?;
        let mut address = 0;
        let result = match space {
            Space::Device => call!(cuMemAlloc_v2(&mut address, bytes)),
            Space::Mapped => {
                call!(cuMemHostAlloc(&mut address, bytes, driver::HOST_ALLOC_DEVICE_MAP))
            }
        };
        match result {
            Err(Error::Driver { code, .. }) if code == driver::OUT_OF_MEMORY.0 => Ok(None),
            result => result.map(|()| Some(address)),
        }
    }

    unsafe fn free(&self, space: Space, address: u64, _: usize) {
        let Ok(current) = self.0.enter() else { return };
        self.0.in_flight.wait(&current);
        // SAFETY: the caller's conditions, and the work that was queued has finished.
        let _ = unsafe {
            match space {
                Space::Device => driver::cuMemFree_v2(address),
                Space::Mapped => driver::cuMemFreeHost(address as driver::Handle),
            }
        };
    }

    fn load(&self, kernel: &'static Entry) -> Result<()> {
        self.0.function(&self.0.enter()?, kernel).map(drop)
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(CudaQueue::new(self.0)?))
    }

    unsafe fn borrow_queue(&self, raw: RawStream) -> Result<Box<dyn Queue>> {
        let _current = self.0.enter()?;
        let mut context = ptr::null_mut();
        // SAFETY: the caller vouches that `raw` is a live stream.
        unsafe { call!(cuStreamGetCtx(raw.0, &mut context)) }?;
        if context != self.0.raw() {
            return Err(Error::WrongDevice {
                tensor: "the `Device`".into(),
                found: format!("the primary context of {}", self.name()),
                expected: "another context".into(),
            });
        }
        // SAFETY: the caller's conditions, and the context is the same.
        Ok(Box::new(unsafe { CudaQueue::borrow(self.0, raw) }))
    }

    fn new_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(CudaEvent::new(self.0, driver::EVENT_WITHOUT_TIMING)?))
    }
}
