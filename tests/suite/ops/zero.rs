//! Zeroing.

use fusedstep::ops;

use crate::support::*;

#[test]
fn every_element_becomes_positive_zero() {
    let stream = stream();
    for_all(60, shapes_or_f64::<1>(true), |shapes, values| {
        let mut list = values.list(&stream, &shapes, 0, true);
        ops::zero(&stream, &mut plan_for(&stream, &list), &mut list)?;
        for tensor in &list {
            assert_same_bits("a tensor", &tensor.read(&stream), &vec![0.0; tensor.len()]);
        }
        Ok(())
    });
}
