//! A backward pass in which variables' gradients go around candle's sums.

use std::cell::RefCell;
use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId};

thread_local! {
    /// Present while this thread is in [`backward`].
    static COLLECTOR: RefCell<Option<Collector>> = const { RefCell::new(None) };
}

struct Collector {
    /// The graph that is being differentiated. A custom operation may differentiate another one in the
    /// meantime, as recomputation does, and those gradients are not ours to take.
    nodes: HashSet<TensorId>,
    gradients: GradStore,
}

/// Like `loss.backward()`, but faster. A variable's gradients may be added in another order.
///
/// candle adds each gradient to a new tensor of zeros, which is two launches and four passes over it.
/// Here the fused layers put their variables' gradients straight into the result.
/// [`Optimizer::backward_step`](crate::Optimizer::backward_step) uses it.
///
/// ```
/// use candle_core::{Device, Var};
/// use fusedstep_candle::layers::{self, ops};
///
/// let weight = Var::new(&[[2.0_f32]], &Device::Cpu)?;
/// let grads = layers::backward(&ops::linear(&weight, &weight, None)?)?;
/// assert_eq!(grads.get(&weight).unwrap().to_vec2::<f32>()?, [[4.0]]);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn backward(loss: &Tensor) -> Result<GradStore> {
    struct Restore(Option<Collector>);
    impl Drop for Restore {
        fn drop(&mut self) {
            COLLECTOR.set(self.0.take());
        }
    }
    let nodes = loss.sorted_nodes().into_iter().map(Tensor::id).collect();
    let collector = Collector { nodes, gradients: GradStore::default() };
    let _restore = Restore(COLLECTOR.replace(Some(collector)));
    let mut gradients = loss.backward()?;
    gradients.extend(COLLECTOR.take().expect("it was just set").gradients)?;
    Ok(gradients)
}

/// Takes the `gradient` that the operation which made `output` has for `input`, if that is a variable
/// and the call comes from [`backward`]. Otherwise returns it, for candle.
pub(super) fn collect(
    output: &Tensor,
    input: &Tensor,
    gradient: Option<Tensor>,
) -> Result<Option<Tensor>> {
    COLLECTOR.with_borrow_mut(|collector| match (collector, gradient) {
        (Some(Collector { nodes, gradients }), Some(mut sum))
            if input.is_variable() && nodes.contains(&output.id()) =>
        {
            if let Some(earlier) = gradients.remove(input) {
                sum = (earlier + sum)?;
            }
            gradients.insert(input, sum);
            Ok(None)
        }
        (_, gradient) => Ok(gradient),
    })
}
