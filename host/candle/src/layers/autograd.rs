//! Joins a kernel's results to candle's graph.
//!
//! One of candle's custom operations has at most three inputs and one output. A layer with more is
//! several operations, joined by empty tensors that only set the order of their backward
//! passes. The real gradients go from one to the next through a [`Mailbox`].

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, DType, Device, Layout, Shape,
    Storage, Tensor,
};
use parking_lot::Mutex;

use super::backward::collect;
use crate::Result;
use crate::bridge::{Bridge, pool};

/// One for each input, and present for each that is [tracked](is_tracked).
pub type Gradients = Vec<Option<Tensor>>;

/// Whether a variable may lie behind `tensor`. If not it is frozen, and needs no gradient.
pub fn is_tracked<'a>(tensor: impl Into<Option<&'a Tensor>>) -> bool {
    tensor.into().is_some_and(Tensor::track_op)
}

/// A tensor to receive the gradient of `input`, unless that is absent or frozen.
pub fn gradient_for<'a>(
    bridge: &Bridge,
    input: impl Into<Option<&'a Tensor>>,
) -> Result<Option<Tensor>> {
    let tracked = input.into().filter(|input| input.track_op());
    tracked.map(|input| bridge.output(input.shape(), input.dtype())).transpose()
}

/// Makes `output`, a [`Bridge::output`] with no clones, a differentiable function of `inputs`.
/// `backward` is given the output and its gradient, which is contiguous.
pub fn attach(
    inputs: Vec<Option<Tensor>>,
    output: Tensor,
    backward: impl Fn(&Bridge, Tensor, Tensor) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let tracked: Vec<_> = inputs.iter().map(is_tracked).collect();
    let of_tracked = move |y: &Tensor, dy: &Tensor| {
        let all = backward(&Bridge::new(y.device())?, y.clone(), dy.contiguous()?)?;
        Ok(all.into_iter().zip(&tracked).filter_map(|(grad, kept)| kept.then_some(grad)).collect())
    };
    let inputs: Vec<_> = inputs.into_iter().flatten().filter(Tensor::track_op).collect();
    chain(&inputs, output, Box::new(of_tracked))
}

/// Like [`attach`], for two outputs. `backward` runs once, with the gradient of each that has one.
pub fn attach_pair(
    inputs: Vec<Option<Tensor>>,
    outputs: [Tensor; 2],
    backward: impl Fn(&Bridge, [Tensor; 2], [Option<Tensor>; 2]) -> Result<Gradients>
    + Send
    + Sync
    + 'static,
) -> Result<[Tensor; 2]> {
    if !inputs.iter().any(is_tracked) {
        return Ok(outputs);
    }
    let mailboxes: [Mailbox<Tensor>; 2] = Default::default();
    // Detached, or the graph would own itself and never be freed.
    let saved: Arc<std::sync::OnceLock<[Tensor; 2]>> = Arc::default();
    let hub = attach(inputs, link(outputs[0].device())?, {
        let (mailboxes, saved) = (mailboxes.clone(), saved.clone());
        move |bridge, _, _| {
            let outputs = saved.get().expect("they are saved before the pair is returned").clone();
            backward(bridge, outputs, mailboxes.each_ref().map(Mailbox::take))
        }
    })?;
    let branch = |output, mailbox: Mailbox<Tensor>| {
        attach(vec![Some(hub.clone())], output, move |bridge, _, gradient| {
            mailbox.put(gradient);
            Ok(vec![Some(link(bridge.device())?)])
        })
    };
    let ([first, second], [first_mailbox, second_mailbox]) = (outputs, mailboxes);
    let outputs = [branch(first, first_mailbox)?, branch(second, second_mailbox)?];
    saved.get_or_init(|| outputs.each_ref().map(Tensor::detach));
    Ok(outputs)
}

/// From an output and its gradient to the gradients of the operation's inputs.
type Backward = Box<dyn Fn(&Tensor, &Tensor) -> Result<Gradients> + Send + Sync>;

