//! The CUDA driver, called directly as another library would.

use std::ffi::c_void;
use std::ptr;

use fusedstep::{Device, Stream};

pub type Handle = *mut c_void;

const NON_BLOCKING: u32 = 1;
const NOT_READY: i32 = 600;

unsafe extern "C" {
    pub safe fn cuDeviceGet(device: &mut i32, ordinal: i32) -> i32;
    pub safe fn cuDevicePrimaryCtxRetain(context: &mut Handle, device: i32) -> i32;
    pub safe fn cuCtxCreate_v2(context: &mut Handle, flags: u32, device: i32) -> i32;
    pub fn cuCtxDestroy_v2(context: Handle) -> i32;
    pub safe fn cuCtxGetCurrent(context: &mut Handle) -> i32;
    pub fn cuCtxSetCurrent(context: Handle) -> i32;
    pub safe fn cuStreamCreate(stream: &mut Handle, flags: u32) -> i32;
    pub fn cuStreamDestroy_v2(stream: Handle) -> i32;
    pub fn cuStreamQuery(stream: Handle) -> i32;
    pub fn cuLaunchHostFunc(
        stream: Handle,
        function: unsafe extern "C" fn(Handle),
        data: Handle,
    ) -> i32;
    pub fn cuMemsetD32Async(address: u64, bits: u32, len: usize, stream: Handle) -> i32;
    pub fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> i32;
    pub fn cuStreamEndCapture(stream: Handle, graph: &mut Handle) -> i32;
    pub fn cuGraphInstantiateWithFlags(executable: &mut Handle, graph: Handle, flags: u64) -> i32;
    pub fn cuGraphLaunch(executable: Handle, stream: Handle) -> i32;
    pub fn cuGraphDestroy(graph: Handle) -> i32;
    pub fn cuGraphExecDestroy(executable: Handle) -> i32;
}

#[track_caller]
pub fn ok(status: i32) {
    assert_eq!(status, 0, "the driver returned an error");
}

/// The handle that `create` writes.
#[track_caller]
pub fn made(create: impl FnOnce(&mut Handle) -> i32) -> Handle {
    let mut handle = ptr::null_mut();
    ok(create(&mut handle));
    handle
}

/// The driver's name for the device under test. Opening that starts the driver.
pub fn gpu() -> i32 {
    let mut gpu = 0;
    crate::support::device();
    ok(cuDeviceGet(&mut gpu, fusedstep_tests::gpu_ordinal().unwrap() as i32));
    gpu
}

/// Makes the primary context current on this thread, as the CUDA runtime would.
pub fn enter_primary_context() {
    let gpu = gpu();
    // SAFETY: the context is retained, and never released.
    ok(unsafe { cuCtxSetCurrent(made(|context| cuDevicePrimaryCtxRetain(context, gpu))) });
}

/// Whether work on the stream has yet to finish.
pub fn is_busy(stream: &Stream) -> bool {
    // SAFETY: the stream is live.
    match unsafe { cuStreamQuery(stream.as_raw()) } {
        NOT_READY => true,
        status => {
            ok(status);
            false
        }
    }
}

/// A non-blocking stream that the library did not make, in the current context.
pub struct ForeignStream(Handle);

impl ForeignStream {
    pub fn new() -> Self {
        Self(made(|stream| cuStreamCreate(stream, NON_BLOCKING)))
    }

    /// Lends it to the library for the length of `work`.
    pub fn lend(
        &self,
        device: &Device,
        work: impl FnOnce(&Stream) -> fusedstep::Result<()>,
    ) -> fusedstep::Result<()> {
        // SAFETY: the stream outlives the wrapper, which stays on this thread. A test that captures
        // from it destroys its graph first.
        work(&unsafe { Stream::from_raw(device, self.0) }?)
    }
}

impl Drop for ForeignStream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and no longer lent.
        unsafe { cuStreamDestroy_v2(self.0) };
    }
}
