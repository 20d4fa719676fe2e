//! Cuts a GEMM into jobs, in the way that a simple model of the GPU says is fastest.

use fusedstep_kernels::abi::{Schedule, TensorMap, TileSet, Triangle, WideDivisor};
use fusedstep_kernels::shapes::TileShape;

/// What adding up split-K slices costs: the cycles of its launch, and then the partial sums that
/// are written and read back in each cycle.
const REDUCE_LAUNCH_CYCLES: u64 = 4000;
const REDUCED_PER_CYCLE: u64 = 200;

/// A GEMM to be cut up.
#[derive(Clone, Copy)]
pub struct Work {
    pub rows: u32,
    pub columns: u32,
    /// Whether only the tiles on and below the diagonal are computed.
    pub is_triangle: bool,
    /// Whether TMA can store the results, unless the GEMM is split.
    pub tma_can_store: bool,
    /// The steps that cover `k`.
    pub steps: u32,
    pub batch: u32,
    pub max_slices: u32,
    /// The most times that the jobs of a split GEMM may fill the GPU.
    pub max_waves: u32,
    pub multiprocessors: u32,
}

impl Work {
    /// The cycles of the best schedule in tiles of `shape`, and that schedule.
    ///
    /// The candidates are no split, and the splits whose jobs just fit in a whole number of waves.
    pub fn schedule(self, shape: TileShape) -> (u64, Schedule) {
        let Self { rows, columns, steps, batch, .. } = self;
        let all = [rows.div_ceil(shape.job_rows()), columns.div_ceil(shape.columns)];
        let [down, across] = if self.is_triangle { Triangle(all[0]).folded() } else { all };
        let tiles = TileSet::rectangle(down, across);
        let unsplit_jobs = u64::from(tiles.count().value) * u64::from(batch);
        let filling = |waves: u32| {
            let slices = u64::from(waves) * self.wave(shape) / unsplit_jobs;
            let steps_per_slice = steps.div_ceil(slices.clamp(1, self.max_slices.into()) as u32);
            let slices = WideDivisor::new(steps.div_ceil(steps_per_slice.max(1)).max(1));
            let schedule = Schedule { tiles, steps, steps_per_slice, slices, batch };
            (self.cycles(shape, schedule), schedule)
        };
        (1..=self.max_waves)
            .map(filling)
            .fold(filling(0), |best, next| if next.0 < best.0 { next } else { best })
    }

    /// The fastest of Hopper's `kernels`, with its schedule.
    pub fn best_on_hopper<K: Copy>(
        self,
        kernels: &[(TileShape, K)],
    ) -> Option<((TileShape, K), Schedule)> {
        // TMA is several times slower with a box that lies wholly outside its matrix.
        let has_empty_box =
            |shape: TileShape| self.columns + TensorMap::OPERAND_BOX_ROWS <= shape.columns;
        let options = kernels.iter().map(|&kernel| (kernel, self.schedule(kernel.0)));
        // A deep tile has a large one's cycles, so whether TMA stores the results decides between them.
        // In any other tie, either kernel will do.
        let best = options.min_by_key(|&((shape, _), (cycles, schedule))| {
            (has_empty_box(shape), cycles, shape.is_deep() != self.tma_stores(schedule))
        });
        best.map(|(kernel, (_, schedule))| (kernel, schedule))
    }

    /// Whether TMA stores the results. A split GEMM writes its partial sums without it.
    pub fn tma_stores(self, schedule: Schedule) -> bool {
        self.tma_can_store && schedule.slices.value == 1
    }

    /// The blocks of one of Hopper's kernels, which stay resident and take the jobs in turn.
    pub fn blocks_on_hopper(self, shape: TileShape, schedule: Schedule) -> u32 {
        // A second small block on each multiprocessor loads while the first one stores.
        let resident = self.wave(shape) as u32 * if shape.is_small() { 2 } else { 1 };
        schedule.jobs().min(resident) * shape.cluster
    }

