//! Lends libtorch's stream and tensors to fusedstep. All the crate's unsafe code is here.

use std::sync::LazyLock;
use std::{fmt, ptr};

use fusedstep::{Float, Stream, TensorMut, ViewMut, bf16, f16};
use tch::{Device, Kind, Tensor};

use crate::{Error, Result};

/// The fusedstep device that works on `device`'s tensors: the same GPU, or for the CPU an emulator.
///
/// You need it only to make an object for an option, such as a shared [`fusedstep::LossScaler`].
///
/// # Errors
/// [`Error::UnsupportedDevice`] for MPS and Vulkan, and for a GPU without this crate's `cuda` feature.
pub fn open_device(device: Device) -> Result<fusedstep::Device> {
    static EMULATOR: LazyLock<fusedstep::Device> = LazyLock::new(fusedstep::Device::emulator);
    let remedy = match device {
        Device::Cpu => return Ok(EMULATOR.clone()),
        Device::Cuda(index) if cfg!(feature = "cuda") => {
            return Ok(fusedstep::Device::cuda(index.try_into().unwrap_or(u32::MAX))?);
        }
        Device::Cuda(_) => "build fusedstep-tch with its `cuda` feature",
        _ => "use an NVIDIA GPU or the CPU",
    };
    Err(Error::UnsupportedDevice { device, remedy })
}

/// One of libtorch's devices, with its stream in fusedstep's form.
pub struct Bridge {
    stream: Stream,
    device: Device,
}

/// A dense tensor on a bridge's device, which keeps its storage alive.
pub struct Loan<'b> {
    bridge: &'b Bridge,
    /// Shares only the storage with the caller's tensor, so that `set_data` cannot change it.
    alias: Tensor,
    pub layout: Layout,
    pub kind: Kind,
}

/// Where a dense tensor's elements are.
#[derive(Clone, PartialEq)]
pub struct Layout {
    /// The sizes of the axes in the order of memory, from the outermost.
    pub sizes: Vec<usize>,
    pub is_channels_last: bool,
}

impl Bridge {
    pub fn new(device: Device) -> Result<Self> {
        // SAFETY: null is the legacy stream, which always exists and cannot be captured. It is the
        // one that libtorch uses, since tch has no way to choose another.
        let stream = unsafe { Stream::from_raw(&open_device(device)?, ptr::null_mut()) }?;
        Ok(Self { stream, device })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Checks a tensor. An error calls it by its `role` and `name`.
    pub fn borrow(&self, tensor: &Tensor, role: &str, name: &str) -> Result<Loan<'_>> {
        let describe = || format!("{role} `{name}`");
        let alias = tensor.f_data()?;
        let (found, expected) = (alias.device(), self.device);
        if found != expected {
            return Err(Error::WrongDevice { tensor: describe(), found, expected });
        }
        let kind = alias.f_kind()?;
        if !matches!(kind, Kind::Float | Kind::Half | Kind::BFloat16) {
            return Err(Error::WrongType { tensor: describe(), found: kind });
        }
        let layout = Layout::of(&alias).ok_or_else(|| Error::NotDense { tensor: describe() })?;
        Ok(Loan { bridge: self, alias, layout, kind })
    }
}

impl Loan<'_> {
    pub fn address(&self) -> u64 {
        self.alias.data_ptr() as u64
    }

    /// Loans may share storage. Their views then overlap, and fusedstep refuses to write them.
    pub fn view(&self) -> fusedstep::Result<TensorMut<'_>> {
        match self.kind {
            Kind::Half => self.view_as::<f16>(),
            Kind::BFloat16 => self.view_as::<bf16>(),
            _ => self.view_as::<f32>(),
        }
    }

    fn view_as<T: Float>(&self) -> fusedstep::Result<TensorMut<'_>> {
        // SAFETY: `borrow` found that many elements of this type, side by side on the stream's
        // device, and `alias` keeps them until the view has gone. By then the emulator has finished,
        // and a GPU's work is queued on libtorch's stream, in whose order its allocator reuses memory.
        // As with tch's own operations, no other thread may use the storage meanwhile.
        let view =
            unsafe { ViewMut::<T>::lent(&self.bridge.stream, self.address(), self.layout.len()) }?;
        Ok(TensorMut::from(view).with_shape(&self.layout.sizes))
    }
}

impl Layout {
    /// `None` unless the tensor is contiguous or channels-last.
    fn of(tensor: &Tensor) -> Option<Self> {
        address_of(tensor)?;
        // A negative view's memory holds its values with the other sign.
        if tensor.is_neg() {
            return None;
        }
        let is_channels_last = !tensor.is_contiguous();
        let sizes = if is_channels_last {
            tensor.f_movedim(1, -1).ok().filter(Tensor::is_contiguous)?.size()
        } else {
            tensor.size()
        };
        Some(Self {
            sizes: sizes.into_iter().map(|size| size as usize).collect(),
            is_channels_last,
        })
    }

    pub fn len(&self) -> usize {
        self.sizes.iter().product()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_channels_last {
            return write!(f, "{:?}", self.sizes);
        }
        let mut shape = self.sizes.clone();
        shape[1..].rotate_right(1);
        write!(f, "channels-last {shape:?}")
    }
}

/// The address of a tensor's first element, unless it is of a kind that has none, like a sparse one.
pub fn address_of(tensor: &Tensor) -> Option<u64> {
    // tch's `data_ptr` panics on a tensor that has no address, so this rules those out first.
    // `is_sparse` misses the compressed sparse layouts, but `sparse_dim` is not 0 for them.
    let is_strided =
        tensor.defined() && !tensor.is_sparse() && !tensor.is_mkldnn() && tensor.sparse_dim() == 0;
    is_strided.then(|| tensor.data_ptr() as u64)
}
