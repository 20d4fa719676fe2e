//! Writes a checkpoint.

use std::collections::HashMap;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use crc32fast::Hasher;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::Serialize;

use super::{CHECKSUM_KEY, FORMAT_KEY, NOTES_CHECKSUM_KEY, NOTES_KEY, RECORD_KEY, VERSION_KEY};
use super::{Contents, Kind, Replacement, checksum_text, encode_header, pieces};
use crate::{CheckpointProblem, Error, Result};

/// What a file's metadata says.
pub struct Description<R, N> {
    pub kind: Kind,
    pub version: u64,
    pub record: R,
    pub notes: Option<N>,
}

impl<R: Serialize, N: Serialize> Description<R, N> {
    /// Every entry of the metadata but the main checksum.
    fn entries(&self) -> serde_json::Result<HashMap<String, String>> {
        let mut entries = vec![
            (FORMAT_KEY, self.kind.name.to_owned()),
            (VERSION_KEY, self.version.to_string()),
            (RECORD_KEY, serde_json::to_string(&self.record)?),
        ];
        if let Some(notes) = &self.notes {
            let notes = serde_json::to_string(notes)?;
            let checksum = checksum_text(crc32fast::hash(notes.as_bytes()));
            entries.extend([(NOTES_KEY, notes), (NOTES_CHECKSUM_KEY, checksum)]);
        }
        Ok(entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    }
}

/// `data` gives the bytes of [`all_pieces`](super::all_pieces).
pub fn save(
    path: &Path,
    description: Description<impl Serialize, impl Serialize>,
    contents: &Contents<'_>,
    mut data: impl Iterator<Item = Result<Vec<u8>>>,
) -> Result<()> {
    let failed = |error: io::Error| Error::Checkpoint { path: path.into(), problem: error.into() };
    let entries = description.entries().map_err(|error| failed(error.into()))?;
    let replacement = Replacement::begin(path).map_err(failed)?;

    let layout = Layout::of(contents);
    let header = |checksum| {
        layout
            .header(&entries, checksum)
            .map_err(|problem| Error::Checkpoint { path: path.into(), problem })
    };
    let data_start = header(0)?.len() as u64;
    let mut file = BufWriter::new(replacement.file());
    let mut hasher = Hasher::new();
    hasher.update(entries[RECORD_KEY].as_bytes());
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
        entries: &HashMap<String, String>,
        checksum: u32,
    ) -> Result<Vec<u8>, CheckpointProblem> {
        let mut entries = entries.clone();
        entries.insert(CHECKSUM_KEY.into(), checksum_text(checksum));
        let metadata =
            Metadata::new(Some(entries), self.tensors.clone()).map_err(io::Error::other)?;
        encode_header(&metadata)
    }
}
