//! Weight norm.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use candle_core::{DType, DeviceLocation, Result, Shape, Tensor};
use candle_nn::{Func, Init, VarBuilder};
use fusedstep::Stream;
use fusedstep::weight_norm::{
    Axis, Forward, Layer, PartialBackward, WeightNormBackward, WeightNormForward, WeightNormPlan,
};
use parking_lot::Mutex;

use super::arguments::{Arguments, require};
use super::autograd::{attach, gradient_for};
use super::kernels::{bridge_to, core_type, lend};
use crate::bridge::Bridge;

/// A weight that is trained as a direction `v` and gains `g`, as by `torch.nn.utils.weight_norm`.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_nn::{VarBuilder, VarMap};
/// use fusedstep_candle::layers;
///
/// let vb = VarBuilder::from_varmap(&VarMap::new(), DType::F32, &Device::Cpu);
/// let conv = layers::weight_norm((8, 2, 3), Some(0), vb)?.module(|x, w| x.conv1d(w, 1, 1, 1, 1));
/// let y = conv.forward(&Tensor::ones((1, 2, 5), DType::F32, &Device::Cpu)?)?;
/// assert_eq!(y.dims(), [1, 8, 5]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct WeightNorm {
    v: Tensor,
    g: Tensor,
    dim: Option<usize>,
}

impl WeightNorm {
    /// With the arguments of [`ops::weight_norm`](super::ops::weight_norm).
    pub fn new(v: Tensor, g: Tensor, dim: Option<usize>) -> Self {
        Self { v, g, dim }
    }

    /// The weight, from the present values of `v` and `g`. Call it in each forward pass.
    pub fn weight(&self) -> Result<Tensor> {
        normalise(&self.v, &self.g, self.dim)
    }

    /// The module that gives `layer` its input and the weight.
    pub fn module<'a>(
        self,
        layer: impl Fn(&Tensor, &Tensor) -> Result<Tensor> + Send + Sync + 'a,
    ) -> Func<'a> {
        candle_nn::func(move |x| layer(x, &self.weight()?))
    }
}

/// Loads `weight_g` and `weight_v`, or else `parametrizations.weight.original0` and `original1`, which
/// are the names in PyTorch's two schemes. `dim` is the axis that has a gain for each index, usually
/// 0; `None` is one gain in all.
///
/// New variables take the first names, with a Kaiming-normal `v` and gains of 1. On a GPU, this waits
/// while the driver compiles the kernels, so that no forward pass has to.
pub fn weight_norm(
    shape: impl Into<Shape>,
    dim: Option<usize>,
    vb: VarBuilder,
) -> Result<WeightNorm> {
    const PARAMETRIZED: [&str; 2] =
        ["parametrizations.weight.original0", "parametrizations.weight.original1"];
    let shape = shape.into();
    let gain_shape = gain_shape(shape.dims(), dim)?;
    let [g, v] =
        if vb.contains_tensor(PARAMETRIZED[0]) { PARAMETRIZED } else { ["weight_g", "weight_v"] };
    let v = vb.get_with_hints(shape, v, candle_nn::init::DEFAULT_KAIMING_NORMAL)?;
    if let Some(bridge) = bridge_to(v.device())? {
        plan_for(&bridge, &v, dim)?;
    }
    Ok(WeightNorm::new(v, vb.get_with_hints(gain_shape, g, Init::Const(1.0))?, dim))
}

/// `v·g/‖v‖`, with a norm for each index on axis `dim`, or one in all. As in PyTorch, `g` has the rank
/// of `v` with 1 on the other axes, or is a scalar. A slice of zeros gives NaN.
pub fn normalise(v: &Tensor, g: &Tensor, dim: Option<usize>) -> Result<Tensor> {
    let (arguments, v) = Arguments::new("weight_norm", "v", v)?;
    let g = arguments.alike("g", g, &gain_shape(v.dims(), dim)?)?;
    let Some(bridge) = bridge_to(v.device())? else {
        let summed: Vec<_> = (0..v.rank()).filter(|&axis| Some(axis) != dim).collect();
        let wide = v.to_dtype(DType::F32)?;
        let norms = wide.sqr()?.sum_keepdim(summed)?.sqrt()?;
        let factors = g.to_dtype(DType::F32)?.broadcast_div(&norms)?;
        return wide.broadcast_mul(&factors)?.to_dtype(v.dtype());
    };

    let plan = plan_for(&bridge, &v, dim)?;
    let (w, norms) = (bridge.output(v.shape(), v.dtype())?, bridge.output(g.shape(), DType::F32)?);
    lend!(bridge, [w, norms], [v, g], {
        let layer = (Forward { v: v.tensor()?, g: g.tensor()?, w: w.tensor()? }, norms.tensor()?);
        WeightNormForward::new().run(bridge.stream(), &mut plan.lock(), [layer])
    })?;
    Ok(attach(vec![Some(v.clone()), Some(g.clone())], w, move |bridge, _, dw| {
        let (dv, dg) = (gradient_for(bridge, &v)?, gradient_for(bridge, &g)?);
        lend!(bridge, [dv, dg], [dw, v, g, norms], {
            let tensors = PartialBackward::new(dw.tensor()?, v.tensor()?, g.tensor()?);
            let layer = (tensors.dv(dv.optional()?).dg(dg.optional()?), norms.tensor()?);
            WeightNormBackward::new().run_partial(bridge.stream(), &mut plan.lock(), [layer])
        })?;
        Ok(vec![dv, dg])
    })?)
}

fn gain_shape(shape: &[usize], dim: Option<usize>) -> Result<Vec<usize>> {
    let Some(dim) = dim else { return Ok(Vec::new()) };
    require("dim", dim, dim < shape.len(), "an axis of `v`, counted from 0")?;
    Ok(shape.iter().enumerate().map(|(axis, &size)| if axis == dim { size } else { 1 }).collect())
}

type SharedPlan = Arc<Mutex<WeightNormPlan>>;

/// Making a plan allocates, so each is kept for all weights of its shape.
fn plan_for(bridge: &Bridge, v: &Tensor, dim: Option<usize>) -> crate::Result<SharedPlan> {
    type Key = (DeviceLocation, Vec<usize>, Option<usize>, DType);
    static PLANS: LazyLock<Mutex<HashMap<Key, SharedPlan>>> = LazyLock::new(Mutex::default);
    let key = (v.device().location(), v.dims().to_vec(), dim, v.dtype());
    if let Some(plan) = PLANS.lock().get(&key) {
        return Ok(plan.clone());
    }
    let layer = Layer::new(v.dims(), dim.map_or(Axis::Whole, Axis::Keep), core_type(v))?;
    // It waits for the stream that it is given, so that must not be candle's.
    let idle = Stream::new(bridge.stream().device())?;
    let plan = Arc::new(Mutex::new(WeightNormPlan::new(&idle, [layer])?));
    Ok(PLANS.lock().entry(key).or_insert(plan).clone())
}
