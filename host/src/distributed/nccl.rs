//! Collectives between GPUs. cudarc's own `Comm` is tied to one stream and one thread, so this
//! uses the layer beneath it.

use std::ffi::{CStr, c_int, c_void};
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, mem, panic, ptr, thread};

use cudarc::driver::CudaContext;
use cudarc::driver::result::ctx;
use cudarc::driver::sys::CUcontext;
use cudarc::nccl::result::{self as nccl, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t as Type, ncclRedOp_t::ncclSum};

use super::{Communicator, check_rank};
use crate::cudarc_stream::driver_error;
use crate::memory::{Owner, Region};
use crate::{Device, Error, Result, Stream, ViewMut, settings};

/// What the ranks of one [`Nccl`] group find each other by. One rank makes it, and you carry its
/// bytes to the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NcclId(pub [u8; 128]);

impl NcclId {
    /// A new group's id. The calling process starts listening for its ranks.
    ///
    /// # Errors
    /// [`Error::Nccl`], also if there is no `libnccl.so` to load.
    pub fn new() -> Result<Self> {
        load()?;
        let id = nccl::get_uniqueid().map_err(failed("ncclGetUniqueId"))?;
        Ok(Self(bytemuck::cast(id.internal)))
    }
}

/// A [`Communicator`] on NVIDIA's NCCL, with a GPU for each rank. Its calls do not wait, and a
/// [`Graph`](crate::Graph) can hold them. Clones are handles to the same rank, and dropping the
/// last may wait for the other ranks to drop theirs.
///
/// Give each GPU its own process. Threads share the driver's locks, so one thread that frees memory
/// or compiles a kernel while another has yet to launch its side of a collective can deadlock both.
///
/// ```no_run
/// use fusedstep::Device;
/// use fusedstep::distributed::{Nccl, NcclId};
///
/// # let from_launcher = || (NcclId([0; 128]), 0, 2);
/// // One process called `NcclId::new`, and your launcher passed its bytes to the others.
/// let (id, rank, size) = from_launcher();
/// // SAFETY: every rank runs this program, and so makes the same calls.
/// let ranks = unsafe { Nccl::join(&Device::cuda(rank as u32)?, id, rank, size) }?;
/// // Build an optimizer with `.sharded(ranks)`, and train.
/// # Ok::<(), fusedstep::Error>(())
/// ```
#[derive(Clone)]
pub struct Nccl(Arc<Member>);

struct Member {
    /// NCCL allows one thread at a time.
    handle: Mutex<Handle>,
    /// Keeps the context alive.
    device: Device,
    rank: usize,
    size: usize,
}

struct Handle {
    group: sys::ncclComm_t,
    context: CUcontext,
}

// SAFETY: any thread may use a context, and a communicator as long as no other is.
unsafe impl Send for Handle {}

impl Handle {
    /// Makes its context current until the guard drops.
    fn enter(&self) -> Result<CallersContext> {
        let callers = CallersContext::save()?;
        // SAFETY: it is the primary context of the member's device.
        unsafe { ctx::set_current(self.context) }.map_err(driver_error("cuCtxSetCurrent"))?;
        Ok(callers)
    }
}

impl Nccl {
    /// Joins the group `id` as `rank` of `size`, and waits for all the others to join.
    ///
    /// # Safety
    /// All ranks make the same collective calls in the same order. NCCL does not check this, and a
    /// call that meets a different one may overrun its buffers. The calls are an optimizer's
    /// `build`, `step`, `save` and `load`, replays of its steps,
    /// [`copy_from_first`](super::copy_from_first), and those of [`Communicator`], whose lengths
    /// and roots must match too. A step that one rank captures in a graph is captured on all, and all
    /// then replay it together: NCCL cannot pair a replay with an eager call.
    ///
    /// # Errors
    /// [`Error::Nccl`], also if there is no `libnccl.so` to load or two ranks share a GPU.
    pub unsafe fn join(device: &Device, id: NcclId, rank: usize, size: usize) -> Result<Self> {
        settings::require("size", size, c_int::try_from(size).is_ok(), "less than 2³¹")?;
        check_rank("rank", rank, size)?;
        let ordinal = device.ordinal().ok_or_else(|| Error::Nccl {
            call: "ncclCommInitRank",
            detail: format!("{device} is not a GPU; use `InProcess`"),
        })?;
        load()?;
        let _restore = CallersContext::save()?;
        // This makes the context current, which is how NCCL learns the GPU.
        let context =
            CudaContext::new(ordinal).map_err(driver_error("cuDevicePrimaryCtxRetain"))?;
        let (mut group, id) =
            (ptr::null_mut(), sys::ncclUniqueId { internal: bytemuck::cast(id.0) });
        // SAFETY: `group` can be written, and the numbers are in range.
        unsafe { nccl::comm_init_rank(&mut group, size as c_int, id, rank as c_int) }
            .map_err(failed("ncclCommInitRank"))?;
        let handle = Mutex::new(Handle { group, context: context.cu_ctx() });
        Ok(Self(Arc::new(Member { handle, device: device.clone(), rank, size })))
    }

