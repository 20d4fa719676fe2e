//! Chooses a GEMM's kernel, and launches it.

use fusedstep_kernels::abi::{
    Batch, EpilogueArgs, Format, GemmArgs, HopperArgs, Layout, Matrix, Output, Partials, Schedule,
    TensorMap, VECTOR_BYTES,
};
use fusedstep_kernels::shapes::STEP_BYTES;

use super::kernels::{Kernels, Tiled};
use super::schedule::Work;
use super::split_k::{SplitK, reduce};
use super::tf32;
use crate::{Result, Stream};

/// `C = epilogue(A·B)`. The operands' shapes give `m`, `n` and `k`, as the [`Layout`] says.
#[derive(Clone, Copy)]
#[must_use = "a GEMM does nothing until it is launched"]
pub struct Gemm<E> {
    pub a: Matrix,
    pub b: Matrix,
    pub output: Output<E>,
    /// The number of matrices. Each [`Matrix::batch_stride`] leads from one to the next.
    pub batch: u32,
    pub split_k: SplitK,
    /// True as [`HopperArgs::is_independent`] defines it, or false.
    pub is_independent: bool,
}

impl<E: EpilogueArgs> Gemm<E> {
    /// One matrix, not split, after all earlier work.
    pub fn new([a, b]: [Matrix; 2], output: Output<E>) -> Self {
        Self { a, b, output, batch: 1, split_k: SplitK::NEVER, is_independent: false }
    }

    /// Queues it, and returns the number of split-K slices: 0 if there was nothing to compute.
    ///
    /// # Safety
    /// Every matrix, in the epilogue and `split_k` too, is live, of the kernels' type, on the
    /// stream's device and retained by the stream. Their shapes agree, and `split_k` was made for
    /// these extents. What is written overlaps nothing else.
    pub unsafe fn launch<L: Layout + Default>(
        self,
        stream: &Stream,
        kernels: &Kernels<L, E>,
    ) -> Result<u32> {
        // SAFETY: the caller's conditions.
        unsafe { self.launch_as(stream, L::default(), kernels) }
    }

    /// Like [`Self::launch`], for a layout that is chosen at launch.
    ///
    /// # Safety
    /// As for that, and the conditions of `layout` and the epilogue hold for every one of `kernels`.
    pub unsafe fn launch_as<L: Layout>(
        self,
        stream: &Stream,
        layout: L,
        kernels: &Kernels<L, E>,
    ) -> Result<u32> {
        let Self { a, b, output, batch, .. } = self;
        // An operand that turns MN-major part way is square.
        let extents = |operand: Matrix, which| match layout.first_mn_major(which, 0, 1) == 0 {
            true => (operand.columns, operand.rows),
            false => (operand.rows, operand.columns),
        };
        let ((m, k), (n, _)) = (extents(a, 0), extents(b, 1));
        if [m, n, batch].contains(&0) || !(output.c.is_present() || output.sums_of_a.is_present()) {
            return Ok(0);
        }
        let (abilities, size) = (stream.device().backend().abilities(), kernels.format.size());
        let split_k = if kernels.reduce.is_some() { self.split_k } else { SplitK::NEVER };
        let work = Work {
            rows: m,
            columns: n,
            is_triangle: layout.is_triangle(),
            tma_can_store: tma_can_store(output),
            steps: k.div_ceil(STEP_BYTES / size),
            batch,
            max_slices: split_k.max_slices,
            max_waves: split_k.max_waves,
            multiprocessors: abilities.multiprocessors,
        };
        let args = |schedule: Schedule| {
            let partials =
                if schedule.slices.value == 1 { Partials::ABSENT } else { split_k.partials };
            GemmArgs { a, b, output, partials, schedule, layout }
        };

        // In TF32, TMA reads a copy of `B`. It needs aligned rows, and at least one of them.
        let copies_b = kernels.format == Format::F32;
        let tma_b = if copies_b { self.split_k.tf32_copy } else { b };
        let thin = thin(kernels, [m, n, k]);
        let suits_hopper = abilities.hopper
            && thin.is_none()
            && (batch == 1 || L::IS_BATCHED_ON_HOPPER)
            && a.is_aligned()
            && tma_b.is_present()
            && tma_b.is_aligned()
            && k != 0;
        let best = work.best_on_hopper(if suits_hopper { kernels.hopper } else { &[] });
        // SAFETY: the caller's conditions. Each schedule is for its kernel's tile, and has no more
        // slices than `split_k` has room for. There are whole clusters, and no more than jobs. The
        // results are live, so their tiles number far below 2³¹.
        unsafe {
            let (schedule, reducer) = match best {
                Some(((shape, kernel), schedule)) => {
                    let blocks = work.blocks_on_hopper(shape, schedule);
                    let gemm = GemmArgs { b: tma_b, ..args(schedule) };
                    // The launch before it is then the copy, which it reads.
                    let is_independent = self.is_independent && !copies_b;
                    let args =
                        with_tensor_maps(stream, kernels.format, (gemm, work), is_independent)?;
                    if copies_b {
                        tf32::copy(stream, (b, L::MN_MAJOR[1]), &self.split_k)?;
                    }
                    stream.launch(kernel, blocks, args)?;
                    (schedule, kernels.hopper_reduce.or(kernels.reduce))
                }
                None => {
                    let (shape, kernel) = thin.unwrap_or(kernels.portable);
                    let schedule = work.schedule(shape).1;
                    stream.launch(kernel, schedule.jobs(), args(schedule))?;
                    (schedule, kernels.reduce)
                }
            };
            if let Some(kernel) = reducer.filter(|_| schedule.slices.value > 1) {
                let slices = [schedule.slices.value, batch];
                reduce(stream, (kernel, kernels.format), split_k.partials, slices, output)?;
            }
            Ok(schedule.slices.value)
        }
    }
}

