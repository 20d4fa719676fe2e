//! All of an optimizer that depends on its list of parameters. Adding a group makes a new one,
//! which shares the old one's state.

use std::ops::Range;

use fusedstep_kernels::abi::Operand;
use fusedstep_kernels::list;
use fusedstep_kernels::rules::state::StateSpec;

use super::family::Families;
use super::format::{AVERAGE, Kept, MASTER, Part};
use super::mailbox::NormMailbox;
use super::registry::Registry;
use super::state::{Request, Storage, rounding_keys};
use crate::algorithm::columns;
use crate::distributed::{Exchange, Mode, Peers, Shares};
use crate::memory::Array;
use crate::plan::Slot;
use crate::{Plan, Result, Stream};

/// Enough for Muon to fill a GPU with the matrices of a model of any size.
const DEFAULT_SCRATCH_BYTES: usize = 1 << 30;

/// The builder's options that decide what is allocated and launched.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub rounding_seed: u64,
    /// How the ranks divide the work, if there are several.
    pub mode: Option<Mode>,
    pub averages: bool,
    pub watches: bool,
    pub max_scratch_bytes: Option<usize>,
}

pub struct Model {
    pub options: Options,
    pub registry: Registry,
    pub storage: Storage,
    pub families: Families,
    /// For the parameters that are updated here. Another rank's have no elements in it.
    pub plan: Plan,
    pub ranks: Option<Ranks>,
    /// Whether a rule keeps a running norm, and so needs both norms of each gradient.
    pub has_running_norms: bool,
    /// Each gradient's L2 norm and then each one's max norm, if a rule or a watcher needs them.
    pub grad_norms: Option<Array<f32>>,
    pub norm_mailbox: Option<NormMailbox>,
    /// What clipping adds to the norm: the most that any group's algorithm adds.
    pub clip_epsilon: f32,
}

/// What only a distributed optimizer has.
pub struct Ranks {
    /// For the caller's tensors, whole. The model's own plan is for the averaged gradients.
    pub plan: Plan,
    pub exchange: Exchange,
}

impl Model {
    /// Allocates what `registry` needs beyond the state in `earlier`, and compiles the kernels.
    /// The new parameters are not bound yet.
    pub fn new(
        stream: &Stream,
        (registry, options): (Registry, Options),
        earlier: Option<&Storage>,
        peers: Option<&Peers>,
    ) -> Result<Self> {
        let mut lengths: Vec<_> = registry.params.iter().map(|param| param.len).collect();
        let ranks =
            options.mode.zip(peers).map(|ranks| Ranks::new(stream, ranks, &registry, &lengths));
        let ranks = ranks.transpose()?;
        if let Some(ranks) = &ranks {
            ranks.exchange.shares.keep_ours(&mut lengths);
        }
        let keys = rounding_keys(options.rounding_seed, &registry.names);
        let storage = Storage::new(stream, earlier, &keys)?;

        let groups = || registry.groups.iter();
        let has_running_norms =
            groups().any(|group| group.kept.states.contains(&StateSpec::RUNNING_NORM));
        let needs_norms = has_running_norms || options.watches;
        let first_pass =
            if has_running_norms { &list::both_norms::partials } else { &list::l2_norm::partials };
        let kernels = [
            Some(&first_pass.entry),
            Some(&list::control::decide.entry),
            needs_norms.then_some(&list::norm::combine.entry),
            options.watches.then_some(&list::watch::post.entry),
        ];
        kernels
            .into_iter()
            .flatten()
            .try_for_each(|kernel| stream.device().backend().load(kernel))?;

        let tensors = lengths.len();
        let grad_norms = || Array::zeroed(stream, "the gradients' norms", 2 * tensors);
        let mut model = Self {
            families: Families::new(
                stream,
                &registry,
                &storage,
                &lengths,
                (options.averages, options.max_scratch_bytes.unwrap_or(DEFAULT_SCRATCH_BYTES)),
            )?,
            plan: Plan::named(stream, "the optimizer", lengths, registry.names.clone())?,
            grad_norms: needs_norms.then(grad_norms).transpose()?,
            norm_mailbox: options
                .watches
                .then(|| NormMailbox::new(stream.device(), tensors))
                .transpose()?,
            clip_epsilon: groups()
                .map(|group| group.settings.facts().clip_epsilon)
                .fold(0.0, f32::max),
            has_running_norms,
            options,
            registry,
            storage,
            ranks,
        };
        model.allocate(stream, 0..tensors, Registry::kept)?;
        Ok(model)
    }

    /// Gives a group more states, which start from zeros. Waits for `stream`.
    pub fn start_states(
        &mut self,
        stream: &Stream,
        group: usize,
        states: &'static [StateSpec],
    ) -> Result<()> {
        let kept = Kept { states, ..self.registry.groups[group].kept };
        let params = self.registry.groups[group].params.clone();
        self.allocate(stream, params.clone(), |_, _| kept)?;
        self.registry.groups[group].kept = kept;
        self.set_columns(params);
        Ok(())
    }

    /// Allocates what these parameters lack.
    fn allocate(
        &mut self,
        stream: &Stream,
        params: Range<usize>,
        kept: impl Fn(&Registry, usize) -> Kept,
    ) -> Result<()> {
        let Self { registry, storage, plan, options, .. } = self;
        let requests = params.flat_map(|param| {
            let (kept, len) = (kept(registry, param), plan.lengths()[param]);
            let parts = kept.parts(registry.params[param].dtype, options.averages);
            parts.into_iter().map(move |part| Request { param, part, format: kept.format, len })
        });
        storage.allocate(stream, requests)
    }

    /// Puts these parameters and their state in the plan's table. A step adds the gradients.
    pub fn set_columns(&mut self, params: Range<usize>) {
        for index in params {
            let (kept, param) = (self.registry.kept(index), self.registry.params[index].operand);
            let part = |part| self.storage.operand(index, part);
            let mut set = |slot, operand| self.plan.set(slot, index, operand);
            let master = part(kept.format.compact().map_or(MASTER, |_| Part::Remainder));
            let (weight, copy) =
                if master.is_present() { (master, param) } else { (param, Operand::ABSENT) };
            set(columns::WEIGHT, weight);
            set(columns::COPY, copy);
            set(columns::FLOORS, part(Part::Floors(kept.moments().len())));
            set(columns::AVERAGE, part(AVERAGE));
            for (&state, slot) in kept.moments().iter().zip(columns::STATE) {
                set(slot, part(Part::State(state)));
            }
            if let Some(ranks) = &self.ranks {
                set(columns::GRAD, ranks.exchange.average(index));
            }
        }
    }
}

impl Ranks {
    fn new(
        stream: &Stream,
        (mode, peers): (Mode, &Peers),
        registry: &Registry,
        lengths: &[usize],
    ) -> Result<Self> {
        let mut plan =
            Plan::named(stream, "the optimizer", lengths.into(), registry.names.clone())?;
        let shares =
            Shares::new(mode, (&registry.work(), &registry.additions), peers.rank, peers.size);
        let exchange = Exchange::new(stream, (mode, shares), lengths, peers.rank, peers.size)?;
        (0..lengths.len()).for_each(|tensor| plan.set(Slot::OUT, tensor, exchange.average(tensor)));
        Ok(Self { plan, exchange })
    }
}
