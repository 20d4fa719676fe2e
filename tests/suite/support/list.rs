//! Lists of guarded tensors.

use fusedstep::{DType, Plan, Stream};

use super::{Guarded, Placement, Values, assert_close, assert_same_bits};

/// Each entry's length, and where each of its `N` tensors lies.
pub type Shapes<const N: usize> = Vec<(usize, [Placement; N])>;

impl Values {
    /// Tensor number `role` of each entry. If `poisoned`, one element in all is not finite.
    pub fn list<const N: usize>(
        &mut self,
        stream: &Stream,
        shapes: &Shapes<N>,
        role: usize,
        poisoned: bool,
    ) -> Vec<Guarded> {
        let mut lists: Vec<_> = shapes.iter().map(|(len, _)| self.signed(*len)).collect();
        if poisoned {
            self.poison(lists.iter_mut());
        }
        let tensor =
            |((_, at), values): (&(_, [_; N]), Vec<_>)| Guarded::new(stream, at[role], &values);
        shapes.iter().zip(lists).map(tensor).collect()
    }

    /// Makes one element non-finite, if there is any. It is often a last one, which tails handle.
    pub fn poison<'a>(&mut self, lists: impl Iterator<Item = &'a mut Vec<f64>>) {
        let mut lists: Vec<_> = lists.filter(|list| !list.is_empty()).collect();
        if !lists.is_empty() {
            let list = lists.swap_remove(self.index(lists.len()));
            let index = if self.chance(0.5) { list.len() - 1 } else { self.index(list.len()) };
            list[index] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][self.index(3)];
        }
    }
}

/// One tensor of `dtype` for each of `lists`.
pub fn tensors(stream: &Stream, dtype: DType, lists: &[&[f64]]) -> Vec<Guarded> {
    lists.iter().map(|values| Guarded::new(stream, dtype, values)).collect()
}

pub fn plan_for(stream: &Stream, list: &[Guarded]) -> Plan {
    Plan::new(stream, list.iter().map(Guarded::len)).unwrap()
}

#[track_caller]
pub fn read_all(stream: &Stream, list: &[Guarded]) -> Vec<Vec<f64>> {
    list.iter().map(|tensor| tensor.read(stream)).collect()
}

/// Checks each tensor against `exact` of its index.
#[track_caller]
pub fn assert_list_close(stream: &Stream, list: &[Guarded], exact: impl Fn(usize) -> Vec<f64>) {
    for (index, tensor) in list.iter().enumerate() {
        let found = tensor.read(stream);
        assert_close(format_args!("tensor {index}"), tensor.dtype(), &found, &exact(index));
    }
}

#[track_caller]
pub fn assert_unchanged(stream: &Stream, list: &[Guarded], before: &[Vec<f64>]) {
    assert_same_bits(
        "a list that must not change",
        &read_all(stream, list).concat(),
        &before.concat(),
    );
}
