//! Chooses a product's kernel, and launches it.

use fusedstep_kernels::abi::{
    Epilogue, FORWARD, Format, HopperArgs, INPUT_GRAD, Matrix, Partials, Product, ProductArgs,
    Schedule, TensorMap, WEIGHT_GRAD, transposed,
};
use fusedstep_kernels::kernel::{Entry, Kernel};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::activation::Activation;
use fusedstep_kernels::shapes::{self, STEP_BYTES, Shape};

use super::Network;
use super::passes::Pass;
use super::schedule::Work;
use super::space::Room;
use crate::Result;
use crate::backend::Abilities;

/// A tile and a kernel for each [`Product`].
type Family<Args> = [(Shape, &'static Kernel<Args>); 3];

macro_rules! family {
    ($shape:ident, $module:ident) => {
        family!([shapes::$shape; 3], $module)
    };
    ($shapes:expr, $module:ident) => {
        [
            ($shapes[0], &list::$module::forward),
            ($shapes[1], &list::$module::input_grad),
            ($shapes[2], &list::$module::weight_grad),
        ]
    };
}

/// The kernels that every GPU has for a layer with this many `outputs`.
fn portable_family(network: &Network, outputs: u32) -> Family<ProductArgs> {
    let lanes = network.lanes();
    let thin = [FORWARD, INPUT_GRAD, WEIGHT_GRAD].map(|product| shapes::thin(product, lanes));
    match network.format {
        Format::F32 if network.tf32 => family!(MMA, mma_tf32),
        Format::F32 if outputs <= lanes => family!({ thin }, thin_f32),
        Format::F64 if outputs <= lanes => family!({ thin }, thin_f64),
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

/// Hopper's tiles for a network, if the device runs them.
fn hopper_families(network: &Network, abilities: Abilities) -> &'static [Family<HopperArgs>] {
    match network.format {
        _ if !abilities.hopper || network.portable => &[],
        Format::F16 => HOPPER_F16,
        Format::Bf16 => HOPPER_BF16,
        _ => &[],
    }
}

/// Every product's kernel that a network may come to use.
pub fn kernels(network: &Network, abilities: Abilities) -> impl Iterator<Item = &'static Entry> {
    let of_layer = |layer| portable_family(network, network.shape(layer)[0]);
    let portable = (0..network.layers()).flat_map(of_layer).map(|(_, kernel)| &kernel.entry);
    let hopper = hopper_families(network, abilities).iter().flatten();
    hopper.map(|(_, kernel)| &kernel.entry).chain(portable)
}

/// The methods' conditions are those of [`Pass`].
impl Pass<'_> {
    /// Queues a product, unless it has no results, and returns how many parts it ran in.
    /// `is_independent` must be true as [`HopperArgs::is_independent`] defines it, or false.
    pub unsafe fn product<const PRODUCT: Product>(
        &self,
        [a, b]: [Matrix; 2],
        epilogue: Epilogue,
        Room { partials: room, max_parts, .. }: Room,
        is_independent: bool,
    ) -> Result<u32> {
        let Matrix { rows, columns, .. } = epilogue.out;
        if rows == 0 {
            return Ok(0);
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
        let hopper = if suits_hopper { hopper_families(self.network, abilities) } else { &[] };
        let options = hopper
            .iter()
            .map(|family| family[usize::from(PRODUCT)])
            .map(|(shape, kernel)| (work.schedule(shape), shape, kernel));
        // SAFETY: the caller's conditions. A schedule is for its kernel's tile, and within `room`.
        // There are whole clusters, and no more than jobs.
        // The results are live, so their tiles number far below 2³¹.
        unsafe {
            let schedule = match options.min_by_key(|((cycles, _), ..)| *cycles) {
                Some(((_, schedule), shape, kernel)) => {
                    let blocks = schedule.jobs().min(work.wave(shape) as u32) * shape.cluster;
                    let args = self.for_hopper::<PRODUCT>(args(schedule), is_independent)?;
                    self.stream.launch(kernel, blocks, args)?;
                    schedule
                }
                None => {
                    let outputs = if PRODUCT == FORWARD { b.rows } else { a.columns };
                    let (shape, kernel) =
                        portable_family(self.network, outputs)[usize::from(PRODUCT)];
                    let schedule = work.schedule(shape).1;
                    self.stream.launch(kernel, schedule.jobs(), args(schedule))?;
                    schedule
                }
            };
            if schedule.parts > 1 {
                self.sum_parts(PRODUCT, room, schedule.parts, epilogue)?;
            }
            Ok(schedule.parts)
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
            && schedule.parts == 1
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