/// One operation for the first two inputs, and a chain of others before it for the rest.
fn chain(inputs: &[Tensor], output: Tensor, backward: Backward) -> Result<Tensor> {
    Ok(match inputs {
        [] => output,
        [a] => a.apply_op1(Operation::new(output, backward))?,
        [a, b] => a.apply_op2(b, Operation::new(output, backward))?,
        [a, b, c] => a.apply_op3(b, c, Operation::new(output, backward))?,
        [a, b, rest @ ..] => {
            let sender = Mailbox::<Gradients>::default();
            let receiver = sender.clone();
            let receive = move |_: &_, _: &_| Ok(receiver.take().expect("the sender runs first"));
            let earlier = chain(rest, link(a.device())?, Box::new(receive))?;
            let send = move |y: &Tensor, dy: &Tensor| {
                let mut gradients = backward(y, dy)?;
                sender.put(gradients.split_off(2));
                gradients.push(Some(link(y.device())?));
                Ok(gradients)
            };
            a.apply_op3(b, &earlier, Operation::new(output, Box::new(send)))?
        }
    })
}

/// Stands between two operations of one layer, and for its own gradient. candle launches nothing for
/// an empty tensor, but only a memory pool can allocate one.
fn link(device: &Device) -> Result<Tensor> {
    Ok(Tensor::zeros(usize::from(pool::is_lacking(device)), DType::F32, device)?)
}

/// Hands a value to a later operation of the same backward pass. Each thread has its own slot,
/// because two may differentiate one graph at once.
#[derive(Clone)]
struct Mailbox<T>(Arc<Mutex<HashMap<ThreadId, T>>>);

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Mailbox<T> {
    fn put(&self, value: T) {
        self.0.lock().insert(thread::current().id(), value);
    }

    fn take(&self) -> Option<T> {
        self.0.lock().remove(&thread::current().id())
    }
}

/// A custom operation whose forward pass has already been queued, so it only hands over the result.
struct Operation {
    output: Mutex<Option<Tensor>>,
    backward: Backward,
}

impl Operation {
    fn new(output: Tensor, backward: Backward) -> Self {
        Self { output: Mutex::new(Some(output)), backward }
    }

    fn result(&self) -> Option<(Shape, Storage)> {
        let output = self.output.lock().take()?;
        Some((output.shape().clone(), Bridge::into_storage(output)))
    }

    /// Those that candle must add up.
    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        let mut gradients: [_; N] =
            (self.backward)(y, dy)?.try_into().expect("each input has an entry");
        for (input, gradient) in inputs.into_iter().zip(&mut gradients) {
            *gradient = collect(y, input, gradient.take())?;
        }
        Ok(gradients)
    }
}

/// Implements one of candle's traits, given a name for each input's gradient.
macro_rules! custom_op {
    ($trait:ident, $gradients:ty, $($input:ident),+) => {
        #[allow(unused_variables, unused_parens)]
        impl $trait for Operation {
            fn name(&self) -> &'static str {
                "fusedstep"
            }

            custom_op!(@forward cpu_fwd, Cpu, CpuStorage, $($input),+);
            custom_op!(@forward cuda_fwd, Cuda, CudaStorage, $($input),+);

            fn bwd(
                &self,
                $($input: &Tensor,)+
                y: &Tensor,
                dy: &Tensor,
            ) -> candle_core::Result<$gradients> {
                let [$($input),+] = self.gradients([$($input),+], y, dy)?;
                Ok(($($input),+))
            }
        }
    };
    (@forward $method:ident, $device:ident, $storage:ty, $($input:ident),+) => {
        fn $method(
            &self,
            $($input: &$storage, _: &Layout),+
        ) -> candle_core::Result<($storage, Shape)> {
            match self.result() {
                Some((shape, Storage::$device(storage))) => Ok((storage, shape)),
                _ => candle_core::bail!("a fused layer's operation cannot be applied again"),
            }
        }
    };
}

custom_op!(CustomOp1, Option<Tensor>, a);
custom_op!(CustomOp2, (Option<Tensor>, Option<Tensor>), a, b);
custom_op!(CustomOp3, (Option<Tensor>, Option<Tensor>, Option<Tensor>), a, b, c);
