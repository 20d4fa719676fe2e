//! Checks that every layer must pass, and the inputs that they share.

use fusedstep::{Buffer, DType, Graph, Stream, View, ViewMut};
use fusedstep_tests::Number;
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::*;

/// One type, and where each of `N` tensors starts. Half the draws are wholly aligned, since one
/// unaligned tensor takes a call off its fast path.
pub fn placements<const N: usize>() -> impl Strategy<Value = [Placement; N]> {
    let offset = || prop_oneof![Just(0), 1..8_usize];
    let offsets = prop_oneof![Just([0; N]), std::array::from_fn(|_| offset())];
    (select(COMPUTED_IN_F32), offsets)
        .prop_map(|(dtype, offsets)| offsets.map(|offset| Placement { dtype, offset }))
}

/// Checks `gradient` against central differences of `Σ forward(x)·dy`, where `forward` runs in `f32`
/// on inputs of about 1.
#[track_caller]
pub fn assert_is_gradient(
    what: &str,
    gradient: &[f64],
    (x, dy): (&[f64], &[f64]),
    forward: impl Fn(&[f64]) -> fusedstep::Result<Vec<f64>>,
) -> Outcome {
    const STEP: f64 = 1.0 / 128.0;
    assert_eq!(gradient.len(), x.len(), "the length of {what}");
    for (index, &found) in gradient.iter().enumerate() {
        let loss = |step: f64| {
            let mut x = x.to_vec();
            x[index] += step;
            forward(&x).map(|y| y.iter().zip(dy).map(|(y, dy)| y * dy).sum::<f64>())
        };
        let slope = (loss(STEP)? - loss(-STEP)?) / (2.0 * STEP);
        let allowed = 1e-3 * (1.0 + slope.abs());
        assert!((found - slope).abs() < allowed, "{what}: element {index} is {found}, not {slope}");
    }
    Ok(())
}

/// Checks that `work` allocates nothing, and that a graph of it writes the same bits to `outputs`.
#[track_caller]
pub fn assert_replays<const N: usize>(
    stream: &Stream,
    mut outputs: [Guarded; N],
    mut work: impl FnMut(&Stream, &mut [Guarded; N]) -> Outcome,
) -> Outcome {
    work(stream, &mut outputs)?;
    let (eager, held) = (read_all(stream, &outputs), stream.device().allocated_bytes());
    assert!(eager.concat().iter().all(|value| value.is_finite()), "an output was not written");
    let graph = Graph::capture(stream.device(), |stream| work(stream, &mut outputs))?;
    assert_eq!(stream.device().allocated_bytes(), held, "the device's memory");
    for _ in 0..2 {
        outputs.iter_mut().for_each(|output| output.write(stream, &vec![f64::NAN; output.len()]));
        graph.launch(stream)?;
        assert_unchanged(stream, &outputs, &eager);
    }
    Ok(())
}

/// A stream whose device's `allocated_bytes` no other test moves, as [`assert_replays`] needs.
pub fn private_stream() -> Stream {
    Stream::new(&private_device()).unwrap()
}

/// Scratch at an odd address, full of bytes that make NaNs and wild indices, and with guards.
pub struct Scratch(Buffer<u8>);

impl Scratch {
    const GUARD_LEN: usize = 17;

    pub fn new(stream: &Stream, bytes: usize) -> Self {
        Self(Buffer::from_slice(stream, &vec![u8::MAX; bytes + 2 * Self::GUARD_LEN]).unwrap())
    }

    pub fn view_mut(&mut self) -> ViewMut<'_, u8> {
        let end = self.0.len() - Self::GUARD_LEN;
        self.0.view_mut().slice(Self::GUARD_LEN..end).unwrap()
    }

    #[track_caller]
    pub fn assert_guards_intact(&self, stream: &Stream) {
        for start in [0, self.0.len() - Self::GUARD_LEN] {
            let guard = self.0.view().slice(start..start + Self::GUARD_LEN).unwrap();
            assert_eq!(guard.to_vec(stream).unwrap(), [u8::MAX; Self::GUARD_LEN], "a guard");
        }
    }
}

/// On a GPU, more elements than a signed 32-bit index reaches. The emulator only checks the test.
pub const HUGE_LEN: usize = if cfg!(feature = "cuda") { 1 << 31 } else { 1 << 13 } + 1024;

/// `len` elements that are zeros until the `last` ones.
pub fn ending_with<T: Number>(stream: &Stream, len: usize, last: &[f64]) -> Buffer<T> {
    let mut buffer = Buffer::zeroed(stream, len).unwrap();
    let values: Vec<T> = last.iter().copied().map(T::narrow).collect();
    buffer.view_mut().slice(len - last.len()..).unwrap().copy_from(stream, &values).unwrap();
    buffer
}

/// Checks that `view` ends with `last`, and starts with as many zeros.
#[track_caller]
pub fn assert_ends_with<T: Number>(stream: &Stream, view: View<'_, T>, last: &[f64]) {
    for (start, exact) in [(0, &vec![0.0; last.len()][..]), (view.len() - last.len(), last)] {
        let part = view.slice(start..start + last.len()).unwrap().to_vec(stream).unwrap();
        let found: Vec<_> = part.into_iter().map(T::widen).collect();
        assert_close(format_args!("the elements from {start}"), T::DTYPE, &found, exact);
    }
}

/// An `f32` tensor that receives `len` results.
pub fn f32_output(stream: &Stream, len: usize) -> Guarded {
    Guarded::output(stream, DType::F32, len)
}

#[test]
#[should_panic(expected = "element 0 is 2.1")]
fn a_wrong_gradient_is_noticed() {
    assert_is_gradient("dx", &[2.1], (&[1.0], &[1.0]), |x| Ok(vec![x[0] * x[0]])).unwrap();
}
