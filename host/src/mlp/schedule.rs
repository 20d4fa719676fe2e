//! Cuts a product into jobs, in the way that a simple model of the GPU says is fastest.

use fusedstep_kernels::abi::Schedule;
use fusedstep_kernels::shapes::Shape;

/// What adding up parts costs, in cycles: its launch, and then the results written and read in each.
const SUM_LAUNCH_CYCLES: u64 = 4000;
const SUMMED_PER_CYCLE: u64 = 200;

/// A product to be cut up.
#[derive(Clone, Copy)]
pub struct Work {
    pub rows: u32,
    pub columns: u32,
    /// The steps that cover `k`.
    pub steps: u32,
    pub max_parts: u32,
    pub multiprocessors: u32,
}

impl Work {
    /// The best schedule in tiles of `shape`, and its cycles.
    ///
    /// It is either whole, or split so as to fill the GPU just once or twice.
    pub fn schedule(self, shape: Shape) -> (u64, Schedule) {
        let tiles = [self.rows.div_ceil(shape.job_rows()), self.columns.div_ceil(shape.columns)];
        let count = u64::from(tiles[0]) * u64::from(tiles[1]);
        let filling = |waves: u64| {
            let parts = waves * self.wave(shape) / count;
            let steps_per_part = self.steps.div_ceil(parts.clamp(1, self.max_parts.into()) as u32);
            let parts = self.steps.div_ceil(steps_per_part.max(1)).max(1);
            let schedule = Schedule { tiles, steps: self.steps, steps_per_part, parts };
            (self.cycles(shape, schedule), schedule)
        };
        [filling(1), filling(2)]
            .into_iter()
            .fold(filling(0), |best, next| if next.0 < best.0 { next } else { best })
    }

    /// The jobs that fill the GPU.
    pub fn wave(self, shape: Shape) -> u64 {
        (self.multiprocessors * shape.jobs_at_once / shape.cluster).max(1).into()
    }

    fn cycles(self, shape: Shape, Schedule { tiles, steps_per_part, parts, .. }: Schedule) -> u64 {
        let [down, across, parts, steps] =
            [tiles[0], tiles[1], parts, steps_per_part].map(u64::from);
        let waves = (down * across * parts).div_ceil(self.wave(shape));
        // A job's start and end take about as long as two steps.
        let multiplying = waves * (steps + 2) * u64::from(shape.step_cycles);
        let summed = parts * u64::from(self.rows) * u64::from(self.columns);
        multiplying + if parts == 1 { 0 } else { SUM_LAUNCH_CYCLES + summed / SUMMED_PER_CYCLE }
    }
}

#[cfg(test)]
mod tests {
    use fusedstep_kernels::shapes::HOPPER_LARGE;

    use super::*;

    fn parts(rows: u32, steps: u32, max_parts: u32) -> (u32, u32) {
        let work = Work { rows, columns: 1024, steps, max_parts, multiprocessors: 132 };
        let Schedule { parts, steps_per_part, .. } = work.schedule(HOPPER_LARGE).1;
        (parts, steps_per_part)
    }

    #[test]
    fn only_long_products_with_few_tiles_are_split() {
        assert_eq!(parts(1024, 512, 8), (4, 128));
        assert_eq!(parts(1024, 512, 3), (3, 171));
        assert_eq!(parts(1024, 16, 8), (1, 16));
        assert_eq!(parts(8192, 512, 8), (1, 512));
        assert_eq!(parts(1024, 0, 8), (1, 0));
    }
}
