//! Making our context current for the length of a call.

use std::ptr;

use super::driver::{self, Handle, call};
use crate::Result;

/// Holds a context current on this thread, then restores the caller's.
///
/// It also relaxes the thread's capture mode, so that allocating or compiling does not invalidate
/// a capture that someone else has under way.
pub struct Current {
    /// The caller's context, if it was another.
    previous: Option<Handle>,
    capture_mode: u32,
}

impl Current {
    /// # Safety
    /// `context` outlives the guard.
    pub unsafe fn enter(context: Handle) -> Result<Self> {
        let (mut previous, mut capture_mode) = (ptr::null_mut(), driver::CAPTURE_MODE_RELAXED);
        call!(cuCtxGetCurrent(&mut previous))?;
        call!(cuThreadExchangeStreamCaptureMode(&mut capture_mode))?;
        let guard =
            Self { previous: Some(previous).filter(|&other| other != context), capture_mode };
        if guard.previous.is_some() {
            // SAFETY: the caller's condition.
            unsafe { call!(cuCtxSetCurrent(context)) }?;
        }
        Ok(guard)
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        let _ = driver::cuThreadExchangeStreamCaptureMode(&mut self.capture_mode);
        if let Some(previous) = self.previous {
            // SAFETY: puts back what the caller had: a context of theirs, or none.
            let _ = unsafe { driver::cuCtxSetCurrent(previous) };
        }
    }
}
