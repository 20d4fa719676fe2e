//! Writes a checkpoint.

use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use crc32fast::Hasher;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;

use super::{CHECKSUM_KEY, Contents, FORMAT_KEY, RECORD_KEY, VERSION, VERSION_KEY};
use super::{Replacement, checksum_text, encode_header, pieces};
use crate::{CheckpointProblem, Error, Result};

/// `data` gives the bytes of [`all_pieces`](super::all_pieces).
pub fn save(
    path: &Path,
    format: &str,
    record: &impl Serialize,
    contents: &Contents<'_>,
    mut data: impl Iterator<Item = Result<Vec<u8>>>,
) -> Result<()> {
    let failed = |error: io::Error| Error::Checkpoint { path: path.into(), problem: error.into() };
    let record = serde_json::to_string(record).map_err(|error| failed(error.into()))?;
    let replacement = Replacement::begin(path).map_err(failed)?;

    let layout = Layout::of(contents);
    let header = |checksum| {
        layout
            .header(format, &record, checksum)
            .map_err(|problem| Error::Checkpoint { path: path.into(), problem })
    };
    let data_start = header(0)?.len() as u64;
    let mut file = BufWriter::new(replacement.file());
    let mut hasher = Hasher::new();
    hasher.update(record.as_bytes());
    for ((name, item), &offset) in contents.iter().zip(&layout.offsets) {
        hasher.update(name.as_bytes());
        file.seek(SeekFrom::Start(data_start + offset as u64)).map_err(failed)?;
        for bytes in data.by_ref().take(pieces(item.bytes()).len()) {
            let bytes = bytes?;
            hasher.update(&bytes);
            file.write_all(&bytes).map_err(failed)?;
        }
    }
    let header = header(hasher.finalize())?;
    file.rewind()
        .and_then(|()| file.write_all(&header))
        .and_then(|()| file.flush())
        .map_err(failed)?;
    drop(file);
    replacement.commit().map_err(failed)
}

/// Where each tensor goes. Wider types come first, so that every tensor is aligned.
struct Layout {
    /// In the file's order.
    tensors: Vec<(String, TensorInfo)>,
    /// In the order of names.
    offsets: Vec<usize>,
}

impl Layout {
    fn of(contents: &Contents<'_>) -> Self {
        let mut order: Vec<_> = contents.iter().enumerate().collect();
        order.sort_by_key(|(_, (_, item))| std::cmp::Reverse(item.dtype().bitsize()));
        let (mut tensors, mut offsets, mut end) = (Vec::new(), vec![0; contents.len()], 0);
        for (index, (name, item)) in order {
            offsets[index] = end;
            end += item.bytes();
            let info = TensorInfo {
                dtype: item.dtype(),
                shape: item.shape(),
                data_offsets: (offsets[index], end),
            };
            tensors.push((name.clone(), info));
        }
        Self { tensors, offsets }
    }

    /// All that comes before the data.
    fn header(
        &self,
        format: &str,
        record: &str,
        checksum: u32,
    ) -> Result<Vec<u8>, CheckpointProblem> {
        let entries = [
            (FORMAT_KEY, format.to_owned()),
            (VERSION_KEY, VERSION.to_string()),
            (RECORD_KEY, record.to_owned()),
            (CHECKSUM_KEY, checksum_text(checksum)),
        ];
        let entries = entries.map(|(key, value)| (key.to_owned(), value)).into();
        let metadata =
            Metadata::new(Some(entries), self.tensors.clone()).map_err(io::Error::other)?;
        encode_header(&metadata)
    }
}
