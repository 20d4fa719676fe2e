//! The embedding.

use candle_core::{DType, Module, Result, Tensor};
use candle_nn::VarBuilder;
use fusedstep::layers::{self, EmbeddingBackward, EmbeddingForward};

use super::arguments::{Arguments, require};
use super::autograd::{attach, gradient_for};
use super::ids::Ids;
use super::kernels::{bridge_to, lend, scratch};

/// In place of [`candle_nn::Embedding`]. Its gradient is summed in `f32`, and repeats bit for bit.
#[derive(Clone, Debug)]
pub struct Embedding {
    table: Tensor,
    hidden_size: usize,
}

impl Embedding {
    /// With a table that has a row of `hidden_size` elements for each id.
    pub fn new(table: Tensor, hidden_size: usize) -> Self {
        Self { table, hidden_size }
    }

    /// The table, as for an output layer that is tied to it.
    pub fn embeddings(&self) -> &Tensor {
        &self.table
    }

    /// The elements in a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let fits = self.table.dims().last() == Some(&self.hidden_size);
        require("hidden_size", self.hidden_size, fits, "the width of the embedding's table")?;
        look_up(&self.table, ids)
    }
}

/// Loads or makes `weight`, as [`candle_nn::embedding()`] does.
pub fn embedding(rows: usize, width: usize, vb: VarBuilder) -> Result<Embedding> {
    Ok(Embedding::new(candle_nn::embedding(rows, width, vb)?.embeddings().clone(), width))
}

/// The rows of `table` that `ids` name. The result has the shape of `ids`, and then a row's width.
pub fn look_up(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    let (arguments, table) = Arguments::new("embedding", "table", table)?;
    let [rows, width] = arguments.matrix("table", &table)?;
    let shape = [ids.dims(), &[width]].concat();
    let ids = Ids::new(&arguments, ("ids", ids), ids.dims(), (rows, None))?.tensor;
    let Some(bridge) = bridge_to(table.device())? else {
        // candle sums the gradient in the type that the rows were taken from.
        let summed_as = if table.track_op() { DType::F32 } else { table.dtype() };
        let ids = ids.flatten_all()?.to_dtype(DType::U32)?;
        let found = table.to_dtype(summed_as)?.index_select(&ids, 0)?;
        return found.to_dtype(table.dtype())?.reshape(shape);
    };

    let (layer, y) = (layers::Embedding::new(rows, width), bridge.output(shape, table.dtype())?);
    lend!(bridge, [y], [table, ids], {
        layer.forward(
            bridge.stream(),
            EmbeddingForward::new(table.tensor()?, ids.view()?, y.tensor()?),
        )
    })?;
    Ok(attach(vec![Some(table.clone())], y, move |bridge, _, dy| {
        let dtable = gradient_for(bridge, &table)?;
        let scratch = scratch(bridge, layer.scratch_bytes(ids.elem_count())?)?;
        lend!(bridge, [dtable, scratch], [ids, dy], {
            let tensors = EmbeddingBackward::new(
                ids.view()?,
                dy.tensor()?,
                dtable.tensor()?,
                scratch.view()?,
            );
            layer.backward(bridge.stream(), tensors)
        })?;
        Ok(vec![dtable])
    })?)
}
