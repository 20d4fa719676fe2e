//! Saving and loading parameters.

use std::fs;

use fusedstep::mlp::{Activation, Mlp, Network};
use fusedstep::ops::{CrossEntropy, CrossEntropyTensors};
use fusedstep::{Buffer, CheckpointProblem, DType, Error, Float, Graph, Stream, bf16, f16};
use fusedstep_tests::Number;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::{read, read_params, small};
use crate::support::*;

const WIDTHS: &[usize] = &[3, 2, 1];

type Tensor = (&'static str, Dtype, Vec<usize>, Vec<u8>);

fn tensor<T: Number>(name: &'static str, dtype: Dtype, shape: &[usize], values: &[f64]) -> Tensor {
    let values: Vec<_> = values.iter().copied().map(T::narrow).collect();
    (name, dtype, shape.into(), bytemuck::cast_slice(&values).into())
}

/// The `state_dict` of `Sequential(Linear(3, 2), ReLU(), Linear(2, 1))`, in every type at once.
fn sequential() -> Vec<Tensor> {
    vec![
        tensor::<f32>("0.weight", Dtype::F32, &[2, 3], &[1.0, 2.0, 3.0, -4.0, 5.0, 6.0]),
        tensor::<bf16>("0.bias", Dtype::BF16, &[2], &[0.5, -1.0]),
        tensor::<f64>("2.weight", Dtype::F64, &[1, 2], &[2.0, 0.25]),
        tensor::<f16>("2.bias", Dtype::F16, &[1], &[-3.0]),
    ]
}

fn serialize(tensors: &[Tensor]) -> Vec<u8> {
    let views = tensors.iter().map(|(name, dtype, shape, bytes)| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap()
}

fn load<T: Float>(stream: &Stream, mlp: &mut Mlp<T>, bytes: &[u8]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    mlp.load(stream, &file)
}

fn loads_and_saves<T: Float + Number>(stored_as: Dtype) -> Outcome {
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    let mut mlp = small::<T>(&stream, WIDTHS, 1);
    load(&stream, &mut mlp, &serialize(&sequential()))?;
    let x = Buffer::from_slice(&stream, &[1.0, 0.0, 2.0].map(T::narrow))?;
    assert_eq!(read(&stream, [mlp.forward(&stream, &x)?]), [13.75]);

    let path = folder.path().join("mlp.safetensors");
    mlp.save(&stream, &path)?;
    let drawn = small::<T>(&stream, WIDTHS, 2).with_layer_names(["hidden", "head"])?;
    drawn.save(&stream, &path)?;
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    let bytes = fs::read(&path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.len(), 4);
    for ((name, param), shape) in drawn.params().zip([&[2, 3][..], &[1, 2], &[2], &[1]]) {
        let (saved, values) = (file.tensor(name).unwrap(), param.to_vec(&stream)?);
        assert_eq!((saved.dtype(), saved.shape()), (stored_as, shape));
        assert_eq!(saved.data(), bytemuck::cast_slice::<T, u8>(&values));
    }

    let mut mlp = mlp.with_layer_names(["hidden", "head"])?;
    mlp.load(&stream, &path)?;
    assert_same_bits("the parameters", &read_params(&stream, &mlp), &read_params(&stream, &drawn));
    Ok(())
}

#[test]
fn every_type_loads_and_saves_linears_layout() -> Outcome {
    loads_and_saves::<f32>(Dtype::F32)?;
    loads_and_saves::<f64>(Dtype::F64)?;
    loads_and_saves::<f16>(Dtype::F16)?;
    loads_and_saves::<bf16>(Dtype::BF16)
}

/// PyTorch 2.13 wrote the file, from `Sequential(Linear(3, 4), GELU(), Linear(4, 2))`. The expected
/// numbers are its own, after `.double()`.
#[test]
fn a_file_from_pytorch_gives_pytorchs_loss_and_gradient() -> Outcome {
    let stream = stream();
    let network = Network::new(&[3, 4, 2], DType::F64)?.activation(Activation::Gelu);
    let mut mlp = Mlp::<f64>::new(&stream, network.last_activation(Activation::None), 2, 0)?;
    load(&stream, &mut mlp, include_bytes!("../../data/pytorch-sequential.safetensors"))?;

    let x = Buffer::from_slice(&stream, &[1.0, -2.0, 0.5, 0.0, 3.0, -1.0])?;
    let labels = Buffer::from_slice(&stream, &[1, 0])?;
    let [mut row_losses, mut loss, mut dy, mut dx] =
        [2, 1, 4, 6].map(|len| Buffer::<f64>::zeroed(&stream, len).unwrap());
    let tensors = CrossEntropyTensors {
        logits: mlp.forward(&stream, &x)?.into(),
        labels: labels.view(),
        row_losses: (&mut row_losses).into(),
        loss: (&mut loss).into(),
    };
    CrossEntropy::new(2).grad(&mut dy).run(&stream, tensors)?;
    mlp.backward_with_input_grad(&stream, &x, &dy, &mut dx)?;

    assert_close("the loss", DType::F64, &loss.to_vec(&stream)?, &[0.7016755262662921]);
    let expected = [
        [-0.013625789767325555, 0.0229658968167322, 0.011092150047747117],
        [0.006075633739674829, 0.0276420907411962, -0.006093099488003366],
    ];
    assert_close("dx", DType::F64, &dx.to_vec(&stream)?, expected.as_flattened());
    Ok(())
}

#[test]
fn loading_rounds_to_nearest_and_keeps_what_is_not_finite() -> Outcome {
    let (stream, mut tensors) = (stream(), sequential());
    let values = [2049.0, 2051.0, 65_519.0, -1e-30, f64::NEG_INFINITY, f64::NAN];
    tensors[0] = tensor::<f32>("0.weight", Dtype::F32, &[2, 3], &values);
    let mut mlp = small::<f16>(&stream, WIDTHS, 1);
    load(&stream, &mut mlp, &serialize(&tensors))?;
    let expected = [2048.0, 2052.0, 65_504.0, -0.0, f64::NEG_INFINITY, f64::NAN];
    assert_same_bits("the weight", &read(&stream, [mlp.param("0.weight")?]), &expected);
    Ok(())
}

#[test]
fn a_bad_file_is_refused_before_anything_is_written() {
    let stream = stream();
    let mut mlp = small::<f16>(&stream, WIDTHS, 1);
    let before = read_params(&stream, &mlp);
    let mut refused = |bytes: &[u8], words: &[&str]| {
        let error = refusal(load(&stream, &mut mlp, bytes), words);
        assert_same_bits(&error, &read_params(&stream, &mlp), &before);
        let Error::Checkpoint { problem, .. } = error else { panic!("{error:?}") };
        problem
    };

    let floats = |name, shape: &[usize], value| {
        Some(tensor::<f32>(name, Dtype::F32, shape, &vec![value; shape.iter().product()]))
    };
    for (removed, added, words) in [
        ("2.bias", None, "lacks `2.bias`"),
        ("", floats("4.weight", &[1, 1], 0.0), "an extra `4.weight`"),
        ("2.bias", floats("head.bias", &[1], 0.0), "lacks `2.bias`, and has an extra `head.bias`"),
        ("2.weight", floats("2.weight", &[2, 1], 0.0), "the shape [2, 1], not [1, 2]"),
        ("2.weight", floats("2.weight", &[2], 0.0), "the shape [2], not [1, 2]"),
        ("2.bias", floats("2.bias", &[1], -65_520.0), "too large for f16"),
        ("2.bias", Some(tensor::<i32>("2.bias", Dtype::I32, &[1], &[0.0])), "is I32"),
    ] {
        let kept = sequential().into_iter().filter(|tensor| tensor.0 != removed);
        let problem = refused(&serialize(&kept.chain(added).collect::<Vec<_>>()), &[words]);
        assert!(matches!(problem, CheckpointProblem::Mismatch(_)), "{problem:?}");
    }

    let whole = serialize(&sequential());
    for len in 0..whole.len() {
        refused(&whole[..len], &["damaged"]);
    }
    refused(&[&whole[..], &[0]].concat(), &["damaged"]);
    refused(b"PK\x03\x04 a zip archive, as `torch.save` writes", &["not a safetensors file"]);
}

#[test]
fn named_layers_load_from_a_larger_models_file() -> Outcome {
    let (stream, file) = (stream(), tempfile::NamedTempFile::new().unwrap());
    let names = ["mlp.up.weight", "mlp.up.bias", "mlp.down.weight", "mlp.down.bias"];
    let renamed =
        sequential().into_iter().zip(names).map(|(old, name)| (name, old.1, old.2, old.3));
    let others = [
        tensor::<f64>("embed.weight", Dtype::F64, &[3], &[1e300; 3]),
        tensor::<i32>("position_ids", Dtype::I32, &[2], &[0.0, 1.0]),
    ];
    fs::write(&file, serialize(&renamed.chain(others).collect::<Vec<_>>())).unwrap();

    let mut mlp = small::<f16>(&stream, WIDTHS, 1).with_layer_names(["mlp.up", "mlp.down"])?;
    refusal(mlp.load(&stream, &file), &["an extra `embed.weight`", "`load_from_model`"]);
    mlp.load_from_model(&stream, &file)?;
    let x = Buffer::from_slice(&stream, &[1.0, 0.0, 2.0].map(f16::from_f32))?;
    assert_eq!(read(&stream, [mlp.forward(&stream, &x)?]), [13.75]);

    let mut misnamed = mlp.with_layer_names(["mlp.up", "mlp.out"])?;
    refusal(misnamed.load_from_model(&stream, &file), &["lacks `mlp.out.weight`"]);
    let unbiased = Mlp::<f16>::new(&stream, Network::new(WIDTHS, DType::F16)?.bias(false), 1, 0)?;
    let mut unbiased = unbiased.with_layer_names(["mlp.up", "mlp.down"])?;
    refusal(unbiased.load_from_model(&stream, &file), &["an extra `mlp.down.bias`"]);
    Ok(())
}

#[test]
fn parameters_pass_through_little_host_memory() -> Outcome {
    const BYTES: usize = 1025 * 2048 * 4;
    let (stream, file) = (stream(), tempfile::NamedTempFile::new().unwrap());
    let [saved, mut loaded] = [1, 2].map(|seed| small::<f32>(&stream, &[1025, 2048], seed));
    let saving = host_allocations(|| saved.save(&stream, &file).unwrap());
    let loading = host_allocations(|| loaded.load(&stream, &file).unwrap());
    for peak in [saving.peak_bytes, loading.peak_bytes] {
        assert!((1..BYTES / 3).contains(&peak), "{peak} bytes for {BYTES} of parameters");
    }
    for ((_, saved), (_, loaded)) in saved.params().zip(loaded.params()) {
        assert!(saved.to_vec(&stream)? == loaded.to_vec(&stream)?);
    }
    Ok(())
}

#[test]
fn bad_paths_and_captures_are_refused() {
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    let mut mlp = small::<f32>(&stream, WIDTHS, 1);
    let missing = folder.path().join("absent").join("mlp");
    assert_refused!(mlp.save(&stream, &missing), Checkpoint, "absent");
    assert_refused!(mlp.load(&stream, &missing), Checkpoint, "absent");
    assert_refused!(mlp.save(&stream, &folder), Checkpoint, "not a regular file");

    let (path, bytes) = (folder.path().join("mlp"), serialize(&sequential()));
    fs::write(&path, &bytes).unwrap();
    let saving = Graph::capture(&device(), |stream| mlp.save(stream, &path));
    assert_refused!(saving, Capturing, "captured");
    assert_eq!(fs::read(&path).unwrap(), bytes);
    let loading = Graph::capture(&device(), |stream| mlp.load(stream, &path));
    assert_refused!(loading, Capturing, "captured");
}
