//! Moving a loss scale that the caller owns.

use fusedstep::ops::UpdateScale;
use fusedstep::{LossScale, Stream};
use proptest::collection::vec;
use proptest::sample::select;

use crate::reference::Scaler;
use crate::support::*;

struct Cells {
    scale: Guarded,
    growth: Guarded,
    hysteresis: Guarded,
}

impl Cells {
    fn new(stream: &Stream, settings: LossScale) -> Self {
        Self {
            scale: Guarded::f32(stream, &[settings.initial]),
            growth: Guarded::i32(stream, 0),
            hysteresis: Guarded::i32(stream, settings.hysteresis as i32),
        }
    }

    /// Returns the new scale. The hysteresis tracker is passed only where it is needed.
    fn update(&mut self, stream: &Stream, settings: LossScale, found_inf: i32) -> f64 {
        let flag = Guarded::i32(stream, found_inf);
        let mut update = UpdateScale::new(settings, &mut self.scale, &mut self.growth);
        if settings.hysteresis > 1 {
            update = update.hysteresis_tracker(&mut self.hysteresis);
        }
        update.run(stream, &flag).unwrap();
        assert_flag(stream, &flag, found_inf, false);
        self.scale.scalar(stream)
    }
}

#[test]
fn matches_the_reference() {
    let stream = stream();
    for_all(40, (lively_scale(), vec(select(&[0, 0, 0, 1, -3]), 20)), |(settings, flags), _| {
        let (mut cells, mut exact) = (Cells::new(&stream, settings), Scaler::new(settings));
        for found_inf in flags {
            exact.update(found_inf != 0);
            assert_eq!(cells.update(&stream, settings, found_inf), exact.scale);
            assert_eq!(cells.growth.scalar(&stream), f64::from(exact.clean_steps));
            if settings.hysteresis > 1 {
                assert_eq!(cells.hysteresis.scalar(&stream), f64::from(exact.overflows_left));
            }
        }
        Ok(())
    });
}

#[test]
fn lowering_the_interval_below_the_count_still_grows() {
    let (stream, settings) = (stream(), LossScale::dynamic().initial(8.0));
    let mut cells = Cells::new(&stream, settings);
    let scales =
        [9, 9, 9, 2].map(|interval| cells.update(&stream, settings.growth_interval(interval), 0));
    assert_eq!(scales, [8.0, 8.0, 8.0, 16.0]);
}

#[test]
fn the_scale_and_its_inverse_stay_finite() {
    let stream = stream();
    for (exponent, found_inf) in [(127, 0), (-126, 1)] {
        let settings = LossScale::dynamic().initial(2_f64.powi(exponent)).growth_interval(1);
        assert_eq!(
            Cells::new(&stream, settings).update(&stream, settings, found_inf),
            settings.initial
        );
    }
}
