//! The three GEMMs of a dense layer, which the MLP and the transformer's linear layers share.
//!
//! ```text
//! forward       Y  = φ(X·Wᵀ + b)
//! input_grad    dX = dZ·W, times the φ′ of the layer below
//! weight_grad   dW = dZᵀ·X, and db = Σ dZ over the rows
//! ```

use fusedstep_kernels::abi::{
    Activate, ActivationGrad, EpilogueArgs, Format, Identity, Matrix, NN, NT, Output, TN,
    VECTOR_BYTES,
};
use fusedstep_kernels::list;
use fusedstep_kernels::shapes::{self, MMA, SCALAR};

use crate::gemm::{self, Cursor, Gemm, Kernels, SplitK, SplitLimits};
use crate::{Device, Result, Stream};

/// Across fewer inputs or outputs than this, a GEMM is too short to gain from splitting.
const LEAST_SPLIT_WIDTH: u32 = 2048;

/// With up to a vector of outputs, TF32's forward GEMM takes the thin kernel, which needs no copy.
const THIN_TF32_OUTPUTS: u32 = VECTOR_BYTES / Format::F32.size();

/// The kernels of all three, for one element type.
#[derive(Clone, Copy)]
pub struct DenseKernels {
    pub forward: Kernels<NT, Activate>,
    pub input_grad: Kernels<NN, ActivationGrad>,
    pub weight_grad: Kernels<TN, Identity>,
}

/// The [`DenseKernels`] in some modules of the kernel list, each of which has all three. `forward`
/// and `weight_grad` may each have a tile of their own, in one more module.
macro_rules! dense_kernels {
    (
        $(forward also has $shape:ident: $module:ident;)?
        $(weight_grad also has $grad_shape:ident: $grad_module:ident;)?
        [$($modules:tt)+]
    ) => {
        DenseKernels {
            forward: kernels_named!(forward, NT, $($modules)+ $(, $shape: $module)?),
            input_grad: kernels_named!(input_grad, NN, $($modules)+),
            weight_grad:
                kernels_named!(weight_grad, TN, $($modules)+ $(, $grad_shape: $grad_module)?),
        }
    };
}

macro_rules! kernels_named {
    (
        $name:ident, $layout:ty, $format:ident, $split_k:ident, $shape:ident: $portable:ident
        $(, thin: $thin:ident)? $(; $hopper_split_k:ident, $($hopper_shape:ident: $hopper:ident),+)?
    ) => {
        Kernels {
            format: Format::$format,
            hopper: &[$($((shapes::$hopper_shape, &list::$hopper::$name)),+)?],
            portable: ($shape, &list::$portable::$name),
            thin: [$((
                shapes::thin::<$layout>(VECTOR_BYTES / Format::$format.size()),
                &list::$thin::$name,
            ))?].first().copied(),
            reduce: Some(&list::$split_k::$name),
            hopper_reduce: [$(&list::$hopper_split_k::$name)?].first().copied(),
        }
    };
}

static F32: DenseKernels = dense_kernels!([F32, split_k_f32, SCALAR: scalar_f32, thin: thin_f32]);
static F64: DenseKernels = dense_kernels!([F64, split_k_f64, SCALAR: scalar_f64, thin: thin_f64]);
static TF32: DenseKernels = {
    let mut kernels = dense_kernels!(
        forward also has HOPPER_LARGE: hopper_large_tf32;
        [F32, split_k_f32, MMA: mma_tf32; hopper_split_k_f32, HOPPER_TF32: hopper_tf32]
    );
    kernels.forward.thin = Some((shapes::thin::<NT>(THIN_TF32_OUTPUTS), &list::thin_tf32::forward));
    kernels
};
static F16: DenseKernels = dense_kernels!(
    forward also has HOPPER_DEEP: hopper_deep_f16;
    weight_grad also has HOPPER_SQUARE: hopper_square_f16;
    [F16, split_k_f16, MMA: mma_f16; hopper_split_k_f16,
    HOPPER_LARGE: hopper_large_f16, HOPPER_192: hopper_192_f16, HOPPER_MEDIUM: hopper_medium_f16,
    HOPPER_SMALL: hopper_small_f16, HOPPER_TINY: hopper_tiny_f16]
);
static BF16: DenseKernels = dense_kernels!(
    forward also has HOPPER_DEEP: hopper_deep_bf16;
    weight_grad also has HOPPER_SQUARE: hopper_square_bf16;
    [Bf16, split_k_bf16, MMA: mma_bf16; hopper_split_k_bf16,
    HOPPER_LARGE: hopper_large_bf16, HOPPER_192: hopper_192_bf16, HOPPER_MEDIUM: hopper_medium_bf16,
    HOPPER_SMALL: hopper_small_bf16, HOPPER_TINY: hopper_tiny_bf16]
);

