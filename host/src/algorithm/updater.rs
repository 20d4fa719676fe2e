//! One algorithm's part in an `Optimizer`: its groups' settings on the device, and its launches.

use std::any::Any;
use std::sync::Arc;

use fusedstep_kernels::abi::{Controls, Groups, NO_GROUP, Ptr};
use fusedstep_kernels::rules::Group;

use super::definition::{Definition, KernelSettings};
use super::passes::{Launch, Members, Passes, Pipeline};
use crate::memory::{Array, Mirrored, Upload};
use crate::plan::Launcher;
use crate::{Result, Stream};

/// Updates the [`Members`] that it was made for, whatever their algorithm is.
pub(crate) trait Updater: Send + Sync {
    /// Replaces the settings of its group number `group`, from the next upload of its table.
    ///
    /// # Panics
    /// If `settings` are another algorithm's.
    fn set(&self, group: usize, settings: &dyn Any) -> Result<()>;

    /// The table of its groups' settings.
    fn table(&self) -> Arc<dyn Upload>;

    /// Queues the update.
    ///
    /// # Safety
    /// As for [`Launch::launch`]. `launcher` has the optimizer's tensors, and chunks only for the
    /// members.
    unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        controls: Controls,
        average_rate: Ptr<f32>,
    ) -> Result<()>;
}

pub struct UpdaterOf<A: Definition> {
    groups: Arc<Mirrored<Group<KernelSettings<A>>>>,
    group_of: Array<u32>,
    passes: Box<dyn Passes<A::Rule>>,
}

impl<A: Definition> UpdaterOf<A> {
    pub fn new(stream: &Stream, members: &Members<'_, A>) -> Result<Self> {
        const WHAT: &str = "the optimizer's tables";
        let rows = members.groups.iter().map(|settings| settings.to_group());
        let mut group_of = vec![NO_GROUP; members.tensors];
        for member in members.params {
            group_of[member.index] = member.group as u32;
        }
        stream.device().backend().load(&A::PREPARE.entry)?;
        Ok(Self {
            passes: A::passes(stream, members)?,
            groups: Arc::new(Mirrored::new(stream, WHAT, rows.collect::<Result<_>>()?)?),
            group_of: Array::from_slice(stream, WHAT, &group_of)?,
        })
    }
}

impl<A: Definition> Updater for UpdaterOf<A> {
    fn set(&self, group: usize, settings: &dyn Any) -> Result<()> {
        let settings: &A = settings.downcast_ref().expect("a group keeps its algorithm");
        settings.to_group().map(|row| self.groups.change(group, |old| *old = row))
    }

    fn table(&self) -> Arc<dyn Upload> {
        self.groups.clone()
    }

    unsafe fn launch(
        &self,
        launcher: &Launcher<'_>,
        controls: Controls,
        average_rate: Ptr<f32>,
    ) -> Result<()> {
        let (groups, group_of) =
            (self.groups.ptr(launcher.stream), self.group_of.ptr(launcher.stream));
        let pipeline = Pipeline { prepare: A::PREPARE, passes: &*self.passes };
        // SAFETY: the caller's conditions, and every member has a row in `groups`.
        unsafe {
            pipeline.launch(
                launcher,
                Groups::Table { groups, group_of },
                controls,
                Some(average_rate),
            )
        }
    }
}
