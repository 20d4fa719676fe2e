//! The MLP, forward and then backward.

use anyhow::{Result, bail, ensure};
use fusedstep::mlp::{Activation, Backward, Forward, Linear, MlpBackward, MlpForward, Network};
use fusedstep::{Stream, TensorMut};

use super::tensors::whole;
use super::{Case, Tensors};
use crate::AnyBuffer;

pub fn mlp(case: &Case, stream: &Stream, tensors: &mut Tensors) -> Result<()> {
    let (sizes, dtype): (Vec<usize>, _) = (case.arg("sizes")?, tensors.dtype("x")?);
    let network = Network::new(&sizes, dtype)?.bias(case.switch("bias")?);
    let network = network.activation(activation(&case.arg::<String>("activation")?)?);
    let batch = tensors.shape("x")?.iter().product::<usize>() / sizes[0];
    // Outputs start as NaN, so an element that is never written fails.
    let output = |len| AnyBuffer::new(stream, dtype, &vec![f64::NAN; len]);

    // Each layer's weight, and then its bias if it has one.
    let (mut roles, mut parameters, mut grads) = (Vec::new(), Vec::new(), Vec::new());
    let each_layer = 1 + usize::from(network.has_bias());
    for (layer, &[inputs, outputs]) in sizes.array_windows().enumerate() {
        let both = [(format!("w{layer}"), outputs * inputs), (format!("b{layer}"), outputs)];
        for (role, len) in both.into_iter().take(each_layer) {
            let parameter = tensors.take(&role)?;
            ensure!(parameter.len() == len, "`{role}` has {} elements, not {len}", parameter.len());
            roles.push(role);
            parameters.push(parameter);
            grads.push(output(len)?);
        }
    }
    let parameters = parameters.iter_mut().map(whole).collect::<Result<Vec<_>>>()?;
    let layers = || parameters.chunks(each_layer);

    let [mut y, mut dx] = [output(batch * sizes[network.layers()])?, output(batch * sizes[0])?];
    let (mut x, mut reserved) = (tensors.take("x")?, output(network.reserved_len(batch)?)?);
    let [x, mut reserved] = [whole(&mut x)?, whole(&mut reserved)?];
    let forward = Forward { x: x.view(), y: whole(&mut y)?, reserved: reserved.view_mut() };
    let linears = layers().map(|layer| linear(layer.iter().map(TensorMut::view)));
    MlpForward::new(&network, batch).run(stream, forward, linears)?;

    if tensors.has("dy") {
        let mut workspace = output(network.workspace_len(batch)?)?;
        let [dy] = tensors.get(["dy"])?;
        let backward = Backward {
            x: x.view(),
            y: whole(&mut y)?.into(),
            reserved: reserved.view(),
            dy: whole(dy)?.into(),
            workspace: whole(&mut workspace)?,
        };
        let mut grads = grads.iter_mut().map(whole).collect::<Result<Vec<_>>>()?.into_iter();
        let layers =
            layers().map(|layer| (layer[0].view(), linear(grads.by_ref().take(each_layer))));
        let operation = MlpBackward::new(&network, batch).input_grad(whole(&mut dx)?);
        operation.run(stream, backward, layers)?;
    }
    tensors.put_back("y", y);
    tensors.put_back("dx", dx);
    roles.iter().zip(grads).for_each(|(role, grad)| tensors.put_back(&format!("d{role}"), grad));
    Ok(())
}

fn linear<Tensor>(mut tensors: impl Iterator<Item = Tensor>) -> Linear<Tensor> {
    let weight = Linear::new(tensors.next().expect("every layer has a weight"));
    tensors.fold(weight, Linear::bias)
}

fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "none" => Activation::None,
        "relu" => Activation::Relu,
        "sigmoid" => Activation::Sigmoid,
        "gelu" => Activation::Gelu,
        other => bail!("argument `activation` is {other}"),
    })
}
