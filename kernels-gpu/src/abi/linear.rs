//! Arguments of the element-wise linear operations. A tensor whose `x` is absent is left out.

use super::{Chunk, Column, Flag, Ptr, Scalar};

/// Clipping by a norm that an earlier kernel found.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Clip {
    /// The norm. Without one, nothing is clipped.
    pub norm: Option<Ptr<f32>>,
    /// The largest norm to let through.
    pub max_norm: Scalar,
    /// Added to the norm before dividing by it.
    pub epsilon: f32,
}

impl Clip {
    /// No clipping.
    pub const NONE: Self = Self { norm: None, max_norm: Scalar::Host(0.0), epsilon: 0.0 };

    /// The factor that clips, and whether the norm is finite.
    ///
    /// # Safety
    /// The norm and the limit are live, and no thread is writing them.
    #[inline(always)]
    pub(crate) unsafe fn factor(&self) -> (f32, bool) {
        let Some(norm) = self.norm else { return (1.0, true) };
        // SAFETY: the caller's conditions.
        let (norm, max_norm) = unsafe { (norm.read(0), self.max_norm.get()) };
        (crate::rules::norm::clip_factor(norm, max_norm, self.epsilon), norm.is_finite())
    }
}

/// `out = x·factor`, clipped.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ScaleArgs {
    pub chunks: Ptr<Chunk>,
    pub x: Column,
    pub out: Column,
    pub factor: Scalar,
    /// Clipping works in place: with a norm, `out` is `x`, and a factor of 1 skips the pass.
    pub clip: Clip,
    /// Write nothing if the norm in `clip` is not finite.
    pub skip_non_finite_norm: bool,
    /// Raised when a stored result is not finite.
    pub overflow: Flag,
    /// Copy non-finite elements instead of multiplying them.
    pub keep_non_finite: bool,
}

/// [`ScaleArgs`], and the sum of squares of `x` too. Nothing is skipped or clipped.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ScaleNormArgs {
    /// What to scale.
    pub scale: ScaleArgs,
    /// Receives one sum for each block.
    pub squares: Ptr<f32>,
}

/// `out = a·x + b·y`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct AxpbyArgs {
    pub chunks: Ptr<Chunk>,
    pub x: Column,
    pub y: Column,
    pub out: Column,
    pub a: Scalar,
    pub b: Scalar,
    /// Raised when a checked input is not finite.
    pub overflow: Flag,
    pub check_x: bool,
    pub check_y: bool,
}

/// `out = 0`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs)]
pub struct ZeroArgs {
    pub chunks: Ptr<Chunk>,
    pub out: Column,
}
