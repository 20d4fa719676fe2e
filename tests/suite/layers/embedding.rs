//! The embedding.

use fusedstep::layers::{Embedding, EmbeddingBackward, EmbeddingForward};
use fusedstep::{Buffer, DType, Stream, bf16};
use proptest::prelude::*;
use proptest::sample::select;

use super::checks::*;
use crate::huge::Turn;
use crate::support::*;

fn id_tensor(stream: &Stream, ids: &[i32]) -> Guarded {
    Guarded::new(stream, DType::I32, &ids.iter().map(|&id| id.into()).collect::<Vec<_>>())
}

/// Ids of which one is about `share` of all.
fn skewed(values: &mut Values, rows: usize, len: usize, share: f64) -> Vec<i32> {
    let common = values.index(rows);
    (0..len)
        .map(|_| if values.chance(share) { common } else { values.index(rows) } as i32)
        .collect()
}

fn gather(
    stream: &Stream,
    layer: Embedding,
    table: &Guarded,
    ids: &[i32],
    at: Placement,
) -> Vec<f64> {
    let mut y = Guarded::new(stream, at, &vec![7.0; ids.len() * layer.width]);
    layer.forward(stream, EmbeddingForward::new(table, &id_tensor(stream, ids), &mut y)).unwrap();
    y.read(stream)
}

fn gradient(
    stream: &Stream,
    layer: Embedding,
    ids: &[i32],
    dy: &Guarded,
    at: Placement,
) -> Vec<f64> {
    let mut dtable = Guarded::new(stream, at, &vec![7.0; layer.rows * layer.width]);
    let mut scratch = Scratch::new(stream, layer.scratch_bytes(ids.len()).unwrap());
    let ids = id_tensor(stream, ids);
    layer
        .backward(stream, EmbeddingBackward::new(&ids, dy, &mut dtable, scratch.view_mut()))
        .unwrap();
    scratch.assert_guards_intact(stream);
    dtable.read(stream)
}

fn exact_gradient(layer: Embedding, ids: &[i32], dy: &[f64]) -> Vec<f64> {
    let mut dtable = vec![0.0; layer.rows * layer.width];
    for (index, dy) in dy.iter().enumerate() {
        dtable[ids[index / layer.width] as usize * layer.width + index % layer.width] += dy;
    }
    dtable
}

#[test]
fn both_passes_match_the_reference() {
    // Either side of a second pass of the sort, of its tile, and of each level of the sums.
    let rows = select(&[1, 2, 37, 255, 256, 257, 700_usize]);
    let len = select(&[0, 1, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 2100_usize]);
    let shape = (rows, select(&[1, 4, 7, 8, 9, 16_usize]), len, select(&[0.0, 0.5, 1.0]));
    for_all(80, (shape, placements::<4>(), any::<bool>()), |(shape, at, widen), values| {
        let (stream, (rows, width, len, share)) = (stream(), shape);
        let (layer, ids) = (Embedding::new(rows, width), skewed(values, rows, len, share));
        let table = values.tensor(&stream, at[0], rows * width);
        let stored = table.read(&stream);
        let exact: Vec<_> =
            ids.iter().flat_map(|&id| &stored[id as usize * width..][..width]).copied().collect();
        assert_same_bits("y", &gather(&stream, layer, &table, &ids, at[1]), &exact);

        let dy = values.tensor(&stream, at[2], len * width);
        let dtype = if widen { DType::F32 } else { at[3].dtype };
        let found = gradient(&stream, layer, &ids, &dy, Placement { dtype, ..at[3] });
        let exact = exact_gradient(layer, &ids, &dy.read(&stream));
        assert_close_at((len as f64).sqrt(), "dtable", dtype, &found, &exact);
        Ok(())
    });
}

/// Three passes of the sort, two tiles in each of its blocks, and three levels of sums.
#[test]
fn a_long_batch_of_a_large_vocabulary_is_summed_exactly() {
    let (stream, mut values, layer) = (stream(), Values::new(0), Embedding::new(66_000, 1));
    let ids = skewed(&mut values, layer.rows, 66_001, 0.95);
    let dy: Vec<_> = ids.iter().map(|_| values.index(100) as f64).collect();
    let found = gradient(&stream, layer, &ids, &Guarded::f32(&stream, &dy), DType::F32.into());
    assert_same_bits("dtable", &found, &exact_gradient(layer, &ids, &dy));
}

#[test]
fn the_order_of_a_sum_does_not_depend_on_alignment() {
    let (stream, mut values, layer) = (stream(), Values::new(0), Embedding::new(5, 8));
    let (ids, dy) = (skewed(&mut values, 5, 300, 0.5), values.signed(2400));
    let [aligned, unaligned] = [0, 1].map(|offset| {
        let at = Placement { dtype: DType::F32, offset };
        gradient(&stream, layer, &ids, &Guarded::new(&stream, at, &dy), at)
    });
    assert_same_bits("dtable", &unaligned, &aligned);
}