/// The thin kernel, if there is one and it suits these extents.
fn thin<L: Layout, E>(
    kernels: &Kernels<L, E>,
    [m, n, k]: [u32; 3],
) -> Option<Tiled<GemmArgs<L, E>>> {
    let thin_extent = match L::MN_MAJOR {
        [false, false] => n,
        [false, true] => k,
        [true, _] => m,
    };
    let fits_a_vector = thin_extent <= VECTOR_BYTES / kernels.format.size();
    kernels.thin.filter(|_| fits_a_vector)
}

fn tma_can_store<E: EpilogueArgs>(Output { c, epilogue, .. }: Output<E>) -> bool {
    epilogue.suits_tma() && c.is_present() && c.is_aligned() && epilogue.source().is_aligned()
}

fn with_tensor_maps<L: Layout, E: EpilogueArgs>(
    stream: &Stream,
    format: Format,
    (gemm, work): (GemmArgs<L, E>, Work),
    is_independent: bool,
) -> Result<HopperArgs<L, E>> {
    let (c, epilogue) = (gemm.output.c, gemm.output.epilogue);
    let tma_epilogue = work.tma_stores(gemm.schedule);
    let map = |matrix: Matrix, box_rows| {
        let [.., columns] = TensorMap::position(format, 0, [0, matrix.columns]);
        let matrix = Matrix { columns, ..matrix };
        let batch =
            if L::IS_BATCHED_ON_HOPPER { Batch::of(gemm.schedule.batch) } else { Batch::LONE };
        stream.device().backend().tensor_map(matrix, batch, box_rows)
    };
    let of_results = |matrix: Matrix| match tma_epilogue && matrix.is_present() {
        true => map(matrix, TensorMap::RESULT_BOX_ROWS),
        false => Ok(TensorMap::UNUSED),
    };
    Ok(HopperArgs {
        a: map(gemm.a, TensorMap::operand_box_rows(format, L::MN_MAJOR[0]))?,
        b: map(gemm.b, TensorMap::OPERAND_BOX_ROWS)?,
        c: of_results(c)?,
        source: of_results(epilogue.source())?,
        gemm,
        tma_epilogue,
        is_independent,
    })
}
