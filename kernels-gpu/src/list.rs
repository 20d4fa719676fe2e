//! The one list of kernels: GPU entry points, emulator dispatch and typed launches come from it.

use crate::abi::*;
use crate::entry::{self, mlp, tuning::*, weight_norm};
use crate::kernel::kernels;
use crate::rules::{Bf16, F16, adagrad::*, adam::*, lamb::*, novograd::*, sgd::*};
use crate::shapes::*;

/// A Hopper product as a function of its argument alone. A shape cannot be a generic parameter.
macro_rules! on_hopper {
    ($type:ty, $product:expr, $shape:expr) => {
        |args| mlp::hopper::product::<$type, $product, { $shape.eights() }>(args, $shape)
    };
}

kernels! {
    /// Euclidean norms.
    l2_norm {
        partials(NormArgs) = entry::norm::partials::<false>, NORM;
    }
    /// Euclidean and max norms in one pass.
    both_norms {
        partials(NormArgs) = entry::norm::partials::<true>, NORM;
    }
    /// The second pass of every norm.
    norm {
        combine(CombineArgs) = entry::norm::combine, WIDE_BLOCK;
    }
    /// The decisions of a mixed-precision step.
    control {
        decide(DecideArgs) = entry::control::decide, WIDE_BLOCK;
        update_scaler(Ptr<Scaler>) = entry::control::update_scaler, ONE_WARP;
        update_scale(UpdateScaleArgs) = entry::control::update_scale, ONE_WARP;
    }
    /// What a rank adds to the sums over all ranks.
    ranks {
        contribute(ContributeArgs) = entry::ranks::contribute, LINEAR;
        tally(TallyArgs) = entry::ranks::tally, WIDE_BLOCK;
    }
    /// Scaling, unscaling and clipping.
    scale {
        apply(ScaleArgs) = entry::linear::scale::<f32>, LINEAR;
    }
    /// Scaling of `f64`.
    scale_f64 {
        apply(ScaleArgs) = entry::linear::scale::<f64>, LINEAR;
    }
    /// Scaling that also measures its input.
    scale_and_norm {
        apply(ScaleNormArgs) = entry::linear::scale_and_norm, LINEAR;
    }
    /// Weighted sums.
    axpby {
        apply(AxpbyArgs) = entry::linear::axpby, LINEAR;
    }
    /// Zeroing.
    zero {
        apply(ZeroArgs) = entry::linear::zero::<f32>, LINEAR;
        apply_f64(ZeroArgs) = entry::linear::zero::<f64>, LINEAR;
    }
    /// Softmax cross-entropy.
    cross_entropy {
        rows_f32(CrossEntropyArgs) = entry::cross_entropy::rows::<f32>, LOSS_ROWS;
        rows_f16(CrossEntropyArgs) = entry::cross_entropy::rows::<F16>, LOSS_ROWS;
        rows_bf16(CrossEntropyArgs) = entry::cross_entropy::rows::<Bf16>, LOSS_ROWS;
        mean(MeanLossArgs) = entry::cross_entropy::mean::<f32>, WIDE_BLOCK;
    }
    /// Softmax cross-entropy of `f64`.
    cross_entropy_f64 {
        rows(CrossEntropyArgs) = entry::cross_entropy::rows::<f64>, LOSS_ROWS;
        mean(MeanLossArgs) = entry::cross_entropy::mean::<f64>, WIDE_BLOCK;
    }
    /// Adam, AdamW and AMSGrad.
    adam {
        prepare(PrepareArgs<AdamSettings>) = entry::prepare::prepare::<AdamStep<f32>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdamStep<f32>>, UPDATE;
    }
    /// Adam in `f64`.
    adam_f64 {
        prepare(PrepareArgs<AdamSettings>) = entry::prepare::prepare::<AdamStep<f64>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdamStep<f64>>, UPDATE_F64;
    }
    /// Adam with a remainder for master weights.
    adam_remainder {
        update(CompactArgs) = entry::compact::remainder::<AdamStep<f32>>, UPDATE;
    }
    /// Adam with a remainder and `bf16` moments.
    adam_bf16_moments {
        update(CompactArgs) = entry::compact::bf16_moments::<AdamStep<f32>>, BF16_MOMENTS;
    }
    /// Adam with 8-bit state.
    adam_eight_bit {
        update(CompactArgs) = entry::compact::eight_bit::<AdamStep<f32>>, EIGHT_BIT;
    }
    /// SGD with momentum.
    sgd {
        prepare(PrepareArgs<SgdSettings>) = entry::prepare::prepare::<SgdStep>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<SgdStep>, UPDATE;
    }
    /// SGD with a remainder for master weights.
    sgd_remainder {
        update(CompactArgs) = entry::compact::remainder::<SgdStep>, UPDATE;
    }
    /// SGD with a remainder and `bf16` moments.
    sgd_bf16_moments {
        update(CompactArgs) = entry::compact::bf16_moments::<SgdStep>, BF16_MOMENTS;
    }
    /// SGD with 8-bit state.
    sgd_eight_bit {
        update(CompactArgs) = entry::compact::eight_bit::<SgdStep>, EIGHT_BIT;
    }
    /// Adagrad.
    adagrad {
        prepare(PrepareArgs<AdagradSettings>) = entry::prepare::prepare::<AdagradStep<f32>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdagradStep<f32>>, UPDATE;
    }
    /// Adagrad in `f64`.
    adagrad_f64 {
        prepare(PrepareArgs<AdagradSettings>) = entry::prepare::prepare::<AdagradStep<f64>>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<AdagradStep<f64>>, UPDATE_F64;
    }
    /// NovoGrad.
    novograd {
        prepare(PrepareArgs<NovoGradSettings>) = entry::prepare::prepare::<NovoGradStep>, PER_TENSOR;
        update(UpdateArgs) = entry::update::update::<NovoGradStep>, UPDATE;
    }
    /// LAMB.
    lamb {
        prepare(PrepareArgs<LambSettings>) = entry::prepare::prepare::<LambStep>, PER_TENSOR;
        moments(LambArgs) = entry::lamb::moments::<false>, LAMB_MOMENTS;
        update(LambArgs) = entry::lamb::update, UPDATE;
    }
    /// LAMB in two calls, with a stored direction.
    lamb_stages {
        first(LambArgs) = entry::lamb::moments::<true>, LAMB_STAGE1;
        second(LambStage2Args) = entry::lamb::stage2, LINEAR;
    }
    /// Weight norm of rows of `f32`.
    rows_f32 {
        forward(RowArgs) = weight_norm::rows::<f32, 4, ROW_PACKS, false>, rows(4, false);
        backward(RowArgs) = weight_norm::rows::<f32, 4, ROW_PACKS, true>, rows(4, true);
        deep_backward(RowArgs) = weight_norm::rows::<f32, 4, DEEP_ROW_PACKS, true>, DEEP_ROWS;
    }
    /// Weight norm of rows of `f64`.
    rows_f64 {
        forward(RowArgs) = weight_norm::rows::<f64, 2, ROW_PACKS, false>, rows(2, false);
        backward(RowArgs) = weight_norm::rows::<f64, 2, ROW_PACKS, true>, rows(2, true);
    }
    /// Weight norm of rows of `f16`.
    rows_f16 {
        forward(RowArgs) = weight_norm::rows::<F16, 8, ROW_PACKS, false>, rows(8, false);
        backward(RowArgs) = weight_norm::rows::<F16, 8, ROW_PACKS, true>, rows(8, true);
    }
    /// Weight norm of rows of `bf16`.
    rows_bf16 {
        forward(RowArgs) = weight_norm::rows::<Bf16, 8, ROW_PACKS, false>, rows(8, false);
        backward(RowArgs) = weight_norm::rows::<Bf16, 8, ROW_PACKS, true>, rows(8, true);
    }
    /// Weight norm of short rows of `f32`.
    short_rows_f32 {
        forward(ShortRowArgs) = weight_norm::short_rows::<f32, 4, false>, short_rows::<f32>(4, false);
        backward(ShortRowArgs) = weight_norm::short_rows::<f32, 4, true>, short_rows::<f32>(4, true);
    }
    /// Weight norm of short rows of `f64`.
    short_rows_f64 {
        forward(ShortRowArgs) = weight_norm::short_rows::<f64, 2, false>, short_rows::<f64>(2, false);
        backward(ShortRowArgs) = weight_norm::short_rows::<f64, 2, true>, short_rows::<f64>(2, true);
    }
    /// Weight norm of short rows of `f16`.
    short_rows_f16 {
        forward(ShortRowArgs) = weight_norm::short_rows::<F16, 8, false>, short_rows::<f32>(8, false);
        backward(ShortRowArgs) = weight_norm::short_rows::<F16, 8, true>, short_rows::<f32>(8, true);
    }
    /// Weight norm of short rows of `bf16`.
    short_rows_bf16 {
        forward(ShortRowArgs) = weight_norm::short_rows::<Bf16, 8, false>, short_rows::<f32>(8, false);
        backward(ShortRowArgs) = weight_norm::short_rows::<Bf16, 8, true>, short_rows::<f32>(8, true);
    }
    /// Weight norm of whole tiles of `f32`.
    whole_tiles_f32 {
        forward(TileArgs) = weight_norm::whole_tiles::<f32, 4, { tile_packs(false) }, false>, tiles::<f32>(4, false);
        backward(TileArgs) = weight_norm::whole_tiles::<f32, 4, { tile_packs(true) }, true>, tiles::<f32>(4, true);
    }
    /// Weight norm of whole tiles of `f64`.
    whole_tiles_f64 {
        forward(TileArgs) = weight_norm::whole_tiles::<f64, 2, { tile_packs(false) }, false>, tiles::<f64>(2, false);
        backward(TileArgs) = weight_norm::whole_tiles::<f64, 2, { tile_packs(true) }, true>, tiles::<f64>(2, true);
    }
    /// Weight norm of whole tiles of `f16`.
    whole_tiles_f16 {
        forward(TileArgs) = weight_norm::whole_tiles::<F16, 8, { tile_packs(false) }, false>, tiles::<f32>(8, false);
        backward(TileArgs) = weight_norm::whole_tiles::<F16, 8, { tile_packs(true) }, true>, tiles::<f32>(8, true);
    }
    /// Weight norm of whole tiles of `bf16`.
    whole_tiles_bf16 {
        forward(TileArgs) = weight_norm::whole_tiles::<Bf16, 8, { tile_packs(false) }, false>, tiles::<f32>(8, false);
        backward(TileArgs) = weight_norm::whole_tiles::<Bf16, 8, { tile_packs(true) }, true>, tiles::<f32>(8, true);
    }
    /// Weight norm of split tiles of `f32`.
    split_tiles_f32 {
        forward(TileArgs) = weight_norm::split_tiles::<f32, 4, { tile_packs(false) }, false>, tiles::<f32>(4, false);
        backward(TileArgs) = weight_norm::split_tiles::<f32, 4, { tile_packs(true) }, true>, tiles::<f32>(4, true);
    }
    /// Weight norm of split tiles of `f64`.
    split_tiles_f64 {
        forward(TileArgs) = weight_norm::split_tiles::<f64, 2, { tile_packs(false) }, false>, tiles::<f64>(2, false);
        backward(TileArgs) = weight_norm::split_tiles::<f64, 2, { tile_packs(true) }, true>, tiles::<f64>(2, true);
    }
    /// Weight norm of split tiles of `f16`.
    split_tiles_f16 {
        forward(TileArgs) = weight_norm::split_tiles::<F16, 8, { tile_packs(false) }, false>, tiles::<f32>(8, false);
        backward(TileArgs) = weight_norm::split_tiles::<F16, 8, { tile_packs(true) }, true>, tiles::<f32>(8, true);
    }
    /// Weight norm of split tiles of `bf16`.
    split_tiles_bf16 {
        forward(TileArgs) = weight_norm::split_tiles::<Bf16, 8, { tile_packs(false) }, false>, tiles::<f32>(8, false);
        backward(TileArgs) = weight_norm::split_tiles::<Bf16, 8, { tile_packs(true) }, true>, tiles::<f32>(8, true);
    }
    /// An MLP's products in true `f32`.
    scalar_f32 {
        forward(ProductArgs) = mlp::scalar::product::<f32, 8, FORWARD>, SCALAR.portable(1);
        input_grad(ProductArgs) = mlp::scalar::product::<f32, 8, INPUT_GRAD>, SCALAR.portable(1);
        weight_grad(ProductArgs) = mlp::scalar::product::<f32, 8, WEIGHT_GRAD>, SCALAR.portable(2);
    }
    /// An MLP's products in true `f64`.
    scalar_f64 {
        forward(ProductArgs) = mlp::scalar::product::<f64, 4, FORWARD>, SCALAR.portable(1);
        input_grad(ProductArgs) = mlp::scalar::product::<f64, 4, INPUT_GRAD>, SCALAR.portable(1);
        weight_grad(ProductArgs) = mlp::scalar::product::<f64, 4, WEIGHT_GRAD>, SCALAR.portable(2);
    }
    /// The products of an MLP's layer with very few outputs, in `f32`.
    thin_f32 {
        forward(ProductArgs) = mlp::thin::forward::<f32>, DIRECT;
        input_grad(ProductArgs) = mlp::thin::input_grad::<f32>, DIRECT;
        weight_grad(ProductArgs) = mlp::thin::weight_grad::<f32>, DIRECT;
    }
    /// The products of an MLP's layer with very few outputs, in `f64`.
    thin_f64 {
        forward(ProductArgs) = mlp::thin::forward::<f64>, DIRECT;
        input_grad(ProductArgs) = mlp::thin::input_grad::<f64>, DIRECT;
        weight_grad(ProductArgs) = mlp::thin::weight_grad::<f64>, DIRECT;
    }
    /// An MLP's products in `f16`, with `mma.sync`.
    mma_f16 {
        forward(ProductArgs) = mlp::mma::product::<F16, FORWARD>, MMA.portable(2);
        input_grad(ProductArgs) = mlp::mma::product::<F16, INPUT_GRAD>, MMA.portable(2);
        weight_grad(ProductArgs) = mlp::mma::product::<F16, WEIGHT_GRAD>, MMA.portable(2);
    }
    /// An MLP's products in `bf16`, with `mma.sync`.
    mma_bf16 {
        forward(ProductArgs) = mlp::mma::product::<Bf16, FORWARD>, MMA.portable(2);
        input_grad(ProductArgs) = mlp::mma::product::<Bf16, INPUT_GRAD>, MMA.portable(2);
        weight_grad(ProductArgs) = mlp::mma::product::<Bf16, WEIGHT_GRAD>, MMA.portable(2);
    }
    /// An MLP's products in TF32, with `mma.sync`.
    mma_tf32 {
        forward(ProductArgs) = mlp::mma::product::<f32, FORWARD>, MMA.portable(2);
        input_grad(ProductArgs) = mlp::mma::product::<f32, INPUT_GRAD>, MMA.portable(2);
        weight_grad(ProductArgs) = mlp::mma::product::<f32, WEIGHT_GRAD>, MMA.portable(1);
    }
    /// An MLP's products in `f16` on Hopper, in large tiles.
    hopper_large_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
    }
    /// An MLP's products in `f16` on Hopper, in medium tiles.
    hopper_medium_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
    }
    /// An MLP's products in `f16` on Hopper, in small tiles.
    hopper_small_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
    }
    /// An MLP's products in `f16` on Hopper, in tiny tiles.
    hopper_tiny_f16 {
        forward(HopperArgs) = on_hopper!(F16, FORWARD, HOPPER_TINY), HOPPER_TINY.hopper();
        input_grad(HopperArgs) = on_hopper!(F16, INPUT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
        weight_grad(HopperArgs) = on_hopper!(F16, WEIGHT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in large tiles.
    hopper_large_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_LARGE), HOPPER_LARGE.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in medium tiles.
    hopper_medium_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_MEDIUM), HOPPER_MEDIUM.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in small tiles.
    hopper_small_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_SMALL), HOPPER_SMALL.hopper();
    }
    /// An MLP's products in `bf16` on Hopper, in tiny tiles.
    hopper_tiny_bf16 {
        forward(HopperArgs) = on_hopper!(Bf16, FORWARD, HOPPER_TINY), HOPPER_TINY.hopper();
        input_grad(HopperArgs) = on_hopper!(Bf16, INPUT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
        weight_grad(HopperArgs) = on_hopper!(Bf16, WEIGHT_GRAD, HOPPER_TINY), HOPPER_TINY.hopper();
    }
    /// All layers of an MLP in `f16` that is at most 64 wide.
    narrow_64_f16 {
        forward(NarrowArgs) = mlp::narrow::forward::<F16, 2, 8>, narrow(64, false);
        backward(NarrowArgs) = mlp::narrow::backward::<F16, 2, 8, 4>, narrow(64, true);
    }
    /// All layers of an MLP in `f16` that is at most 128 wide.
    narrow_128_f16 {
        forward(NarrowArgs) = mlp::narrow::forward::<F16, 1, 16>, narrow(128, false);
        backward(NarrowArgs) = mlp::narrow::backward::<F16, 1, 16, 16>, narrow(128, true);
    }
    /// All layers of an MLP in `bf16` that is at most 64 wide.
    narrow_64_bf16 {
        forward(NarrowArgs) = mlp::narrow::forward::<Bf16, 2, 8>, narrow(64, false);
        backward(NarrowArgs) = mlp::narrow::backward::<Bf16, 2, 8, 4>, narrow(64, true);
    }
    /// All layers of an MLP in `bf16` that is at most 128 wide.
    narrow_128_bf16 {
        forward(NarrowArgs) = mlp::narrow::forward::<Bf16, 1, 16>, narrow(128, false);
        backward(NarrowArgs) = mlp::narrow::backward::<Bf16, 1, 16, 16>, narrow(128, true);
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `f32`.
    mlp_f32 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<f32>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<f32>, DIRECT;
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `f64`.
    mlp_f64 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<f64>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<f64>, DIRECT;
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `f16`.
    mlp_f16 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<F16>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<F16>, DIRECT;
    }
    /// An MLP's last `dZ`, and the sums of its split products, in `bf16`.
    mlp_bf16 {
        output_grad(OutputGradArgs) = mlp::output_grad::output_grad::<Bf16>, DIRECT;
        sum_parts(SumPartsArgs) = mlp::sum_parts::sum_parts::<Bf16>, DIRECT;
    }
}