    /// The jobs that fill the GPU once.
    fn wave(self, shape: TileShape) -> u64 {
        (self.multiprocessors * shape.jobs_at_once / shape.cluster).max(1).into()
    }

    fn cycles(self, shape: TileShape, schedule: Schedule) -> u64 {
        let waves = u64::from(schedule.jobs()).div_ceil(self.wave(shape));
        // A job's start and end take about as long as two steps.
        let steps = u64::from(schedule.steps_per_slice) + 2;
        let multiplying = waves * steps * u64::from(shape.step_cycles);
        if schedule.slices.value == 1 {
            return multiplying;
        }
        let factors = [schedule.slices.value, self.batch, self.rows, self.columns];
        let partial_sums: u64 = factors.into_iter().map(u64::from).product();
        multiplying + REDUCE_LAUNCH_CYCLES + partial_sums / REDUCED_PER_CYCLE
    }
}

#[cfg(test)]
mod tests {
    use fusedstep_kernels::shapes::{HOPPER_DEEP, HOPPER_LARGE, HOPPER_MEDIUM, HOPPER_TINY};

    use super::*;

    const TALL: Work = Work {
        rows: 1 << 16,
        columns: 1024,
        is_triangle: false,
        tma_can_store: true,
        steps: 16,
        batch: 1,
        max_slices: 1,
        max_waves: 2,
        multiprocessors: 132,
    };

    fn slices(rows: u32, steps: u32, batch: u32, max_slices: u32) -> (u32, u32) {
        let work = Work { rows, steps, batch, max_slices, ..TALL };
        let Schedule { slices, steps_per_slice, .. } = work.schedule(HOPPER_LARGE).1;
        (slices.value, steps_per_slice)
    }

    #[test]
    fn a_tile_with_an_empty_box_is_the_last_resort() {
        let kernels = [(HOPPER_LARGE, "large"), (HOPPER_MEDIUM, "medium"), (HOPPER_TINY, "tiny")];
        let best = |columns, kernels| Work { columns, ..TALL }.best_on_hopper(kernels).unwrap().0.1;
        assert_eq!(best(193, &kernels[..]), "large");
        assert_eq!(best(192, &kernels[..]), "medium");
        assert_eq!(best(64, &kernels[..]), "tiny");
        assert_eq!(best(64, &kernels[..2]), "medium");
    }

    #[test]
    fn a_deep_tile_is_only_for_results_that_tma_stores() {
        let [large, deep] = [(HOPPER_LARGE, "large"), (HOPPER_DEEP, "deep")];
        for kernels in [[large, deep], [deep, large]] {
            let best = |work: Work| work.best_on_hopper(&kernels).unwrap().0.1;
            assert_eq!(best(TALL), "deep");
            assert_eq!(best(Work { tma_can_store: false, ..TALL }), "large");
            assert_eq!(best(Work { rows: 1024, steps: 512, max_slices: 8, ..TALL }), "large");
        }
    }

    #[test]
    fn blocks_fill_the_gpu_unless_there_are_fewer_jobs() {
        let blocks = |work: Work, shape| work.blocks_on_hopper(shape, work.schedule(shape).1);
        assert_eq!(blocks(TALL, HOPPER_LARGE), 132);
        assert_eq!(blocks(TALL, HOPPER_TINY), 2 * 132);
        assert_eq!(blocks(Work { rows: 64, ..TALL }, HOPPER_LARGE), 4 * 2);
        assert_eq!(blocks(Work { rows: 64, ..TALL }, HOPPER_TINY), 16);
    }

    #[test]
    fn only_long_gemms_with_few_tiles_are_split() {
        assert_eq!(slices(1024, 512, 1, 8), (4, 128));
        assert_eq!(slices(1024, 512, 1, 3), (3, 171));
        assert_eq!(slices(1024, 16, 1, 8), (1, 16));
        assert_eq!(slices(8192, 512, 1, 8), (1, 512));
        assert_eq!(slices(1024, 512, 8, 8), (1, 512));
        assert_eq!(slices(1024, 0, 1, 8), (1, 0));
    }
}
