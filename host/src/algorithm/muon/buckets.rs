//! Sorts the matrices into buckets, and lays each bucket out in the scratch.
//!
//! A *bucket* is the matrices that are in the scratch at once, and go through one [`Iteration`].
//! They have the same shorter side and the same settings of the iteration. Those of a bucket that
//! also have the same shape form a [`Batch`].

use std::collections::BTreeMap;

use fusedstep_kernels::abi::{Matrix, Placement, Runs};

use super::iteration::{Batch, Iteration, Method};
use super::settings::Muon;
use crate::algorithm::passes::Members;
use crate::gemm::{Cursor, SymmetricKernels};
use crate::{Device, Error, Result};

/// Launches count their blocks with 32 bits. Each block takes at least 32 bytes of the scratch, so a
/// bucket of this size has fewer than 2³¹.
const MAX_BUCKET_BYTES: u64 = 1 << 34;

/// One matrix.
#[derive(Clone, Copy)]
struct Item {
    placement: Placement,
    shape: [u32; 2],
    /// The elements from one row to the next, in its parameter.
    pitch: usize,
}

pub struct Bucket<'a> {
    settings: &'a Muon,
    method: Method,
    /// Sorted by shape and pitch.
    items: Vec<Item>,
}

impl<'a> Bucket<'a> {
    /// The buckets of all the matrices that are updated on this rank. None needs more scratch than
    /// `members` allow, unless it has only one matrix.
    pub fn all(device: &Device, members: &Members<'a, Muon>) -> Result<Vec<Self>> {
        let groups = &members.groups;
        let iteration =
            |settings: &'a Muon| (settings.ns_steps, &settings.ns_coefficients, settings.portable);
        let first_alike = |own| groups.iter().position(|other| iteration(other) == iteration(own));
        let kinds: Vec<_> = groups.iter().map(|&settings| first_alike(settings)).collect();

        let mut alike = BTreeMap::<_, Self>::new();
        for member in members.params {
            let settings = groups[member.group];
            let all = settings.layout_of(member.name).series(member.name, member.shape)?;
            if member.len == 0 {
                continue;
            }
            let elements =
                all.iter().map(|s| s.count as f64 * f64::from(s.shape[0]) * f64::from(s.shape[1]));
            if elements.sum::<f64>() != member.len as f64 {
                return Err(Error::NotContiguous {
                    tensor: format!("`param` of `{}`", member.name),
                });
            }
            for series in all {
                let method = Method::new(settings, series.shape);
                let empty = || Self { settings, method, items: Vec::new() };
                let item = |index: usize| {
                    let start = (series.start + index * series.stride) as u64;
                    let (tensor, is_transposed) = (member.index as u32, series.is_transposed);
                    let placement = Placement { start, tensor, is_transposed };
                    Item { placement, shape: series.shape, pitch: series.pitch }
                };
                let bucket = alike.entry((kinds[member.group], method)).or_insert_with(empty);
                bucket.items.extend((0..series.count).map(item));
            }
        }
        let limit = (members.max_scratch_bytes as u64).min(MAX_BUCKET_BYTES);
        Ok(alike.into_values().flat_map(|bucket| bucket.cut(device, limit)).collect())
    }

    /// Cuts it into buckets of at most `limit` bytes. They may be up to a quarter smaller than
    /// would fit, where the last wave of each symmetric product then wastes less of the GPU.
    fn cut(mut self, device: &Device, limit: u64) -> Vec<Self> {
        self.items.sort_by_key(|item| (item.shape, item.pitch));
        let (kernels, mut rest, mut buckets) = (self.kernels(), &self.items[..], Vec::new());
        let waves = |count| kernels.waves(device, self.method.order, count) as f64 / count as f64;
        while !rest.is_empty() {
            let totals = rest.iter().scan(0, |total, item| {
                *total += self.bytes_of(item);
                Some(*total)
            });
            let most = totals.take_while(|&total| total <= limit).count().max(1);
            let counts = if most == rest.len() { most..=most } else { most - most / 4..=most };
            let count = counts.rev().min_by(|&a, &b| waves(a).total_cmp(&waves(b))).unwrap_or(most);
            buckets.push(Self { items: rest[..count].to_vec(), ..self });
            rest = &rest[count..];
        }
        buckets
    }

    pub fn placements(&self) -> impl Iterator<Item = Placement> {
        self.items.iter().map(|item| item.placement)
    }

    pub fn scratch_bytes(&self) -> u64 {
        self.items.iter().map(|item| self.bytes_of(item)).sum()
    }

    /// Its iteration in the scratch from `address` on, and how each batch is cut into spans.
    pub fn lay_out(&self, address: u64) -> (Iteration, Vec<Runs>) {
        let (items, cursor) = (&self.items, &mut Cursor { address });
        let (symmetric, mut first) = (self.symmetric_matrices(items.len() as u32, cursor), 0);
        let same_shape = items.chunk_by(|a, b| (a.shape, a.pitch) == (b.shape, b.pitch));
        let (batches, runs) = same_shape
            .map(|items| {
                let count = items.len() as u32;
                let batch = Batch { x: both_xs(&items[0], count, cursor), first, count };
                first += count;
                (batch, Runs::new(batch.x[0], items[0].pitch as u64))
            })
            .unzip();
        let rounds =
            self.settings.rounds().map(|round| round.map(|number| number as f32)).collect();
        (
            Iteration { method: self.method, rounds, kernels: self.kernels(), batches, symmetric },
            runs,
        )
    }

    fn bytes_of(&self, item: &Item) -> u64 {
        let mut cursor = Cursor { address: 0 };
        self.symmetric_matrices(1, &mut cursor);
        both_xs(item, 1, &mut cursor);
        cursor.address
    }

    fn symmetric_matrices(&self, count: u32, cursor: &mut Cursor) -> [Matrix; 4] {
        let mut matrices = [Matrix::ABSENT; 4];
        matrices[..self.method.symmetric_matrices()]
            .fill_with(|| cursor.batch(count, [self.method.order; 2], 2));
        matrices
    }

    fn kernels(&self) -> SymmetricKernels {
        let kernels = SymmetricKernels::for_order(self.method.order);
        if self.settings.portable { kernels.without_hopper() } else { kernels }
    }
}

fn both_xs(item: &Item, count: u32, cursor: &mut Cursor) -> [Matrix; 2] {
    [(); 2].map(|()| cursor.batch(count, item.shape, 2))
}
