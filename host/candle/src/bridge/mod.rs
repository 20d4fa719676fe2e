//! Lends candle's stream and tensors to fusedstep. All the crate's unsafe code is here.

#[cfg(feature = "cuda")]
mod cuda;
mod loan;
mod locks;

use std::sync::LazyLock;

use candle_core::{CpuStorage, Device, DeviceLocation, Storage};
use fusedstep::{Stream, TensorMut, TensorRef};

pub use self::loan::Loan;
use self::loan::Memory;
use self::locks::{Access, Guard};
use crate::{Error, Result};

/// The fusedstep device that works on `device`'s tensors: the same GPU, or for the CPU an emulator.
///
/// You need it only to make an object for an option, such as a shared [`fusedstep::LossScaler`].
///
/// # Errors
/// [`Error::UnsupportedDevice`] for Metal, and for a GPU without this crate's `cuda` feature.
pub fn open_device(device: &Device) -> Result<fusedstep::Device> {
    static EMULATOR: LazyLock<fusedstep::Device> = LazyLock::new(fusedstep::Device::emulator);
    let remedy = match device.location() {
        DeviceLocation::Cpu => return Ok(EMULATOR.clone()),
        DeviceLocation::Cuda { gpu_id } if cfg!(feature = "cuda") => {
            return Ok(fusedstep::Device::cuda(gpu_id as u32)?);
        }
        DeviceLocation::Cuda { .. } => "build fusedstep-candle with its `cuda` feature",
        DeviceLocation::Metal { .. } => "use an NVIDIA GPU or the CPU",
    };
    Err(Error::UnsupportedDevice { device: format!("{device:?}"), remedy })
}

/// One of candle's devices, with its stream in fusedstep's form.
pub struct Bridge {
    stream: Stream,
    /// Owns the stream that `stream` borrows, so it is dropped last.
    device: Device,
}

impl Bridge {
    pub fn new(device: &Device) -> Result<Self> {
        let ours = open_device(device)?;
        let stream = match device {
            #[cfg(feature = "cuda")]
            // SAFETY: `self.device` keeps the stream alive, and each launch first checks that it is
            // not being captured. Only a capture begun on another thread just after that check
            // escapes, as it does from candle's own operations.
            Device::Cuda(gpu) => unsafe {
                Stream::from_raw(&ours, gpu.cuda_stream().cu_stream().cast())
            },
            _ => Stream::new(&ours),
        }?;
        Ok(Self { stream: stream.refusing_capture(), device: device.clone() })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Gives `work` a view of each tensor, for work that it queues on [`Self::stream`].
    ///
    /// Tensors may share storage. Their views then overlap, and fusedstep refuses to write them.
    pub fn lend<T>(
        &self,
        written: &[Loan<'_>],
        read: &[Option<Loan<'_>>],
        work: impl FnOnce(Vec<TensorMut<'_>>, Vec<Option<TensorRef<'_>>>) -> fusedstep::Result<T>,
    ) -> Result<T> {
        let loans = || {
            let written = written.iter().map(|loan| (loan, Access::Write));
            written.chain(read.iter().flatten().map(|loan| (loan, Access::Read)))
        };
        loans().try_for_each(|(loan, _)| loan.check_device(&self.device))?;
        let (mut guards, guard_of) =
            locks::lock_all(loans().map(|(loan, use_)| (loan.tensor, use_)));

        self.with_memory(&mut guards, |memory| {
            let mut memory = guard_of.iter().map(|&guard| memory[guard]);
            let device = self.stream.device();
            let mut next = || memory.next().flatten();
            // SAFETY: each is the memory of that tensor's storage, which is on `device`. It stays
            // locked, for writing if it is written, until `work` has returned. By then the
            // emulator has finished, and a GPU's work is queued ahead of any later release. The
            // exception is `Device::new_cuda`, where a drop on another thread frees on another
            // stream. There we need what candle's own operations do: see `Optimizer::step`.
            let (written, read) = unsafe {
                let written = written.iter().map(|loan| loan.view_mut(device, next()));
                let written = written.collect::<Result<_>>()?;
                let read = read.iter().map(|loan| loan.map(|loan| loan.view(device, next())));
                (written, read.map(Option::transpose).collect::<Result<_>>()?)
            };
            Ok(work(written, read)?)
        })
    }

    /// Gives `work` the memory of each storage, or `None` for one that we cannot use.
    fn with_memory<T>(
        &self,
        guards: &mut [Guard<'_>],
        work: impl FnOnce(&[Option<Memory>]) -> Result<T>,
    ) -> Result<T> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(gpu) = &self.device {
            return cuda::with_memory(&gpu.cuda_stream(), guards, work);
        }
        work(&guards.iter_mut().map(host_memory).collect::<Vec<_>>())
    }
}

fn host_memory(guard: &mut Guard<'_>) -> Option<Memory> {
    macro_rules! memory {
        ($storage:expr, $pointer:ident) => {
            match $storage {
                Storage::Cpu(CpuStorage::F32(values)) => memory!(@ values.$pointer),
                Storage::Cpu(CpuStorage::F16(values)) => memory!(@ values.$pointer),
                Storage::Cpu(CpuStorage::BF16(values)) => memory!(@ values.$pointer),
                _ => None,
            }
        };
        (@ $values:ident.$pointer:ident) => {
            Some(Memory { bytes: size_of_val(&$values[..]), address: $values.$pointer() as u64 })
        };
    }
    match guard {
        Guard::Read(storage) => memory!(&**storage, as_ptr),
        Guard::Write(storage) => memory!(&mut **storage, as_mut_ptr),
    }
}
