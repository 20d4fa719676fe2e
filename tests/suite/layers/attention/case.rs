//! One call of each pass, and the check of its results.

use fusedstep::layers::{Attention, AttentionBackward, AttentionForward, AttentionTensor};
use fusedstep::{DType, Result, Stream};
use fusedstep_tests::round;
use ndarray::{Array3, ArrayView2, Axis, concatenate, s};

use super::reference::{Head, Sums};
use super::storage::{Spacing, Stored, Tensor};
use crate::layers::checks::{Scratch, f32_output};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Layout {
    Dense,
    /// `qkv` and `dqkv`.
    Packed,
    /// For each of [`ROLES`].
    Strided([Spacing; 8]),
}

const ROLES: [AttentionTensor; 8] = {
    use AttentionTensor::*;
    [Q, K, V, Dy, Y, Dq, Dk, Dv]
};

#[derive(Clone, Debug)]
pub struct Case {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub key_heads: usize,
    pub group: usize,
    pub width: usize,
    pub dtype: DType,
    pub causal: bool,
    pub scale: Option<f32>,
    pub lengths: Option<Vec<i32>>,
    pub key_lengths: Option<Vec<i32>>,
    pub layout: Layout,
    /// Which of `dq`, `dk` and `dv` to ask for, unless they are packed.
    pub wanted: [bool; 3],
}

/// `q`, `k`, `v` and `dy`.
pub type Inputs = [Tensor; 4];

pub struct Results {
    pub y: Tensor,
    pub log_sum_exp: Array3<f64>,
    pub grads: [Option<Tensor>; 3],
}

impl Results {
    pub fn flat(&self) -> Vec<f64> {
        let grads = self.grads.iter().flatten().flatten();
        self.y.iter().chain(&self.log_sum_exp).chain(grads).copied().collect()
    }
}

impl Case {
    /// One causal head in `bf16`.
    pub fn new([queries, keys]: [usize; 2], width: usize) -> Self {
        Self {
            batch: 1,
            queries,
            keys,
            key_heads: 1,
            group: 1,
            width,
            dtype: DType::Bf16,
            causal: true,
            scale: None,
            lengths: None,
            key_lengths: None,
            layout: Layout::Dense,
            wanted: [true; 3],
        }
    }

    fn heads(&self) -> usize {
        self.key_heads * self.group
    }

    /// Those of `q`, `k`, `v` and `dy`.
    fn shapes(&self) -> [[usize; 4]; 4] {
        let of_queries = [self.batch, self.queries, self.heads(), self.width];
        let of_keys = [self.batch, self.keys, self.key_heads, self.width];
        [of_queries, of_keys, of_keys, of_queries]
    }

    /// A sequence's valid queries and keys.
    fn valid(&self, sequence: usize) -> [usize; 2] {
        let valid = |lengths: Option<&Vec<i32>>, all: usize| {
            lengths.map_or(all, |lengths| lengths[sequence].clamp(0, all as i32) as usize)
        };
        let of_both = self.lengths.as_ref();
        [valid(of_both, self.queries), valid(self.key_lengths.as_ref().or(of_both), self.keys)]
    }

    /// Values for which a few keys dominate each softmax, with NaN in all the padding.
    pub fn draw(&self, values: &mut Values) -> Inputs {
        std::array::from_fn(|role| {
            let shape = self.shapes()[role];
            let drawn = values.within(-2.0..2.0, shape.iter().product());
            let mut tensor =
                Tensor::from_shape_vec(shape, drawn).unwrap().mapv(|x| round(self.dtype, x));
            for sequence in 0..self.batch {
                let valid = self.valid(sequence)[usize::from(role == 1 || role == 2)];
                tensor.slice_mut(s![sequence, valid.., .., ..]).fill(f64::NAN);
            }
            tensor
        })
    }

    pub fn layer(&self, portable: bool) -> Attention {
        let layer = Attention::new(self.batch, self.queries, self.heads(), self.width);
        let layer = layer.keys(self.keys).key_heads(self.key_heads).causal(self.causal);
        self.scale.map_or(layer, |scale| layer.scale(scale)).portable(portable)
    }

