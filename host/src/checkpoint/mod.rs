//! Checkpoint files: safetensors with a format version, a JSON record and a checksum.
//!
//! `docs/checkpoints.md` defines the format. Tensors are streamed, never held whole on the host.

mod atomic;
mod header;
mod read;
mod scaler;
mod write;

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;

pub use self::atomic::Replacement;
pub use self::header::{TensorFile, encode_header};
pub use self::read::Reader;
pub use self::scaler::ScalerRecord;
pub use self::write::{Description, save};
use crate::memory::Shape;
use crate::{Result, Stream, View};

/// What a file is a checkpoint of.
#[derive(Clone, Copy)]
pub struct Kind {
    /// The metadata's `format`.
    pub name: &'static str,
    /// The versions from 1 to this one can be read.
    pub newest_version: u64,
}

/// The keys of the safetensors metadata.
const FORMAT_KEY: &str = "format";
const VERSION_KEY: &str = "version";
const RECORD_KEY: &str = "record";
const CHECKSUM_KEY: &str = "checksum";
const NOTES_KEY: &str = "notes";
/// The notes have a checksum of their own, because a reader that ignores them leaves them out of
/// the main one.
const NOTES_CHECKSUM_KEY: &str = "notes_checksum";

/// What passes through the host at once.
const PIECE_BYTES: usize = 4 << 20;

/// One tensor of a file.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Values(Values<'a>),
    Count(u64),
}

/// A tensor that lives on a device.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub dtype: Dtype,
    pub len: usize,
    /// If it is unknown, the tensor is saved flat.
    pub shape: Shape,
    /// Absent if only another rank has them.
    pub bytes: Option<View<'a, u8>>,
    /// The one rank that has them, unless all do.
    pub owner: Option<usize>,
}

/// A file's tensors by name, which is the order that the checksum takes them in.
pub type Contents<'a> = BTreeMap<String, Item<'a>>;

impl Item<'_> {
    fn dtype(&self) -> Dtype {
        match self {
            Self::Values(values) => values.dtype,
            Self::Count(_) => Dtype::I64,
        }
    }

    fn shape(&self) -> Vec<usize> {
        match self {
            Self::Values(values) => values.shape.sizes().unwrap_or_else(|| vec![values.len]),
            Self::Count(_) => vec![],
        }
    }

    fn len(&self) -> usize {
        match self {
            Self::Values(values) => values.len,
            Self::Count(_) => 1,
        }
    }

    fn bytes(&self) -> usize {
        self.len() * self.dtype().bitsize() / 8
    }

    /// Waits for `stream`, and returns a range of its bytes, or zeros for another rank's.
    pub fn read(&self, stream: &Stream, range: Range<usize>) -> Result<Vec<u8>> {
        match self {
            Self::Count(count) => Ok((*count).min(i64::MAX as u64).to_le_bytes()[range].into()),
            Self::Values(Values { bytes: Some(bytes), .. }) => bytes.slice(range)?.to_vec(stream),
            Self::Values(_) => Ok(vec![0; range.len()]),
        }
    }
}

/// The ranges of bytes whose data [`save`] takes, in order.
pub fn all_pieces<'c, 'a>(
    contents: &'c Contents<'a>,
) -> impl Iterator<Item = (&'c Item<'a>, Range<usize>)> {
    contents.values().flat_map(|item| pieces(item.bytes()).map(move |piece| (item, piece)))
}

fn pieces(bytes: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (0..bytes).step_by(PIECE_BYTES).map(move |start| start..bytes.min(start + PIECE_BYTES))
}

/// A checksum as the metadata holds it. The width is fixed, so it can be filled in afterwards.
fn checksum_text(checksum: u32) -> String {
    format!("{checksum:08x}")
}

// safetensors is little-endian, and so is every machine that CUDA runs on.
const _: () = assert!(cfg!(target_endian = "little"));
