//! Takes checkpoints apart and forges them, with the safetensors crate and `docs/checkpoints.md`.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

/// The name that [`on_disk`] gives its file, and that errors should repeat.
pub const NAME: &str = "given.safetensors";

pub fn on_disk<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(NAME);
    fs::write(&path, bytes).unwrap();
    read(&path)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn count(count: i64) -> Self {
        Self { dtype: Dtype::I64, shape: vec![], bytes: count.to_le_bytes().into() }
    }

    pub fn values(values: &[f32]) -> Self {
        let bytes = bytemuck::cast_slice(values).to_vec();
        Self { dtype: Dtype::F32, shape: vec![values.len()], bytes }
    }
}

pub struct File {
    pub metadata: HashMap<String, String>,
    pub record: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

impl File {
    pub fn parse(bytes: &[u8]) -> Self {
        let metadata = SafeTensors::read_metadata(bytes).unwrap().1.metadata().clone().unwrap();
        let views = SafeTensors::deserialize(bytes).unwrap().tensors();
        let tensors = views.into_iter().map(|(name, view)| {
            let (shape, bytes) = (view.shape().to_vec(), view.data().to_vec());
            (name, Tensor { dtype: view.dtype(), shape, bytes })
        });
        let record = serde_json::from_str(&metadata["record"]).unwrap();
        Self { metadata, record, tensors: tensors.collect() }
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.get_mut(name).unwrap()
    }

    pub fn checksum(&self, record: &str) -> String {
        let mut covered = record.as_bytes().to_vec();
        for (name, tensor) in &self.tensors {
            covered.extend([name.as_bytes(), &tensor.bytes].concat());
        }
        format!("{:08x}", crc32fast::hash(&covered))
    }
}

/// A file with one change and a correct checksum, so that only the change can be objected to.
pub fn forge(bytes: &[u8], change: impl FnOnce(&mut File)) -> Vec<u8> {
    let mut file = File::parse(bytes);
    change(&mut file);
    let record = file.record.to_string();
    file.metadata.insert("checksum".into(), file.checksum(&record));
    file.metadata.insert("record".into(), record);
    let views = file.tensors.iter().map(|(name, Tensor { dtype, shape, bytes })| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, Some(file.metadata.clone())).unwrap()
}