#[test]
fn the_gradient_matches_finite_differences() -> Outcome {
    let (stream, mut values, layer) = (stream(), Values::new(0), Embedding::new(4, 3));
    let (ids, table, dy, at) =
        ([3, 0, 3, 1, 3], values.signed(12), values.signed(15), DType::F32.into());
    let dtable = gradient(&stream, layer, &ids, &Guarded::f32(&stream, &dy), at);
    assert_is_gradient("dtable", &dtable, (&table, &dy), |table| {
        Ok(gather(&stream, layer, &Guarded::f32(&stream, table), &ids, at))
    })
}

#[test]
fn an_id_out_of_range_gives_nan() {
    let stream = stream();
    for (&dtype, width) in COMPUTED_IN_F32.iter().flat_map(|dtype| [(dtype, 3), (dtype, 8)]) {
        let (layer, ones) =
            (Embedding::new(2, width), Guarded::new(&stream, dtype, &vec![1.0; 2 * width]));
        for id in [2, -1, 256, i32::MAX, i32::MIN] {
            let y = gather(&stream, layer, &ones, &[1, id], dtype.into());
            assert_same_bits("y", &y, &[vec![1.0; width], vec![f64::NAN; width]].concat());
            let dtable = gradient(&stream, layer, &[1, id], &ones, dtype.into());
            assert_same_bits("dtable", &dtable, &vec![f64::NAN; 2 * width]);
        }
        let (layer, empty) = (layer.rows(0), Guarded::new(&stream, dtype, &[]));
        assert!(gather(&stream, layer, &empty, &[0], dtype.into())[0].is_nan());
        assert!(gradient(&stream, layer, &[0, 0], &ones, dtype.into()).is_empty());
    }
}

#[test]
fn bad_settings_and_tensors_are_refused_before_anything_is_written() -> Outcome {
    let (stream, layer) = (stream(), Embedding::new(2, 2));
    assert_refused!(layer.width(0).scratch_bytes(1), InvalidSetting, "`width` is 0");
    assert_refused!(layer.rows(usize::MAX).scratch_bytes(1), TooLarge, "rows");
    assert_refused!(layer.scratch_bytes((1 << 30) + 1), TooLarge, "ids");

    let (ids, four) = (id_tensor(&stream, &[0, 1]), Guarded::f32(&stream, &[1.0; 4]));
    let mut out = Guarded::new(&stream, DType::F16, &[7.0; 4]);
    let mut forward =
        |layer: Embedding| layer.forward(&stream, EmbeddingForward::new(&four, &ids, &mut out));
    assert_refused!(forward(layer.rows(3)), LengthMismatch, "`table` has 4", "6");
    assert_refused!(forward(layer), WrongType, "`y` is f16");
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(2)? - 1);
    let tensors = EmbeddingBackward::new(&ids, &four, &mut out, scratch.view_mut());
    assert_refused!(layer.backward(&stream, tensors), WrongType, "`dtable` is f16");
    let dy = Guarded::new(&stream, DType::F16, &[1.0; 4]);
    let tensors = EmbeddingBackward::new(&ids, &dy, &mut out, scratch.view_mut());
    assert_refused!(layer.backward(&stream, tensors), LengthMismatch, "`scratch`");
    assert_eq!(out.read(&stream), [7.0; 4]);
    Ok(())
}

#[test]
fn a_graph_replays_both_passes() -> Outcome {
    let (stream, mut values, layer) = (private_stream(), Values::new(0), Embedding::new(3, 8));
    let (ids, table) = (
        id_tensor(&stream, &skewed(&mut values, 3, 99, 0.8)),
        values.tensor(&stream, DType::F32, 24),
    );
    let mut scratch = Scratch::new(&stream, layer.scratch_bytes(99)?);
    assert_replays(
        &stream,
        [99 * 8, 24].map(|len| f32_output(&stream, len)),
        |stream, [y, dtable]| {
            layer.forward(stream, EmbeddingForward::new(&table, &ids, &mut *y))?;
            layer.backward(stream, EmbeddingBackward::new(&ids, &*y, dtable, scratch.view_mut()))
        },
    )
}

mod huge {
    use super::*;

    /// The last id names the last row, and every other the first.
    #[test]
    fn the_last_row_and_the_last_id_are_reached() -> Outcome {
        let (turn, layer) = (Turn::take(), Embedding::new(HUGE_LEN / 64, 64));
        let stream = &turn.stream;
        let last = Values::new(0).tensor(stream, DType::Bf16, 64).read(stream);
        let ids = ending_with::<i32>(stream, layer.rows, &[(layer.rows - 1) as f64]);
        let table = ending_with::<bf16>(stream, HUGE_LEN, &last);
        let [mut y, mut dtable] = [(); 2].map(|()| ending_with::<bf16>(stream, HUGE_LEN, &[]));
        let mut scratch = Buffer::zeroed(stream, layer.scratch_bytes(ids.len())?)?;
        layer.forward(stream, EmbeddingForward::new(&table, &ids, &mut y))?;
        layer.backward(stream, EmbeddingBackward::new(&ids, &y, &mut dtable, &mut scratch))?;
        assert_ends_with(stream, y.view(), &last);
        assert_ends_with(stream, dtable.view(), &last);
        Ok(())
    }
}
