//! Chooses a product's kernel, and launches it.

use fusedstep_kernels::abi::{
    Epilogue, Format, HopperArgs, INPUT_GRAD, Matrix, Partials, Product, ProductArgs, Schedule,
    TensorMap, transposed,
};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::activation::Activation;
use fusedstep_kernels::shapes::{self, STEP_BYTES, Shape};

use super::passes::Pass;
use super::schedule::Work;
use crate::Result;

/// A tile, and its kernel for each [`Product`].
type Family<Args> = (Shape, [&'static Kernel<Args>; 3]);

macro_rules! family {
    ($shape:ident, $module:ident) => {
        (
            shapes::$shape,
            [&list::$module::forward, &list::$module::input_grad, &list::$module::weight_grad],
        )
    };
}

fn portable_family(format: Format, tf32: bool) -> Family<ProductArgs> {
    match format {
        Format::F32 if tf32 => family!(MMA, mma_tf32),
        Format::F32 => family!(SCALAR, scalar_f32),
        Format::F64 => family!(SCALAR, scalar_f64),
        Format::F16 => family!(MMA, mma_f16),
        Format::Bf16 => family!(MMA, mma_bf16),
    }
}

static HOPPER_F16: &[Family<HopperArgs>] = &[
    family!(HOPPER_LARGE, hopper_large_f16),
    family!(HOPPER_MEDIUM, hopper_medium_f16),
    family!(HOPPER_SMALL, hopper_small_f16),
    family!(HOPPER_TINY, hopper_tiny_f16),
];

static HOPPER_BF16: &[Family<HopperArgs>] = &[
    family!(HOPPER_LARGE, hopper_large_bf16),
    family!(HOPPER_MEDIUM, hopper_medium_bf16),
    family!(HOPPER_SMALL, hopper_small_bf16),
    family!(HOPPER_TINY, hopper_tiny_bf16),
];

/// How a product may run, besides whole and in its turn.
#[derive(Clone, Copy)]
pub struct Leeway {
    /// Where its partial sums go if it is split.
    pub room: Partials,
    /// The most parts that `room` holds.
    pub max_parts: u32,
    /// See [`HopperArgs::is_independent`].
    pub is_independent: bool,
}

impl Leeway {
    pub const NONE: Self = Self { room: Partials::ABSENT, max_parts: 1, is_independent: false };
}

/// The methods' conditions are those of [`Pass`].
impl Pass<'_> {
    /// Queues a product, unless it has no results.
    pub unsafe fn product<const PRODUCT: Product>(
        &self,
        [a, b]: [Matrix; 2],
        epilogue: Epilogue,
        Leeway { room, max_parts, is_independent }: Leeway,
    ) -> Result<()> {
        let Matrix { rows, columns, .. } = epilogue.out;
        if rows == 0 {
            return Ok(());
        }
        let depth = if transposed(PRODUCT)[0] { a.rows } else { a.columns };
        let steps = depth.div_ceil(STEP_BYTES / self.network.dtype().size() as u32);
        let abilities = self.stream.device().backend().abilities();
        let work =
            Work { rows, columns, steps, max_parts, multiprocessors: abilities.multiprocessors };
        let args = |schedule: Schedule| {
            let partials = if schedule.parts == 1 { Partials::ABSENT } else { room };
            ProductArgs { a, b, epilogue, partials, schedule }
        };

        // The copy engine needs aligned rows, and at least one.
        let suits_hopper = a.is_aligned() && b.is_aligned() && depth != 0;
        let hopper = match self.network.format {
            _ if !abilities.hopper || self.network.portable || !suits_hopper => &[],
            Format::F16 => HOPPER_F16,
            Format::Bf16 => HOPPER_BF16,
            _ => &[],
        };
        let options = hopper.iter().map(|(shape, kernels)| (work.schedule(*shape), kernels));
        // SAFETY: the caller's conditions. A schedule is for its kernel's tile, and within `room`.
        // The results are live, so their tiles number far below 2³¹.
        unsafe {
            let schedule = match options.min_by_key(|((cycles, _), _)| *cycles) {
                Some(((_, schedule), kernels)) => {
                    let blocks = schedule.jobs().min(abilities.multiprocessors);
                    let args = self.for_hopper::<PRODUCT>(args(schedule), is_independent)?;
                    self.stream.launch(kernels[usize::from(PRODUCT)], blocks, args)?;
                    schedule
                }
                None => {
                    let (shape, kernels) = portable_family(self.network.format, self.network.tf32);
                    let schedule = work.schedule(shape).1;
                    self.stream.launch(
                        kernels[usize::from(PRODUCT)],
                        schedule.jobs(),
                        args(schedule),
                    )?;
                    schedule
                }
            };
            match schedule.parts {
                1 => Ok(()),
                parts => self.sum_parts(room, parts, [epilogue.out, epilogue.bias]),
            }
        }
    }

    fn for_hopper<const PRODUCT: Product>(
        &self,
        args: ProductArgs,
        is_independent: bool,
    ) -> Result<HopperArgs> {
        let ProductArgs { a, b, epilogue, partials, schedule } = args;
        let Epilogue { out, saved, activation, .. } = epilogue;
        let reads_saved = PRODUCT == INPUT_GRAD && activation == Activation::Relu;
        let bulk_epilogue = activation.is_piecewise_linear()
            && out.is_aligned()
            && (saved.is_aligned() || !reads_saved);
        let backend = self.stream.device().backend();
        let of_results = |matrix, is_used: bool| match is_used && bulk_epilogue {
            true => backend.tensor_map(matrix, HopperArgs::RESULT_BOX_ROWS),
            false => Ok(TensorMap::UNUSED),
        };
        Ok(HopperArgs {
            a: backend.tensor_map(a, HopperArgs::OPERAND_BOX_ROWS)?,
            b: backend.tensor_map(b, HopperArgs::OPERAND_BOX_ROWS)?,
            out: of_results(out, true)?,
            saved: of_results(saved, reads_saved)?,
            epilogue,
            partials,
            schedule,
            bulk_epilogue,
            is_independent,
        })
    }
}
