//! Tensors of more than 2³¹ elements.

use fusedstep::layers::{AttentionBackward, AttentionForward};
use fusedstep::{Buffer, bf16};

use super::case::Case;
use crate::huge::Turn;
use crate::layers::checks::*;
use crate::support::*;

#[test]
fn the_last_sequence_is_reached() -> Outcome {
    let (turn, one) = (Turn::take(), Case::new([36; 2], 128));
    let (stream, inputs) = (&turn.stream, one.draw(&mut Values::new(0)));
    let batch = HUGE_LEN.div_ceil(inputs[0].len()) + 1;
    let tensor = |last: &[f64]| ending_with::<bf16>(stream, batch * inputs[0].len(), last);
    let [q, k, v, dy] = inputs.each_ref().map(|input| tensor(input.as_slice().unwrap()));
    for portable in [false, true] {
        let layer = Case { batch, ..one.clone() }.layer(portable);
        let [mut y, mut dq, mut dk, mut dv] = [(); 4].map(|()| tensor(&[]));
        let mut logs = Buffer::zeroed(stream, batch * one.queries)?;
        let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes()?)?;
        layer.forward(stream, AttentionForward::new(&q, &k, &v, &mut y).log_sum_exp(&mut logs))?;
        let tensors = AttentionBackward::new(&q, &k, &v, &y, &logs, &dy, &mut scratch);
        layer.backward(stream, tensors.dq(&mut dq).dk(&mut dk).dv(&mut dv))?;

        let alone = one.run(stream, &inputs, portable)?;
        let expected = [&alone.y].into_iter().chain(alone.grads.iter().flatten());
        for (found, expected) in [y, dq, dk, dv].iter().zip(expected) {
            assert_ends_with(stream, found.view(), &expected.iter().copied().collect::<Vec<_>>());
        }
    }
    Ok(())
}
