//! Views of memory that another library keeps alive only for work on one stream.

use crate::memory::{Owner, Region};
use crate::{Element, Error, Result, Stream, View, ViewMut};

impl<'a, T: Element> View<'a, T> {
    /// Borrows `len` elements of another library's memory, for work on `stream` only. See
    /// [`interop`](crate::interop).
    ///
    /// Any other stream, a [`Graph`](crate::Graph)'s included, refuses the view with
    /// [`Error::WrongStream`]. So unlike a view from [`from_raw`](Self::from_raw), it can be handed
    /// to safe code when the library frees its memory in the order of that stream.
    ///
    /// # Safety
    /// The elements are initialised and on the stream's device. They stay allocated until the work
    /// that is queued on `stream` with this view has finished, and no other work writes them while
    /// that runs. If the stream's owner can capture it, the stream is
    /// [refusing capture](Stream::refusing_capture).
    ///
    /// # Errors
    /// [`Error::BadAddress`] as for `from_raw`, and [`Error::Capturing`] on a graph's own stream.
    pub unsafe fn lent(stream: &'a Stream, address: u64, len: usize) -> Result<Self> {
        if stream.retains() {
            return Err(Error::Capturing { action: "lending memory for one call" });
        }
        // SAFETY: the caller's conditions cover work on `stream`, and `Lent` refuses all other work.
        let raw = unsafe { Self::from_raw(stream.device(), address, len) }?;
        Ok(Self::new(Region { owner: Owner::Lent(stream), ..raw.region }))
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    /// Like [`View::lent`], for writing.
    ///
    /// # Safety
    /// As for [`View::lent`]. The elements may be written, and no other work reads them meanwhile.
    /// On a GPU they need not be initialised.
    pub unsafe fn lent(stream: &'a Stream, address: u64, len: usize) -> Result<Self> {
        // SAFETY: the caller's conditions.
        unsafe { View::lent(stream, address, len) }.map(Self::new)
    }
}
