//! The launches of a pass whose tensors have been checked.

use fusedstep_kernels::abi::{
    Addends, Epilogue, FORWARD, Format, INPUT_GRAD, Matrix, OutputGradArgs, Partials, Product,
    SumPartsArgs, WEIGHT_GRAD,
};
use fusedstep_kernels::list;
use fusedstep_kernels::rules::activation::Activation;
use fusedstep_kernels::shapes::THREADS;

use super::narrow::narrow_width;
use super::space::{Reserved, Workspace};
use super::{Network, narrow, product};
use crate::{Device, Result, Stream};

/// A layer's matrices. Those that a pass does not use are absent.
#[derive(Clone, Copy)]
pub struct Layer {
    pub input: Matrix,
    pub weight: Matrix,
    /// That of its forward product.
    pub epilogue: Epilogue,
    /// That of the product which makes `dW` and `db`.
    pub grads: Epilogue,
}

impl Layer {
    pub fn new(activation: Activation, input: Matrix, out: Matrix, slopes: Option<Matrix>) -> Self {
        let absent = Matrix::ABSENT;
        let saved = slopes.unwrap_or(if activation == Activation::None { absent } else { out });
        let epilogue = Epilogue { out, bias: absent, saved, activation };
        Self { input, weight: absent, epilogue, grads: Epilogue::plain(absent) }
    }

    /// Turns the gradient of this layer's output into its `dz`.
    fn derivative(&self, dz: Matrix) -> Epilogue {
        Epilogue { out: dz, bias: Matrix::ABSENT, ..self.epilogue }
    }
}

/// For every unsafe method: the matrices that it uses, in `layers` or passed in, are live, on the
/// stream's device, retained by it and shaped as the network says. Those it writes overlap nothing.
pub struct Pass<'a> {
    pub stream: &'a Stream,
    pub network: &'a Network,
    pub batch: u32,
    pub layers: &'a [Layer],
}

/// The kernel of this name in the module for the network's type.
macro_rules! of_type {
    ($network:expr, $kernel:ident) => {
        match $network.format {
            Format::F32 => &list::mlp_f32::$kernel,
            Format::F64 => &list::mlp_f64::$kernel,
            Format::F16 => &list::mlp_f16::$kernel,
            Format::Bf16 => &list::mlp_bf16::$kernel,
        }
    };
}

/// Compiles now every kernel that a batch of `network` may come to use.
pub fn load_kernels(device: &Device, network: &Network) -> Result<()> {
    let backend = device.backend();
    backend.load(&of_type!(network, output_grad).entry)?;
    backend.load(&of_type!(network, sum_parts).entry)?;
    match narrow_width(network) {
        Some(width) => narrow::kernels(network, width)
            .iter()
            .try_for_each(|kernel| backend.load(&kernel.entry)),
        None => product::kernels(network, backend.abilities())
            .try_for_each(|kernel| backend.load(kernel)),
    }
}

impl Pass<'_> {
    pub unsafe fn forward(&self, reserved: &Reserved<'_>) -> Result<()> {
        // SAFETY: the type's conditions.
        unsafe {
            if let Some(width) = narrow_width(self.network) {
                return self.narrow_forward(width);
            }
            for (index, layer) in self.layers.iter().enumerate() {
                self.product::<FORWARD>(
                    [layer.input, layer.weight],
                    layer.epilogue,
                    reserved.room(index),
                    false,
                )?;
            }
        }
        Ok(())
    }

    /// `dx` may be absent.
    pub unsafe fn backward(&self, dy: Matrix, dx: Matrix, workspace: &Workspace<'_>) -> Result<()> {
        // SAFETY: the type's conditions, and neighbouring layers' `dz` lie apart. A layer's two
        // products write apart and only read the same, unless the first was split into the room.
        unsafe {
            if let Some(width) = narrow_width(self.network) {
                return self.narrow_backward(width, [dy, dx], workspace);
            }
            let mut dz = self.last_dz(dy, workspace)?;
            for (index, layer) in self.layers.iter().enumerate().rev() {
                let below = match index.checked_sub(1) {
                    Some(below) => self.layers[below].derivative(workspace.dz(below)),
                    None => Epilogue::plain(dx),
                };
                let room = |product| workspace.room(product, index);
                let parts =
                    self.product::<INPUT_GRAD>([dz, layer.weight], below, room(INPUT_GRAD), false)?;
                self.product::<WEIGHT_GRAD>(
                    [dz, layer.input],
                    layer.grads,
                    room(WEIGHT_GRAD),
                    parts == 1,
                )?;
                dz = below.out;
            }
        }
        Ok(())
    }

    /// The last layer's `dz`, which is `dy` itself if the products can use that as it is.
    unsafe fn last_dz(&self, dy: Matrix, workspace: &Workspace<'_>) -> Result<Matrix> {
        let last = self.layers.len() - 1;
        let epilogue = self.layers[last].derivative(workspace.dz(last));
        if epilogue.activation == Activation::None && dy.is_aligned() {
            return Ok(dy);
        }
        let cells = self.cells_in(dy.columns);
        let across = cells.next_power_of_two().min(32);
        let blocks_across = cells.div_ceil(across);
        let args =
            OutputGradArgs { dy, epilogue, log2_cells_across: across.ilog2(), blocks_across };
        // A block has at least 512 bytes of a live matrix, or whole rows, so the count fits.
        let blocks = dy.rows.div_ceil(THREADS / across) * blocks_across;
        // SAFETY: the type's conditions.
        unsafe { self.stream.launch(of_type!(self.network, output_grad), blocks, args) }?;
        Ok(epilogue.out)
    }

    /// Adds up the `parts` that an earlier launch wrote, if any, and takes them through `epilogue`.
    pub unsafe fn sum_parts(
        &self,
        product: Product,
        partials: Partials,
        parts: u32,
        epilogue: Epilogue,
    ) -> Result<()> {
        let Partials { results, bias, part_bytes } = partials;
        let bias_grad =
            Epilogue::plain(if bias.is_present() { epilogue.bias } else { Matrix::ABSENT });
        let addends =
            [Addends { first: results, epilogue }, Addends { first: bias, epilogue: bias_grad }];
        // A thread then has about one round of loads.
        let team = (parts / 4).next_power_of_two().min(32);
        let cells = results.rows * self.cells_in(results.columns) + self.cells_in(bias.columns);
        let (kernel, blocks) =
            (of_type!(self.network, sum_parts), (cells * team).div_ceil(THREADS));
        // SAFETY: the type's conditions.
        unsafe {
            self.stream.launch(
                kernel,
                blocks,
                SumPartsArgs { addends, product, part_bytes, parts, team },
            )
        }
    }

    fn cells_in(&self, columns: u32) -> u32 {
        columns.div_ceil(self.network.lanes())
    }
}
