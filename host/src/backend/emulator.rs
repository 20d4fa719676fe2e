//! The emulator: host memory, and work that runs on the calling thread as it is queued.

use std::alloc::{self, Layout};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fusedstep_kernels::abi::{Batch, Matrix, TensorMap};
use fusedstep_kernels::emulator::{self, Machine};
use fusedstep_kernels::kernel::{Entry, Grid};

use super::{Abilities, Backend, Event, Queue, RawStream, Recording, Space};
use crate::{Error, Result};

/// Held for every access to emulated memory. A graph writes buffers that it does not borrow, so
/// without it two threads could race.
static MACHINE: Mutex<Machine> = Mutex::new(Machine::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn layout(bytes: usize) -> Option<Layout> {
    Layout::from_size_align(bytes, 256).ok()
}

pub struct Emulator {
    pub name: String,
}

impl Backend for Emulator {
    fn name(&self) -> &str {
        &self.name
    }

    /// An H100's, but with only four multiprocessors. Small tests then reach the large tiles, and
    /// blocks that take several jobs.
    fn abilities(&self) -> Abilities {
        Abilities {
            multiprocessors: 4,
            l2_bytes: 50 << 20,
            shared_bytes_per_multiprocessor: 228 << 10,
            cooperative: true,
            hopper: true,
        }
    }

    fn tensor_map(&self, matrix: Matrix, batch: Batch, box_rows: u32) -> Result<TensorMap> {
        Ok(emulator::tensor_map(matrix, batch, box_rows))
    }

    fn allocate(&self, _: Space, bytes: usize) -> Result<Option<u64>> {
        let Some(layout) = layout(bytes).filter(|_| bytes != 0) else { return Ok(None) };
        // SAFETY: the size is not zero.
        let Some(memory) = ptr::NonNull::new(unsafe { alloc::alloc(layout) }) else {
            return Ok(None);
        };
        // SAFETY: those bytes were just allocated. They become NaNs, so a stray read shows.
        unsafe { memory.write_bytes(0xff, bytes) };
        Ok(Some(memory.as_ptr() as u64))
    }

    unsafe fn free(&self, _: Space, address: u64, bytes: usize) {
        if let Some(layout) = layout(bytes) {
            // SAFETY: the caller's conditions, and no work is ever left queued.
            unsafe { alloc::dealloc(address as *mut u8, layout) };
        }
    }

    fn load(&self, _: &'static Entry) -> Result<()> {
        Ok(())
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Inline::default()))
    }

    unsafe fn borrow_queue(&self, _: RawStream) -> Result<Box<dyn Queue>> {
        self.new_queue()
    }

    fn new_event(&self) -> Result<Box<dyn Event>> {
        Ok(Box::new(AlreadyPassed))
    }
}

struct AlreadyPassed;

impl Event for AlreadyPassed {
    fn record(&self, _: &dyn Queue) -> Result<()> {
        Ok(())
    }

    fn hold(&self, _: &dyn Queue) -> Result<()> {
        Ok(())
    }
}

/// # Safety
/// As for [`Queue::launch`].
unsafe fn run(
    machine: &mut Machine,
    kernel: &'static Entry,
    grid: Grid,
    args: *const (),
) -> Result<()> {
    // SAFETY: the caller's conditions.
    unsafe { machine.launch(kernel, grid, args) }
        .map_err(|fault| Error::Emulator { kernel: kernel.name, detail: fault.to_string() })
}

struct Launch {
    kernel: &'static Entry,
    grid: Grid,
    /// A copy of the argument, padding included, aligned for any argument.
    args: Vec<MaybeUninit<u128>>,
}

impl Recording for Vec<Launch> {
    unsafe fn replay(&self, _: &dyn Queue) -> Result<()> {
        let mut machine = lock(&MACHINE);
        // SAFETY: each launch was vouched for when it was recorded, and its memory is live.
        self.iter().try_for_each(|launch| unsafe {
            run(&mut machine, launch.kernel, launch.grid, launch.args.as_ptr().cast())
        })
    }
}

#[derive(Default)]
struct Inline {
    captured: Mutex<Option<Vec<Launch>>>,
}

impl Queue for Inline {
    fn raw(&self) -> RawStream {
        RawStream(ptr::null_mut())
    }

    fn synchronize(&self) -> Result<()> {
        drop(lock(&MACHINE));
        Ok(())
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(lock(&self.captured).is_some())
    }

    unsafe fn upload(&self, target: u64, source: *const u8, bytes: usize) -> Result<()> {
        let _exclusive = lock(&MACHINE);
        // SAFETY: the caller's conditions.
        unsafe { ptr::copy(source, target as *mut u8, bytes) };
        Ok(())
    }

    unsafe fn upload_staged(&self, target: u64, source: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's conditions, and here every copy is made at once.
        unsafe { self.upload(target, source, bytes) }
    }

    unsafe fn download(&self, target: *mut u8, source: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's conditions; here both sides are host memory.
        unsafe { self.upload(target as u64, source as *const u8, bytes) }
    }

    unsafe fn zero(&self, target: u64, bytes: usize) -> Result<()> {
        let _exclusive = lock(&MACHINE);
        // SAFETY: the caller's conditions.
        unsafe { (target as *mut u8).write_bytes(0, bytes) };
        Ok(())
    }

    unsafe fn launch(
        &self,
        kernel: &'static Entry,
        grid: Grid,
        args: *const (),
        size: usize,
    ) -> Result<()> {
        if let Some(launches) = &mut *lock(&self.captured) {
            let mut copy = vec![MaybeUninit::uninit(); size.div_ceil(size_of::<u128>())];
            // SAFETY: `args` has `size` bytes, and `copy` at least as many.
            unsafe { ptr::copy_nonoverlapping(args.cast::<u8>(), copy.as_mut_ptr().cast(), size) };
            launches.push(Launch { kernel, grid, args: copy });
            return Ok(());
        }
        // SAFETY: the caller's conditions.
        unsafe { run(&mut lock(&MACHINE), kernel, grid, args) }
    }

    fn begin_capture(&self) -> Result<()> {
        *lock(&self.captured) = Some(Vec::new());
        Ok(())
    }

    fn end_capture(&self) -> Result<Box<dyn Recording>> {
        Ok(Box::new(lock(&self.captured).take().unwrap_or_default()))
    }

    fn time(&self, work: &mut dyn FnMut()) -> Result<Duration> {
        let start = Instant::now();
        work();
        Ok(start.elapsed())
    }
}
