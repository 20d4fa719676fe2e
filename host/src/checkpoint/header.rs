//! The start of any safetensors file: eight bytes of length, and then JSON that places each tensor.
//!
//! The safetensors crate reads and writes whole files in memory. We stream the data, so we use only
//! its types for the header.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use safetensors::tensor::Metadata;

use super::atomic::require_regular;
use crate::CheckpointProblem::{self, Damaged, Foreign, HeaderTooLarge};

/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// All that comes before the data of a file with this `metadata`.
pub fn encode_header(metadata: &Metadata) -> Result<Vec<u8>, CheckpointProblem> {
    // Sorted, so that the same state gives the same bytes.
    let mut json = serde_json::to_value(metadata).map_err(io::Error::from)?;
    json.sort_all_objects();
    let mut json = json.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    let bytes = json.len() as u64;
    if bytes > MAX_HEADER_BYTES {
        return Err(HeaderTooLarge { bytes, limit: MAX_HEADER_BYTES });
    }
    Ok([&bytes.to_le_bytes()[..], &json].concat())
}

/// An open safetensors file whose header has been read.
pub struct TensorFile {
    pub metadata: Metadata,
    file: File,
    file_len: u64,
    data_start: u64,
}

impl TensorFile {
    /// `kind` is what an error says that the file should have been.
    pub fn open(path: &Path, kind: &'static str) -> Result<Self, CheckpointProblem> {
        // Before opening it, because opening a FIFO waits for a writer.
        require_regular(&fs::metadata(path)?)?;
        let mut file = File::open(path)?;
        let file_len = file.metadata()?.len();
        let truncated = || Damaged(format!("it ends after {file_len} bytes"));
        // The header's length, and the brace that opens it.
        let mut opening = [0; 9];
        file.read_exact(&mut opening).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => truncated(),
            _ => error.into(),
        })?;
        let [header_len @ .., brace] = opening;
        let header_len = u64::from_le_bytes(header_len);
        if brace != b'{' || header_len > MAX_HEADER_BYTES {
            return Err(Foreign(kind));
        }
        let data_start = 8 + header_len;
        if data_start > file_len {
            return Err(truncated());
        }
        let mut header = vec![0; header_len as usize];
        file.seek(SeekFrom::Start(8))?;
        file.read_exact(&mut header)?;
        let metadata = serde_json::from_slice(&header)
            .map_err(|error| Damaged(format!("its header: {error}")))?;
        Ok(Self { metadata, file, file_len, data_start })
    }

    /// Fails unless the file is as long as its header says.
    pub fn check_len(&self) -> Result<(), CheckpointProblem> {
        let described = self.data_start.saturating_add(self.metadata.data_len() as u64);
        match self.file_len {
            len if len == described => Ok(()),
            len => {
                Err(Damaged(format!("it has {len} bytes, and its header describes {described}")))
            }
        }
    }

    /// Fills `bytes` from `offset` bytes into the data.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = &self.file;
        file.seek(SeekFrom::Start(self.data_start + offset as u64))?;
        file.read_exact(bytes)
    }
}
