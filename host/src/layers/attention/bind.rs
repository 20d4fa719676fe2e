//! Checks the tensors of a call, and describes them for the kernels.

use fusedstep_kernels::abi::{AttentionShape, Heads};

use super::strides::{AttentionTensor, Layout, Strides};
use super::tensors::{Inputs, Lengths};
use crate::check::{Access, Checker, Len, Types};
use crate::{DType, Error, Result, TensorMut, TensorRef, settings};

/// What a call's tensors are checked against.
pub struct Binder<'a> {
    pub shape: AttentionShape,
    pub width: usize,
    pub strides: &'a [Option<Strides>; AttentionTensor::COUNT],
    /// The type of the queries.
    pub dtype: DType,
}

impl Binder<'_> {
    /// The queries, the keys and the values.
    pub fn inputs(&self, check: &mut Checker<'_>, inputs: Inputs<'_>) -> Result<[Heads; 3]> {
        use AttentionTensor::{K, Q, V};
        match inputs {
            Inputs::Separate([q, k, v]) => {
                Ok([self.read(check, Q, q)?, self.read(check, K, k)?, self.read(check, V, v)?])
            }
            Inputs::Packed(qkv) => self.packed(check, ("qkv", [Q, K, V]), qkv, Access::Read),
        }
    }

    /// Their gradients.
    pub fn grads(
        &self,
        check: &mut Checker<'_>,
        separate: [Option<TensorMut<'_>>; 3],
        dqkv: Option<TensorMut<'_>>,
    ) -> Result<[Heads; 3]> {
        let roles = [AttentionTensor::Dq, AttentionTensor::Dk, AttentionTensor::Dv];
        let mut grads = [Heads::ABSENT; 3];
        for ((grad, role), tensor) in grads.iter_mut().zip(roles).zip(separate) {
            let Some(tensor) = tensor else { continue };
            if dqkv.is_some() {
                let tensor = check.describe(role.name());
                return Err(Error::UnexpectedTensor { tensor, operation: "a call with `dqkv`" });
            }
            *grad = self.write(check, role, tensor)?;
        }
        dqkv.map_or(Ok(grads), |dqkv| self.packed(check, ("dqkv", roles), dqkv.0, Access::Write))
    }

    pub fn read(
        &self,
        check: &mut Checker<'_>,
        role: AttentionTensor,
        tensor: TensorRef<'_>,
    ) -> Result<Heads> {
        self.one(check, role, tensor, Access::Read)
    }

    pub fn write(
        &self,
        check: &mut Checker<'_>,
        role: AttentionTensor,
        tensor: TensorMut<'_>,
    ) -> Result<Heads> {
        self.one(check, role, tensor.0, Access::Write)
    }

    /// The shape, with these valid lengths.
    pub fn shape(&self, check: &mut Checker<'_>, lengths: Lengths<'_>) -> Result<AttentionShape> {
        let AttentionShape { batch, queries, keys, .. } = self.shape;
        if lengths.of_both.is_some() && lengths.of_keys.is_none() && keys != queries {
            return Err(Error::MissingTensor { tensor: check.describe("key_lengths") });
        }
        let batch = batch as usize;
        let mut bind =
            |name, view: Option<_>| view.map(|view| check.input(name, view, batch)).transpose();
        let query_lengths = bind("lengths", lengths.of_both)?;
        let key_lengths = bind("key_lengths", lengths.of_keys)?.or(query_lengths);
        Ok(AttentionShape { query_lengths, key_lengths, ..self.shape })
    }

    /// The queries of every head and sequence.
    pub fn all_queries(&self) -> usize {
        self.shape.first_row([self.shape.batch, 0], self.shape.queries)
    }

    fn one(
        &self,
        check: &mut Checker<'_>,
        role: AttentionTensor,
        tensor: TensorRef<'_>,
        access: Access,
    ) -> Result<Heads> {
        let (shape, strides) = (&self.shape, self.strides[role as usize]);
        let layout = match role.follows_keys() {
            true => self.layout(shape.keys, shape.key_heads as usize, strides),
            false => self.layout(shape.queries, shape.heads() as usize, strides),
        };
        if let Some(strides) = strides.filter(|_| access == Access::Write && !layout.is_nested()) {
            let expected = "strides under which no two heads of an output overlap or interleave";
            return Err(bad_strides(role, strides, expected));
        }
        let len =
            if strides.is_some() { Len::AtLeast(layout.span()) } else { layout.span().into() };
        let found = check.tensor(role.name().into(), tensor, self.types(), len, access)?;
        Ok(layout.heads(found.address(), 0))
    }

    /// The three windows of a tensor called `name`, which stand for `roles`.
    fn packed(
        &self,
        check: &mut Checker<'_>,
        (name, roles): (&'static str, [AttentionTensor; 3]),
        tensor: TensorRef<'_>,
        access: Access,
    ) -> Result<[Heads; 3]> {
        let AttentionShape { queries, keys, key_heads, .. } = self.shape;
        settings::require(
            "keys",
            keys,
            keys == queries,
            "the number of queries, for a packed tensor",
        )?;
        for role in roles {
            if let Some(strides) = self.strides[role as usize] {
                return Err(bad_strides(role, strides, "nothing, since a packed tensor is dense"));
            }
        }
        let (heads, key_heads) = (self.shape.heads() as usize, key_heads as usize);
        let layout = self.layout(queries, heads + 2 * key_heads, None);
        let found =
            check.tensor(name.into(), tensor, self.types(), layout.span().into(), access)?;
        Ok([0, heads, heads + key_heads]
            .map(|first_head| layout.heads(found.address(), first_head)))
    }

    fn layout(&self, positions: u32, heads: usize, strides: Option<Strides>) -> Layout {
        Layout::new([self.shape.batch as usize, positions as usize, heads, self.width], strides)
    }

    /// The queries are checked first, so it is they that are refused if the type is not a half one.
    fn types(&self) -> Types {
        if matches!(self.dtype, DType::F16 | DType::Bf16) { self.dtype.into() } else { Types::Half }
    }
}

fn bad_strides(role: AttentionTensor, strides: Strides, expected: &'static str) -> Error {
    let setting = format!("`strides` of `{}`", role.name());
    Error::InvalidSetting { setting, value: format!("{strides:?}"), expected }
}
