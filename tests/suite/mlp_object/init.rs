//! Initial parameters, and their names.

use fusedstep::mlp::{Activation, Mlp, Network};
use fusedstep::{DType, Float, bf16, f16};
use fusedstep_tests::{Number, round};

use super::{read, read_params, small};
use crate::support::*;

#[test]
fn a_seed_gives_the_same_numbers_in_every_release() {
    fn in_type<T: Float + Number>() {
        let stream = stream();
        let rounded = SEED_42.map(|value| match T::DTYPE {
            DType::F64 => value,
            half_or_single => round(half_or_single, round(DType::F32, value)),
        });
        let found = read_params(&stream, &small::<T>(&stream, &[1, 2, 1], 42));
        assert_same_bits(T::DTYPE, &found, &rounded);
    }
    const SEED_42: [f64; 7] = [
        0.8013084300221699,
        -0.46190853122836034,
        1.0943713046367833,
        0.3284870830625662,
        -0.6818068585597115,
        0.1913083509143131,
        0.1962265296745266,
    ];
    in_type::<f64>();
    in_type::<f32>();
    in_type::<f16>();
    in_type::<bf16>();

    let stream = stream();
    let many = read_params(&stream, &small::<f64>(&stream, &[101, 67, 3], u64::MAX));
    assert_eq!(crc32fast::hash(bytemuck::cast_slice(&many)), 1_574_676_065);
}

#[test]
fn parameters_are_normal_with_the_specified_variances() -> Outcome {
    let stream = stream();
    let mlp = small::<f32>(&stream, &[30, 4000, 10], 1);
    for (name, variance) in
        [("0.weight", 2.0 / 4030.0), ("2.weight", 2.0 / 4010.0), ("0.bias", 1.0 / 4000.0)]
    {
        let values = read(&stream, [mlp.param(name)?]);
        let count = values.len() as f64;
        // Each moment of a standard normal, and the variance of a sample of that power.
        for (power, moment, spread) in [(1, 0.0, 1.0), (2, 1.0, 2.0), (4, 3.0, 96.0)] {
            let powers = values.iter().map(|value| (value / f64::sqrt(variance)).powi(power));
            let found = powers.sum::<f64>() / count;
            let four_sigma = 4.0 * f64::sqrt(spread / count);
            assert!((found - moment).abs() < four_sigma, "moment {power} of {name} is {found}");
        }
    }
    Ok(())
}

#[test]
fn names_follow_a_sequential_or_are_given() -> Outcome {
    let stream = stream();
    let network = Network::new(&[3, 4, 2], DType::F32)?;
    let build = |network: Network| Mlp::<f32>::new(&stream, network, 1, 0);
    let names = |mlp: &Mlp<f32>| mlp.params().map(|(name, _)| name).collect::<Vec<_>>().join(" ");

    let mlp = build(network.clone())?;
    assert_eq!(names(&mlp), "0.weight 2.weight 0.bias 2.bias");
    let lengths = mlp.weights().chain(mlp.biases()).map(|(_, param)| param.len());
    assert_eq!((mlp.weights().len(), lengths.collect()), (2, vec![12, 8, 4, 2]));
    assert_refused!(mlp.param("1.weight"), UnknownName, "`1.weight`");
    assert_refused!(mlp.grad("0"), UnknownName, "`0`");
    assert_eq!(names(&mlp.with_layer_names(["fc", ""])?), "fc.weight weight fc.bias bias");

    let bare = build(network.clone().activation(Activation::None).bias(false))?;
    assert_eq!((names(&bare).as_str(), bare.biases().len()), ("0.weight 1.weight", 0));

    assert_refused!(build(network.clone())?.with_layer_names(["a"]), InvalidSetting, "each layer");
    let endless = std::iter::repeat("a");
    assert_refused!(build(network.clone())?.with_layer_names(endless), InvalidSetting, "`names`");
    assert_refused!(build(network)?.with_layer_names(["a", "a"]), DuplicateName, "`a`");
    Ok(())
}

#[test]
fn impossible_networks_are_refused() -> Outcome {
    let stream = stream();
    let build = |widths: &[usize], dtype, max_batch| {
        Mlp::<f32>::new(&stream, Network::new(widths, dtype)?, max_batch, 0)
    };
    assert_refused!(build(&[2, 2], DType::F16, 1), WrongType, "f16", "f32");
    assert_refused!(build(&[2, 2], DType::F32, usize::MAX), TooLarge, "the batch");
    for (widths, max_batch) in [([1 << 30, 1 << 30], 0), ([1, 1 << 30], 1 << 30)] {
        use fusedstep::Error::{OutOfMemory, TooLarge};
        let result = build(&widths, DType::F32, max_batch);
        assert!(matches!(result, Err(OutOfMemory { .. } | TooLarge { .. })), "{result:?}");
    }
    Ok(())
}
