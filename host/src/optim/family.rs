//! The groups that share an algorithm and a state format, and so share their launches.

use std::sync::Arc;

use fusedstep_kernels::abi::{Controls, Ptr};

use super::registry::{Group, Registry};
use super::state::Storage;
use crate::algorithm::{Erased, Member, Members, Updater};
use crate::memory::Upload;
use crate::plan::{Launcher, Layout};
use crate::{Result, Stream};

/// Every group's family. A step launches each family once, however its groups are interleaved
/// with others.
pub struct Families {
    list: Vec<Family>,
    /// For each group, its family and its position among that family's groups.
    places: Vec<(usize, usize)>,
}

struct Family {
    updater: Box<dyn Updater>,
    /// The chunks of its own parameters. The only family needs none: it has all of the plan's.
    layout: Option<Layout>,
}

impl Families {
    /// `lengths` are the elements of each parameter that are updated on this rank.
    pub fn new(
        stream: &Stream,
        registry: &Registry,
        storage: &Storage,
        lengths: &[usize],
        (averages, max_scratch_bytes): (bool, usize),
    ) -> Result<Self> {
        let key = |group: &Group| (group.settings.facts().name, group.kept.format);
        let (mut families, mut places) = (Vec::<Vec<&Group>>::new(), Vec::new());
        for group in &registry.groups {
            let found = families.iter().position(|family| key(family[0]) == key(group));
            let family = found.unwrap_or(families.len());
            families.resize(families.len().max(family + 1), Vec::new());
            places.push((family, families[family].len()));
            families[family].push(group);
        }

        let family = |groups: &Vec<&Group>| {
            let indices = groups.iter().flat_map(|group| group.params.clone());
            let member = |index: usize| Member {
                index,
                group: places[registry.params[index].group].1,
                name: &registry.names[index],
                shape: registry.params[index].shape,
                len: lengths[index],
            };
            let params: Vec<_> = indices.map(member).collect();
            let members = Members {
                groups: groups.iter().map(|group| &*group.settings).collect(),
                params: &params,
                tensors: lengths.len(),
                compact: groups[0].kept.format.compact(),
                averages,
                max_scratch_bytes,
                keys: &storage.keys,
                counters: &storage.counters,
            };
            let mut own_lengths = vec![0; lengths.len()];
            params.iter().for_each(|member| own_lengths[member.index] = member.len);
            Ok(Family {
                updater: groups[0].settings.updater(stream, members)?,
                layout: (families.len() > 1)
                    .then(|| Layout::new(stream, &own_lengths))
                    .transpose()?,
            })
        };
        Ok(Self { list: families.iter().map(family).collect::<Result<_>>()?, places })
    }

    /// Gives a group new settings of the same algorithm, from the next upload of [`Self::tables`].
    pub fn set(&self, group: usize, settings: &dyn Erased) -> Result<()> {
        let (family, position) = self.places[group];
        self.list[family].updater.set(position, settings.as_any())
    }

    /// The tables of the groups' settings.
    pub fn tables(&self) -> impl Iterator<Item = Arc<dyn Upload>> {
        self.list.iter().map(|family| family.updater.table())
    }

    /// Queues every family's update.
    ///
    /// # Safety
    /// As for [`Updater::launch`], with a launcher for all the lengths that these were made for.
    pub unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        controls: Controls,
        average_rate: Ptr<f32>,
    ) -> Result<()> {
        self.list.iter().try_for_each(|Family { updater, layout }| {
            // SAFETY: the caller's conditions. A family's layout has the plan's lengths or zeros.
            // Families run one after another, so each has the plan's scratch to itself.
            unsafe {
                let own = launcher.narrowed(layout.as_ref().unwrap_or(launcher.layout));
                updater.launch(&own, controls, average_rate)
            }
        })
    }
}
