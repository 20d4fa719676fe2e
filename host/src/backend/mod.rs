//! The two back ends, behind traits that know only addresses and bytes.

#[cfg(feature = "cuda")]
pub mod cuda;
pub mod emulator;

use std::ffi::c_void;
use std::time::Duration;

use fusedstep_kernels::abi::{Batch, Matrix, TensorMap};
use fusedstep_kernels::kernel::{Entry, Grid};

use crate::Result;

/// A `CUstream`. The emulator runs work as it is queued, and has no use for one.
#[derive(Clone, Copy)]
pub struct RawStream(pub *mut c_void);

// SAFETY: a handle that only the driver follows, and the driver is thread-safe.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}

/// Where an allocation lives.
#[derive(Clone, Copy)]
pub enum Space {
    Device,
    /// Host memory that kernels can write, at the same address.
    Mapped,
}

/// The properties of a device that decide which kernels run, and how work is divided among blocks.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub multiprocessors: u32,
    /// The size of the L2 cache: 50 MiB on an H100, and as little as 2 MiB on consumer cards.
    pub l2_bytes: usize,
    /// The shared memory that the blocks on one multiprocessor divide among them.
    pub shared_bytes_per_multiprocessor: u32,
    /// Whether it runs cooperative kernels.
    pub cooperative: bool,
    /// Whether it runs kernels whose target is Hopper.
    pub hopper: bool,
}

impl Abilities {
    /// The blocks of a kernel that the device holds at once. Registers set one limit, and on some
    /// GPUs shared memory sets a lower one.
    pub fn resident_blocks(&self, kernel: &Entry) -> u32 {
        /// The shared memory that the driver takes for each block.
        const RESERVED_BYTES: u32 = 1024;
        let block_bytes = kernel.bounds.shared_bytes + RESERVED_BYTES;
        let fitting = self.shared_bytes_per_multiprocessor / block_bytes;
        fitting.max(1).min(kernel.bounds.min_blocks) * self.multiprocessors
    }
}

/// One device: a GPU or an emulator.
pub trait Backend: Send + Sync {
    fn name(&self) -> &str;

    fn abilities(&self) -> Abilities;

    /// Describes an aligned half-precision matrix that is not empty, or a batch of them, to Hopper's TMA.
    fn tensor_map(&self, matrix: Matrix, batch: Batch, box_rows: u32) -> Result<TensorMap>;

    /// Allocates a non-zero number of bytes, aligned to 256, or `None` if there is no room.
    fn allocate(&self, space: Space, bytes: usize) -> Result<Option<u64>>;

    /// Frees an allocation once queued work has finished with it.
    ///
    /// # Safety
    /// The arguments are those of a live allocation, and no more work will be queued on it.
    unsafe fn free(&self, space: Space, address: u64, bytes: usize);

    /// Compiles a kernel now, so that its first launch does not have to.
    fn load(&self, kernel: &'static Entry) -> Result<()>;

    fn new_queue(&self) -> Result<Box<dyn Queue>>;

    /// # Safety
    /// `raw` is a stream of this device that outlives the result.
    unsafe fn borrow_queue(&self, raw: RawStream) -> Result<Box<dyn Queue>>;

    fn new_event(&self) -> Result<Box<dyn Event>>;
}

/// One stream.
pub trait Queue: Send + Sync {
    fn raw(&self) -> RawStream;

    fn synchronize(&self) -> Result<()>;

    fn is_capturing(&self) -> Result<bool>;

    /// Queues a copy to the device. It may wait for the work that is already queued.
    ///
    /// # Safety
    /// Both ranges are live, and the queue is not capturing. A `source` in pinned memory stays
    /// unchanged until the queue has been waited for.
    unsafe fn upload(&self, target: u64, source: *const u8, bytes: usize) -> Result<()>;

    /// Like [`Self::upload`], but it does not wait, and `source` may change as soon as it returns.
    /// It is for tables and settings: a GPU has 8 MiB of pinned memory for such copies, and only a
    /// copy that finds all of it in use may wait.
    ///
    /// # Safety
    /// Both ranges are live, `source` is not pinned, and the queue is not capturing.
    unsafe fn upload_staged(&self, target: u64, source: *const u8, bytes: usize) -> Result<()>;

    /// Copies to the host, and waits for the copy.
    ///
    /// # Safety
    /// Both ranges are live, and the queue is not capturing.
    unsafe fn download(&self, target: *mut u8, source: u64, bytes: usize) -> Result<()>;

    /// # Safety
    /// The range is live, and the queue is not capturing.
    unsafe fn zero(&self, target: u64, bytes: usize) -> Result<()>;

    /// # Safety
    /// `args` points to the `size` bytes of the kernel's argument, and the launch meets the
    /// contract in [`fusedstep_kernels::abi`] each time that it runs.
    unsafe fn launch(
        &self,
        kernel: &'static Entry,
        grid: Grid,
        args: *const (),
        size: usize,
    ) -> Result<()>;

    fn begin_capture(&self) -> Result<()>;

    fn end_capture(&self) -> Result<Box<dyn Recording>>;

    /// The device's time for what `work` queues.
    fn time(&self, work: &mut dyn FnMut()) -> Result<Duration>;
}

/// A point in one queue that another can wait for, on the device.
pub trait Event: Send + Sync {
    /// Marks the end of the work that is on `queue` now.
    fn record(&self, queue: &dyn Queue) -> Result<()>;

    /// Makes `queue`'s later work wait until the last mark is reached. The host does not wait.
    fn hold(&self, queue: &dyn Queue) -> Result<()>;
}

/// The launches that a graph captured.
pub trait Recording: Send {
    /// # Safety
    /// All memory that the launches use is live, and `queue` is of their device and not capturing.
    unsafe fn replay(&self, queue: &dyn Queue) -> Result<()>;
}