impl DenseKernels {
    /// Only `f32` heeds `tf32`.
    pub fn new(format: Format, tf32: bool) -> Self {
        match format {
            Format::F32 if tf32 => TF32,
            Format::F32 => F32,
            Format::F64 => F64,
            Format::F16 => F16,
            Format::Bf16 => BF16,
        }
    }

    /// Only those that every GPU runs.
    pub fn without_hopper(self) -> Self {
        Self {
            forward: self.forward.without_hopper(),
            input_grad: self.input_grad.without_hopper(),
            weight_grad: self.weight_grad.without_hopper(),
        }
    }

    /// Compiles now all that `device` may come to use.
    pub fn load(&self, device: &Device) -> Result<()> {
        self.forward.load(device)?;
        self.input_grad.load(device)?;
        self.weight_grad.load(device)
    }

    /// Queues both GEMMs of a layer's backward pass. One whose outputs are absent is left out.
    ///
    /// # Safety
    /// As for [`Gemm::launch`], for both. `splits` are the layer's, and may share their memory.
    pub unsafe fn backward(
        &self,
        stream: &Stream,
        operands: [Matrix; 3],
        outputs: (Output<ActivationGrad>, Output<Identity>),
        splits: &Splits,
    ) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe { self.backward_with(&self.input_grad, stream, operands, outputs, splits) }
    }

    /// Like [`Self::backward`], with other `kernels` for the input's gradient.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn backward_with<E: EpilogueArgs>(
        &self,
        kernels: &Kernels<NN, E>,
        stream: &Stream,
        [dz, x, weight]: [Matrix; 3],
        (dx, grads): (Output<E>, Output<Identity>),
        splits: &Splits,
    ) -> Result<()> {
        // SAFETY: the caller's conditions. The two GEMMs write apart and share only what they read,
        // so they may run at the same time, unless the first uses the shared scratch for slices or a copy.
        unsafe {
            let input_grad = Gemm { split_k: splits.input_grad, ..Gemm::new([dz, weight], dx) };
            let is_whole = input_grad.launch(stream, kernels)? == 1;
            let is_independent = is_whole && !splits.input_grad.tf32_copy.is_present();
            Gemm { split_k: splits.weight_grad, is_independent, ..Gemm::new([dz, x], grads) }
                .launch(stream, &self.weight_grad)?;
        }
        Ok(())
    }
}

/// The split-K scratch of a layer's GEMMs. All three start at the same address.
pub struct Splits {
    pub forward: SplitK,
    pub input_grad: SplitK,
    pub weight_grad: SplitK,
}

impl Splits {
    /// For a layer that takes `rows` × `inputs` to `rows` × `outputs`, from an aligned `start` on.
    pub fn new(
        (start, limits): (Cursor, SplitLimits),
        format: Format,
        [rows, inputs, outputs]: [u32; 3],
        has_bias: bool,
    ) -> Self {
        let split = |[m, n, k]: [u32; 3], with_sums_of_a| {
            SplitK::new(gemm::partials(start, format, [1, m, n], with_sums_of_a), k, limits)
        };
        let if_long = |extents @ [.., k]: [u32; 3]| match k {
            ..LEAST_SPLIT_WIDTH => SplitK::NEVER,
            _ => split(extents, false),
        };
        Self {
            forward: if_long([rows, outputs, inputs]),
            input_grad: if_long([rows, inputs, outputs]),
            weight_grad: split([outputs, inputs, rows], has_bias),
        }
    }

    /// With the room that the same layer's GEMMs need to run in TF32 on Hopper.
    pub fn with_tf32_copies(self, start: Cursor, [rows, inputs, outputs]: [u32; 3]) -> Self {
        Self {
            forward: match outputs <= THIN_TF32_OUTPUTS {
                true => self.forward,
                false => self.forward.with_tf32_copy(start, [rows, outputs, inputs]),
            },
            input_grad: self.input_grad.with_tf32_copy(start, [rows, inputs, outputs]),
            weight_grad: self.weight_grad.with_tf32_copy(start, [outputs, inputs, rows]),
        }
    }

    /// What the backward pass needs.
    pub fn backward_bytes(&self) -> u64 {
        self.input_grad.bytes.max(self.weight_grad.bytes)
    }
}
