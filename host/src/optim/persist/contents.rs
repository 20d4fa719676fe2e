//! The tensors in an optimizer's checkpoint.

use crate::algorithm::Facts;
use crate::checkpoint::{Contents, Item, Values};
use crate::memory::Shape;
use crate::optim::format::{AVERAGE, Kept};
use crate::optim::object::Optimizer;
use crate::{DType, GroupSettings};

/// The last part of the name of a parameter's step count.
pub const STEP: &str = "step";

/// The name of one of a parameter's tensors.
pub fn key(param: &str, part: &str) -> String {
    format!("state.{param}.{part}")
}

/// The parameter in a [`key`].
pub fn param_of(key: &str) -> Option<&str> {
    Some(key.strip_prefix("state.")?.rsplit_once('.')?.0)
}

/// How one parameter's state is stored.
#[derive(Clone, Copy)]
pub struct Stored {
    pub kept: Kept,
    /// Whether it has master weights or remainders. A file does not say which half type it was.
    pub is_half: bool,
}

impl<A: GroupSettings> Optimizer<A> {
    /// How the optimizer itself stores the state of parameter number `index`.
    pub(super) fn stored(&self, index: usize) -> Stored {
        let registry = &self.model.registry;
        Stored { kept: registry.kept(index), is_half: registry.params[index].dtype != DType::F32 }
    }

    /// Whether state that is stored as `saved` needs converting for parameter number `index`.
    pub(super) fn needs_converting(&self, index: usize, saved: Stored) -> bool {
        let ours = self.stored(index);
        (ours.kept.format, ours.is_half) != (saved.kept.format, saved.is_half)
    }

    /// The algorithm of all groups, or [`Facts::MIXED`].
    pub(super) fn algorithm_name(&self) -> &'static str {
        let names = self.model.registry.groups.iter().map(|group| group.settings.facts().name);
        names.reduce(|a, b| if a == b { a } else { Facts::MIXED }).unwrap_or(A::WITHOUT_GROUPS.name)
    }

    /// The tensors of a file that has each parameter as in `saved`, or lacks it. A tensor comes
    /// with the optimizer's memory if that holds the same bytes on this rank.
    pub(super) fn contents(
        &self,
        saved: &[Option<Stored>],
        has_average: bool,
        counts: &[u64],
    ) -> Contents<'_> {
        let (registry, mut contents) = (&self.model.registry, Contents::new());
        for (index, (name, &count)) in registry.names.iter().zip(counts).enumerate() {
            let Some(Stored { kept, is_half }) = saved[index] else { continue };
            contents.insert(key(name, STEP), Item::Count(count));
            let param = registry.params[index];
            for part in kept.parts(if is_half { DType::Bf16 } else { DType::F32 }, has_average) {
                let same_format = kept.format == registry.kept(index).format || part == AVERAGE;
                let here = same_format && self.other_owner(index).is_none();
                let values = Values {
                    dtype: kept.format.dtype(part),
                    len: part.len(param.len),
                    shape: if part.is_per_element() { param.shape } else { Shape::UNKNOWN },
                    bytes: self.model.storage.bytes(index, part).filter(|_| here),
                    owner: self.owner(index),
                };
                contents.insert(key(name, part.name()), Item::Values(values));
            }
        }
        contents
    }
}