    /// Calls `queue` with NCCL's names for the communicator and for `stream`.
    fn on(
        &self,
        stream: &Stream,
        queue: impl FnOnce(sys::ncclComm_t, sys::cudaStream_t) -> Result<()>,
    ) -> Result<()> {
        self.0.device.require_same(stream.device(), "the communicator")?;
        let raw = stream.queue()?.raw().0;
        stream.retain(&self.0);
        let handle = self.0.handle.lock().unwrap_or_else(PoisonError::into_inner);
        let _restore = handle.enter()?;
        queue(handle.group, raw.cast())
    }
}

impl Communicator for Nccl {
    fn rank(&self) -> usize {
        self.0.rank
    }

    fn size(&self) -> usize {
        self.0.size
    }

    fn sum(&self, stream: &Stream, values: ViewMut<'_, f32>, root: Option<usize>) -> Result<()> {
        check_rank("root", root.unwrap_or(0), self.0.size)?;
        let (data, len) = (address(stream, values.region())?, values.len());
        // SAFETY: the view is `len` elements on this GPU, borrowed for writing, and `join`'s caller
        // vouched for the other ranks' calls.
        self.on(stream, |group, raw| unsafe {
            match root {
                None => nccl::all_reduce(data, data, len, Type::ncclFloat32, ncclSum, group, raw)
                    .map_err(failed("ncclAllReduce")),
                Some(root) => {
                    let root = root as c_int;
                    nccl::reduce(data, data, len, Type::ncclFloat32, ncclSum, root, group, raw)
                        .map_err(failed("ncclReduce"))
                }
            }
            .map(drop)
        })
    }

    fn broadcast(
        &self,
        stream: &Stream,
        mut views: &mut dyn Iterator<Item = (usize, ViewMut<'_, u8>)>,
    ) -> Result<()> {
        self.on(stream, |group, raw| {
            let batch = Batch::start()?;
            let queued = (&mut views).try_for_each(|(root, bytes)| {
                let root = check_rank("root", root, self.0.size)? as c_int;
                let data = address(stream, bytes.region())?;
                // SAFETY: as in `sum`, and the view is borrowed beyond the batch's end.
                unsafe {
                    nccl::broadcast(data, data, bytes.len(), Type::ncclUint8, root, group, raw)
                }
                .map(drop)
                .map_err(failed("ncclBroadcast"))
            });
            queued.and(batch.end())
        })
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Nccl(rank {} of {} on {})", self.0.rank, self.0.size, self.0.device)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let handle = self.handle.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (group, _restore) = (handle.group, handle.enter());
        // SAFETY: the handle is ours, and every graph that used it has gone. Destroying lets queued
        // work finish, which after a panic the other ranks may never join.
        let _ = unsafe {
            if thread::panicking() { nccl::comm_abort(group) } else { nccl::comm_destroy(group) }
        };
    }
}

/// Calls that NCCL holds back, to merge into a few launches. It ends even after a panic, or the
/// thread's later calls would all succeed and never run.
struct Batch;

impl Batch {
    fn start() -> Result<Self> {
        nccl::group_start().map(|_| Self).map_err(failed("ncclGroupStart"))
    }

    fn end(self) -> Result<()> {
        mem::forget(self);
        nccl::group_end().map(drop).map_err(failed("ncclGroupEnd"))
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        let _ = nccl::group_end();
    }
}

/// Makes the thread's current context current again when it is dropped.
struct CallersContext(CUcontext);

impl CallersContext {
    fn save() -> Result<Self> {
        let current = ctx::get_current().map_err(driver_error("cuCtxGetCurrent"))?;
        Ok(Self(current.unwrap_or(ptr::null_mut())))
    }
}

impl Drop for CallersContext {
    fn drop(&mut self) {
        // SAFETY: puts back what the caller had: a context of theirs, or none.
        let _ = unsafe { ctx::set_current(self.0) };
    }
}

/// Checks `region` for work on `stream`, whose graph, if it has one, now keeps it alive.
fn address(stream: &Stream, region: Region<'_>) -> Result<*mut c_void> {
    region.require_suits(stream, "the view")?;
    if let Owner::Library(allocation) = region.owner {
        stream.retain(allocation);
    }
    Ok(region.address as *mut c_void)
}

/// cudarc panics if it cannot load a library, and has no way to ask first that suits every kind
/// of linking.
fn load() -> Result<()> {
    panic::catch_unwind(nccl::get_nccl_version).map(drop).map_err(|_| Error::Nccl {
        call: "loading NCCL",
        detail: "there is no `libnccl.so` on the library path; if you have only `libnccl.so.2`, \
                 link to it under that name from a folder in LD_LIBRARY_PATH"
            .into(),
    })
}

fn failed(call: &'static str) -> impl Fn(NcclError) -> Error {
    move |NcclError(code)| {
        // SAFETY: NCCL gives a static C string for every code.
        let text = unsafe { CStr::from_ptr(sys::ncclGetErrorString(code)) }.to_string_lossy();
        Error::Nccl { call, detail: format!("{code:?}, {text}") }
    }
}
