//! The one pass of a rule that needs nothing from other elements, in each state format.

use fusedstep_kernels::abi::{CompactArgs, UpdateArgs};
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::rules::Prepare;
use fusedstep_kernels::rules::compact::Compact;

use super::columns;
use super::passes::{Members, Passes};
use crate::memory::Array;
use crate::plan::Launcher;
use crate::{Result, Stream};

/// A kernel, and its twin that also updates the moving average.
pub struct Twins<Args: 'static> {
    pub plain: &'static Kernel<Args>,
    pub averaged: &'static Kernel<Args>,
}

impl<Args> Twins<Args> {
    /// Compiles the one that `members` need, and returns it.
    pub fn load<A>(
        &self,
        stream: &Stream,
        members: &Members<'_, A>,
    ) -> Result<&'static Kernel<Args>> {
        let kernel = if members.averages { self.averaged } else { self.plain };
        stream.device().backend().load(&kernel.entry).map(|()| kernel)
    }
}

impl<Step: Prepare> Twins<UpdateArgs<Step>> {
    /// The pass over `members` whose state is in full.
    pub fn passes<A>(
        &self,
        stream: &Stream,
        members: &Members<'_, A>,
    ) -> Result<Box<dyn Passes<Step>>> {
        Ok(Box::new(FullPass(self.load(stream, members)?)))
    }
}

/// A rule's update kernels for every state format.
pub struct EveryFormat<Step: Prepare> {
    pub full: Twins<UpdateArgs<Step>>,
    pub remainder: Twins<CompactArgs<Step>>,
    pub bf16_moments: Twins<CompactArgs<Step>>,
    pub eight_bit: Twins<CompactArgs<Step>>,
}

impl<Step: Prepare> EveryFormat<Step> {
    /// The pass over `members`, in their format.
    pub fn passes<A>(
        &self,
        stream: &Stream,
        members: &Members<'_, A>,
    ) -> Result<Box<dyn Passes<Step>>> {
        let twins = match members.compact {
            None => return self.full.passes(stream, members),
            Some(Compact::Remainder) => &self.remainder,
            Some(Compact::Bf16Moments) => &self.bf16_moments,
            Some(Compact::EightBit) => &self.eight_bit,
        };
        let (keys, counters) = (members.keys.clone(), members.counters.clone());
        Ok(Box::new(CompactPass { kernel: twins.load(stream, members)?, keys, counters }))
    }
}

/// One pass over state in full precision.
pub struct FullPass<Step: Prepare>(pub &'static Kernel<UpdateArgs<Step>>);

impl<Step: Prepare> Passes<Step> for FullPass<Step> {
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<Step>) -> Result<()> {
        // SAFETY: the caller's conditions.
        unsafe { launcher.over_chunks(self.0, update) }
    }
}

/// One pass over compact state.
struct CompactPass<Step: Prepare> {
    kernel: &'static Kernel<CompactArgs<Step>>,
    keys: Array<u32>,
    counters: Array<u64>,
}

impl<Step: Prepare> Passes<Step> for CompactPass<Step> {
    unsafe fn launch(&self, launcher: &Launcher<'_>, update: UpdateArgs<Step>) -> Result<()> {
        let args = CompactArgs {
            update,
            floors: launcher.column(columns::FLOORS),
            keys: self.keys.ptr(launcher.stream),
            counters: self.counters.ptr(launcher.stream),
        };
        // SAFETY: the caller's conditions, and both arrays have a value for each tensor.
        unsafe { launcher.over_chunks(self.kernel, args) }
    }
}
