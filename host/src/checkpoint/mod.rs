//! Checkpoint files: safetensors with a format version, a JSON record and a checksum.
//!
//! `docs/checkpoints.md` defines the format. Tensors are streamed, never held whole on the host.

mod atomic;
mod read;
mod scaler;
mod write;

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;

pub use self::atomic::Replacement;
pub use self::read::Reader;
pub use self::scaler::ScalerRecord;
pub use self::write::save;
use crate::View;

const VERSION: u64 = 1;

/// The keys of the safetensors metadata.
const FORMAT_KEY: &str = "format";
const VERSION_KEY: &str = "version";
const RECORD_KEY: &str = "record";
const CHECKSUM_KEY: &str = "checksum";

/// The elements that pass through the host at once: 4 MiB.
const PIECE_LEN: usize = 1 << 20;

/// One tensor of a file.
#[derive(Clone, Copy)]
pub enum Item<'a> {
    Values(View<'a, f32>),
    Count(u64),
}

/// A file's tensors by name, which is the order that the checksum takes them in.
pub type Contents<'a> = BTreeMap<String, Item<'a>>;

impl Item<'_> {
    fn dtype(&self) -> Dtype {
        match self {
            Self::Values(_) => Dtype::F32,
            Self::Count(_) => Dtype::I64,
        }
    }

    fn shape(&self) -> Vec<usize> {
        match self {
            Self::Values(view) => vec![view.len()],
            Self::Count(_) => vec![],
        }
    }

    fn bytes(&self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }
}

fn pieces(len: usize, piece_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(piece_len).map(move |start| start..len.min(start + piece_len))
}

/// A checksum as the metadata holds it. The width is fixed, so it can be filled in afterwards.
fn checksum_text(checksum: u32) -> String {
    format!("{checksum:08x}")
}

// safetensors is little-endian, and so is every machine that CUDA runs on.
const _: () = assert!(cfg!(target_endian = "little"));