    pub fn run(&self, stream: &Stream, inputs: &Inputs, portable: bool) -> Result<Results> {
        let (mut layer, shapes) = (self.layer(portable), self.shapes());
        let spacings =
            if let Layout::Strided(all) = self.layout { all } else { [Spacing::DENSE; 8] };
        let input = |role: usize, values| Stored::input(stream, self.dtype, spacings[role], values);
        let output = |role: usize, shape| Stored::output(stream, self.dtype, spacings[role], shape);
        let [q, k, v, dy] = [0, 1, 2, 3].map(|role| input(role, &inputs[role]));
        let mut y = output(4, shapes[0]);
        let mut grads = [0, 1, 2].map(|role| output(5 + role, shapes[role]));
        if let Layout::Strided(_) = self.layout {
            for (role, stored) in
                ROLES.into_iter().zip([&q, &k, &v, &dy, &y].into_iter().chain(&grads))
            {
                layer = layer.strides(role, stored.strides());
            }
        }
        let joined = matches!(self.layout, Layout::Packed)
            .then(|| concatenate![Axis(2), inputs[0], inputs[1], inputs[2]]);
        let mut packed = joined.as_ref().map(|qkv| (input(0, qkv), output(5, qkv.dim().into())));
        let [lengths, key_lengths] = [&self.lengths, &self.key_lengths].map(|lengths| {
            let lengths: Vec<_> = lengths.as_ref()?.iter().copied().map(f64::from).collect();
            Some(Guarded::new(stream, DType::I32, &lengths))
        });
        macro_rules! with_lengths {
            ($tensors:expr) => {{
                let tensors = lengths.iter().fold($tensors, |tensors, of| tensors.lengths(of));
                key_lengths.iter().fold(tensors, |tensors, of| tensors.key_lengths(of))
            }};
        }
        let rows = (self.batch, self.heads(), self.queries);
        let mut logs = f32_output(stream, rows.0 * rows.1 * rows.2);
        let mut scratch = Scratch::new(stream, layer.scratch_bytes()?);
        let [q, k, v, dy] = [&q, &k, &v, &dy].map(|stored| &stored.memory);

        let tensors = match &packed {
            Some((qkv, _)) => AttentionForward::packed(&qkv.memory, &mut y.memory),
            None => AttentionForward::new(q, k, v, &mut y.memory),
        };
        layer.forward(stream, with_lengths!(tensors.log_sum_exp(&mut logs)))?;
        let tensors = match &mut packed {
            Some((qkv, dqkv)) => {
                AttentionBackward::packed(&qkv.memory, &y.memory, &logs, dy, scratch.view_mut())
                    .dqkv(&mut dqkv.memory)
            }
            None => {
                let [dq, dk, dv] = grads.each_mut().map(|grad| &mut grad.memory);
                AttentionBackward::new(q, k, v, &y.memory, &logs, dy, scratch.view_mut())
                    .dq(self.wanted[0].then_some(dq))
                    .dk(self.wanted[1].then_some(dk))
                    .dv(self.wanted[2].then_some(dv))
            }
        };
        layer.backward(stream, with_lengths!(tensors))?;

        scratch.assert_guards_intact(stream);
        let dqkv = packed.map(|(_, dqkv)| dqkv.read(stream));
        let ends = [0, self.group, self.group + 1, self.group + 2].map(|end| end * self.key_heads);
        let grads = [0, 1, 2].map(|i| match &dqkv {
            Some(dqkv) => Some(dqkv.slice(s![.., .., ends[i]..ends[i + 1], ..]).to_owned()),
            None => self.wanted[i].then(|| grads[i].read(stream)),
        });
        let log_sum_exp = Array3::from_shape_vec(rows, logs.read(stream)).unwrap();
        Ok(Results { y: y.read(stream), log_sum_exp, grads })
    }

    /// Runs both families of kernels on `inputs`, and checks them against the reference.
    pub fn check(&self, inputs: &Inputs) -> Outcome {
        for portable in [false, true] {
            let results = self.run(&stream(), inputs, portable)?;
            for sequence in 0..self.batch {
                for key_head in 0..self.key_heads {
                    self.check_group(inputs, &results, [sequence, key_head], portable);
                }
            }
        }
        Ok(())
    }

    fn check_group(
        &self,
        inputs: &Inputs,
        found: &Results,
        [sequence, key_head]: [usize; 2],
        portable: bool,
    ) {
        let ([q, k, v, dy], [queries, keys]) = (inputs, self.valid(sequence));
        let describe =
            |name, head| format!("{name} of head {:?} (portable: {portable})", (sequence, head));
        let compare = |name, found: Option<&Tensor>, head: usize, sums: &Sums| {
            let (Some(found), valid) = (found, sums.exact.nrows()) else { return };
            sums.assert_near(
                &describe(name, head),
                self.dtype,
                rows(found, [sequence, head], valid),
            );
            let padding = found.slice(s![sequence, valid.., head, ..]);
            assert!(padding.iter().all(|&x| x == 0.0), "the padding of {}", describe(name, head));
        };
        let scale = self.scale.map_or((self.width as f64).sqrt().recip(), f64::from);
        let [k, v] = [k, v].map(|tensor| rows(tensor, [sequence, key_head], keys));
        let [mut all_dk, mut all_dv] = [(); 2].map(|()| Sums::zeros((keys, self.width)));
        for head in key_head * self.group..(key_head + 1) * self.group {
            let [q, y, dy] =
                [q, &found.y, dy].map(|tensor| rows(tensor, [sequence, head], queries));
            let exact = Head::new([q, k, v], scale, self.causal, self.dtype);
            compare("y", Some(&found.y), head, &exact.forward());
            let mut logs = exact.log_sum_exp.to_vec();
            logs.resize(self.queries, f64::NEG_INFINITY);
            let found_logs = found.log_sum_exp.slice(s![sequence, head, ..]).to_vec();
            let score_size = scale * self.width as f64;
            assert_close_at(1.0 + score_size, describe("L", head), DType::F32, &found_logs, &logs);
            let [dq, dk, dv] = exact.backward(y, dy);
            compare("dq", found.grads[0].as_ref(), head, &dq);
            all_dk.add(&dk);
            all_dv.add(&dv);
        }
        compare("dk", found.grads[1].as_ref(), key_head, &all_dk);
        compare("dv", found.grads[2].as_ref(), key_head, &all_dv);
    }
}

/// The first `len` positions of one head.
fn rows(tensor: &Tensor, [sequence, head]: [usize; 2], len: usize) -> ArrayView2<'_, f64> {
    tensor.slice(s![sequence, ..len, head, ..])
}
