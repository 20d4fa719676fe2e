//! Finding a `VarStore`'s trainable variables, and those that no group has yet.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use tch::{Tensor, nn};

use crate::bridge::address_of;
use crate::{Error, Result};

/// A trainable variable of a `VarStore`, for a group to select.
#[derive(Debug)]
#[non_exhaustive]
pub struct Variable {
    /// Its name in the store, such as `blocks.0.weight`.
    pub name: String,
    /// The variable itself.
    pub tensor: Tensor,
    /// The number that it got from `nn::Path::set_group`, by default 0.
    pub group: usize,
}

/// Watches a `VarStore`, which may gain variables at any time.
#[derive(Debug)]
pub struct Store {
    shared: Arc<Mutex<nn::Variables>>,
    /// How many trainable variables it had at the last look, and their names.
    seen: (usize, HashSet<String>),
    /// Sorted by name, so that the order of a hash map changes no result.
    ungrouped: Vec<Variable>,
}

impl Store {
    pub fn new(vars: &nn::VarStore) -> Self {
        Self { shared: vars.variables_.clone(), seen: Default::default(), ungrouped: Vec::new() }
    }

    /// The variables that are in no group and that `select` accepts.
    pub fn select(&mut self, mut select: impl FnMut(&Variable) -> bool) -> Vec<Variable> {
        self.find_new();
        let copy = |Variable { name, tensor, group }: &Variable| Variable {
            name: name.clone(),
            tensor: tensor.shallow_clone(),
            group: *group,
        };
        self.ungrouped.iter().filter(|var| select(var)).map(copy).collect()
    }

    /// Like [`Self::select`], for a `group` that must have some.
    pub fn select_for(
        &mut self,
        group: &str,
        select: impl FnMut(&Variable) -> bool,
    ) -> Result<Vec<Variable>> {
        let vars = self.select(select);
        if vars.is_empty() { Err(Error::EmptyGroup { group: group.into() }) } else { Ok(vars) }
    }

    pub fn mark_grouped(&mut self, vars: &[Variable]) {
        let names: HashSet<_> = vars.iter().map(|var| &var.name).collect();
        self.ungrouped.retain(|var| !names.contains(&var.name));
    }

    /// Only frozen variables may be in no group.
    pub fn require_grouped(&mut self) -> Result<()> {
        match self.select(|var| var.tensor.requires_grad()).into_iter().next() {
            Some(Variable { name, .. }) => Err(Error::Ungrouped { name }),
            None => Ok(()),
        }
    }

    fn find_new(&mut self) {
        let store = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let (count, names) = &mut self.seen;
        if *count == store.trainable_variables.len() {
            return;
        }
        *count = store.trainable_variables.len();
        // The trainable variables have no names, and the named ones include buffers. tch cannot
        // compare two handles, so they are paired by their memory.
        let key = |tensor: &Tensor| (address_of(tensor), tensor.size());
        let trainable = store.trainable_variables.iter();
        let groups: HashMap<_, _> = trainable.map(|var| (key(&var.tensor), var.group)).collect();
        for (name, tensor) in &store.named_variables {
            if let Some(&group) = groups.get(&key(tensor))
                && names.insert(name.clone())
            {
                let (name, tensor) = (name.clone(), tensor.shallow_clone());
                self.ungrouped.push(Variable { name, tensor, group });
            }
        }
        self.ungrouped.sort_by(|a, b| a.name.cmp(&b.name));
    }
}
