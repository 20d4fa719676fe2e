//! Muon, whose step is mostly matrix products.
//!
//! `layout` finds the matrices in each parameter, and `buckets` sorts them into those that share
//! the scratch and their launches. `launches` then takes each bucket through `iteration`.

mod buckets;
mod iteration;
mod launches;
mod layout;
mod settings;
mod split;

use std::collections::HashSet;

use fusedstep_kernels::abi::PrepareArgs;
use fusedstep_kernels::kernel::Kernel;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::Group;
use fusedstep_kernels::rules::muon::{MuonSettings, MuonStep};

use self::iteration::Method;
use self::launches::Launches;
pub use self::layout::MatrixLayout;
pub use self::settings::{AdjustLr, Muon, NewtonSchulz};
pub use self::split::{MuonSplit, split_for_muon};
use super::common::{self, WeightDecay};
use super::definition::{Definition, Facts};
use super::passes::{Members, Passes};
use crate::memory::Shape;
use crate::settings::{positive, require};
use crate::{Error, Result, Stream};

/// The operations of the iteration that take as long as one element of AdamW's step: 28 bytes at
/// 3 TB/s, and 500 TFLOP/s, as on an H100.
const FLOPS_PER_ELEMENT: f64 = 4700.0;

impl Definition for Muon {
    type Rule = MuonStep;
    const FACTS: Facts = Facts::new("Muon");
    const PREPARE: &'static Kernel<PrepareArgs<MuonStep>> = &list::muon::prepare;

    fn passes(stream: &Stream, members: &Members<'_, Self>) -> Result<Box<dyn Passes<MuonStep>>> {
        let present: HashSet<_> = members.params.iter().map(|p| (p.group, p.name)).collect();
        for (group, settings) in members.groups.iter().enumerate() {
            if let Some(name) =
                settings.layouts.keys().find(|name| !present.contains(&(group, name)))
            {
                return Err(Error::NoMatrix {
                    param: name.clone(),
                    problem: "a group has a layout for it, but no such parameter".into(),
                    remedy: "give `Muon::layout` only the names of the group's own parameters",
                });
            }
        }
        Ok(Box::new(Launches::new(stream, members)?))
    }

    fn to_group(&self) -> Result<Group<MuonSettings>> {
        let is_valid = (0.0..1.0).contains(&self.momentum);
        let rule = MuonSettings {
            momentum: require("momentum", self.momentum, is_valid, "at least 0 and below 1")?,
            epsilon: positive("epsilon", self.epsilon)?,
            adjustment: self.adjust_lr.for_kernels(),
            nesterov: self.nesterov,
        };
        common::group(self.lr, WeightDecay::Decoupled(self.weight_decay), false, rule)
    }

    fn learning_rate(&self) -> f64 {
        self.lr
    }

    fn with_lr(self, lr: f64) -> Self {
        self.lr(lr)
    }

    fn set_lr(&mut self, lr: f64) {
        self.lr = lr;
    }

    fn check_for_optimizer(&self) -> Result<()> {
        self.check_iteration()
    }

    fn fixed_difference(&self, new: &Self) -> Option<&'static str> {
        let differences = [
            ("ns_steps", self.ns_steps != new.ns_steps),
            ("ns_coefficients", self.ns_coefficients != new.ns_coefficients),
            ("ns_form", self.ns_form != new.ns_form),
            ("default_layout", self.default_layout != new.default_layout),
            ("layouts", self.layouts != new.layouts),
            ("portable", self.portable != new.portable),
        ];
        differences.into_iter().find_map(|(setting, differs)| differs.then_some(setting))
    }

    fn resuming(&self, saved: Self, is_shared: &dyn Fn(&str) -> bool) -> Self {
        let ours = self.layouts.clone().into_iter().filter(|(name, _)| !is_shared(name));
        let layouts = saved.layouts.into_iter().filter(|(name, _)| is_shared(name));
        Self { layouts: layouts.chain(ours).collect(), portable: self.portable, ..saved }
    }

    fn work(&self, name: &str, shape: Shape, len: usize) -> usize {
        // A shape that does not suit is refused by `passes`.
        let all = self.layout_of(name).series(name, shape).unwrap_or_default();
        let flops = all.iter().map(|series| {
            let elements = series.shape.map(f64::from).iter().product();
            series.count as f64 * Method::new(self, series.shape).flops(elements, self.ns_steps)
        });
        len.saturating_add((flops.sum::<f64>() / FLOPS_PER_ELEMENT) as usize)
    }
}
