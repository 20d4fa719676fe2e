//! Where work runs.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::backend::Backend;
use crate::backend::emulator::Emulator;
use crate::{Error, Result};

/// A GPU, or the emulator. Clones are handles to the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    identity: Identity,
    backend: Box<dyn Backend>,
    allocated: AtomicUsize,
}

#[derive(PartialEq)]
enum Identity {
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    Gpu(u32),
    Emulator(u64),
}

impl Device {
    /// Opens GPU number `ordinal`, in the primary context that other CUDA libraries use too.
    ///
    /// The first call for a GPU starts its context, which then lasts as long as the process. Later
    /// calls are cheap, and share that context and its compiled kernels. Each result counts its own
    /// [`allocated_bytes`](Self::allocated_bytes).
    ///
    /// # Errors
    /// [`Error::NoGpu`], also when the `cuda` feature is off; [`Error::GpuTooOld`];
    /// [`Error::DriverTooOld`]. It never falls back to the emulator.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return Ok(Self::new(Identity::Gpu(ordinal), crate::backend::cuda::Cuda::open(ordinal)?));
        #[cfg(not(feature = "cuda"))]
        Err(Error::NoGpu { ordinal, reason: "build fusedstep with its `cuda` feature".into() })
    }

    /// A new device that runs the same kernels on the CPU, slowly, for tests.
    ///
    /// Each call makes a separate device. Clone one to share its buffers.
    ///
    /// Unoptimised, it is far slower still. To optimise only the kernels in debug builds and tests,
    /// put this in your workspace's `Cargo.toml`:
    ///
    /// ```toml
    /// [profile.dev.package.fusedstep-kernels]
    /// opt-level = 2
    /// debug = false
    /// debug-assertions = false
    /// ```
    pub fn emulator() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Ordering::Relaxed);
        Self::new(Identity::Emulator(number), Emulator { name: format!("emulator {number}") })
    }

    fn new(identity: Identity, backend: impl Backend + 'static) -> Self {
        Self(Arc::new(Shared {
            identity,
            backend: Box::new(backend),
            allocated: AtomicUsize::new(0),
        }))
    }

    /// Whether this is an emulator.
    pub fn is_emulator(&self) -> bool {
        matches!(self.0.identity, Identity::Emulator(_))
    }

    /// The bytes currently allocated through this handle and its clones.
    pub fn allocated_bytes(&self) -> usize {
        self.0.allocated.load(Ordering::Relaxed)
    }

    /// The GPU's number, unless this is an emulator.
    #[cfg(feature = "cudarc")]
    pub(crate) fn ordinal(&self) -> Option<usize> {
        match self.0.identity {
            Identity::Gpu(ordinal) => Some(ordinal as usize),
            Identity::Emulator(_) => None,
        }
    }

    pub(crate) fn allocation_counter(&self) -> &AtomicUsize {
        &self.0.allocated
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// Fails unless `what`, which is on this device, can be used on a stream of `other`.
    pub(crate) fn require_same(&self, other: &Self, what: &str) -> Result<()> {
        if self == other {
            return Ok(());
        }
        Err(Error::WrongDevice {
            tensor: what.into(),
            found: self.to_string(),
            expected: other.to_string(),
        })
    }
}

impl PartialEq for Device {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.identity == other.0.identity
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.backend().name())
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
