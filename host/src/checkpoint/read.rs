//! Reads a checkpoint twice: once to check all of it, and once to restore it.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;
use serde::de::DeserializeOwned;

use super::{CHECKSUM_KEY, FORMAT_KEY, NOTES_CHECKSUM_KEY, NOTES_KEY, RECORD_KEY, VERSION_KEY};
use super::{Contents, Item, Kind, PIECE_BYTES, TensorFile, Values, checksum_text, pieces};
use crate::CheckpointProblem::{self, Damaged, Foreign, Mismatch, Newer};
use crate::{Error, Result, Stream, ViewMut};

/// An open file of the right format and version, whose checksum holds.
pub struct Reader {
    path: PathBuf,
    file: TensorFile,
}

impl Reader {
    pub fn open(path: &Path, kind: Kind) -> Result<Self> {
        let mut reader = Self::read_header(path, kind)
            .map_err(|problem| Error::Checkpoint { path: path.into(), problem })?;
        reader.scan(|_, _, _| Ok(()))?;
        Ok(reader)
    }

    fn read_header(path: &Path, kind: Kind) -> Result<Self, CheckpointProblem> {
        let format = kind.name;
        let reader = Self { path: path.into(), file: TensorFile::open(path, format)? };
        if reader.entry(FORMAT_KEY) != format {
            return Err(Foreign(format));
        }
        match reader.version() {
            0 => return Err(Damaged("it has no valid version".into())),
            version if version > kind.newest_version => return Err(Newer(version)),
            _ => {}
        }
        reader.file.check_len()?;
        Ok(reader)
    }

    fn entry(&self, key: &str) -> &str {
        self.file
            .metadata
            .metadata()
            .as_ref()
            .and_then(|entries| entries.get(key))
            .map_or("", String::as_str)
    }

    /// The format version, or 0 if it has none.
    pub fn version(&self) -> u64 {
        self.entry(VERSION_KEY).parse().unwrap_or(0)
    }

    /// What tells this file from another.
    pub fn checksum(&self) -> &str {
        self.entry(CHECKSUM_KEY)
    }

    pub fn error(&self, problem: impl Into<CheckpointProblem>) -> Error {
        Error::Checkpoint { path: self.path.clone(), problem: problem.into() }
    }

    pub fn damaged(&self, how: impl Display) -> Error {
        self.error(Damaged(how.to_string()))
    }

    pub fn mismatch(&self, how: String) -> Error {
        self.error(Mismatch(how))
    }

    /// The JSON record.
    pub fn record<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.entry(RECORD_KEY))
            .map_err(|error| self.damaged(format!("its record: {error}")))
    }

    /// The JSON notes, which a file may lack.
    pub fn notes<T: DeserializeOwned + Default>(&self) -> Result<T> {
        let (notes, checksum) = (self.entry(NOTES_KEY), self.entry(NOTES_CHECKSUM_KEY));
        if notes.is_empty() && checksum.is_empty() {
            return Ok(T::default());
        }
        if checksum_text(crc32fast::hash(notes.as_bytes())) != checksum {
            return Err(self.damaged("the checksum of its notes does not match"));
        }
        serde_json::from_str(notes).map_err(|error| self.damaged(format!("its notes: {error}")))
    }

    /// The shape of a tensor, if the file has it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.file.metadata.info(name).map(|info| &info.shape[..])
    }

    /// Fails unless the file has these tensors, with their types and lengths, and no other that
    /// `is_ignored` does not excuse.
    pub fn check(&self, contents: &Contents<'_>, is_ignored: impl Fn(&str) -> bool) -> Result<()> {
        let refuse = |what| Err(self.mismatch(what));
        for (name, item) in contents {
            let Some(info) = self.file.metadata.info(name) else {
                return refuse(format!("it lacks `{name}`"));
            };
            let (found, expected) = (info.shape.iter().product::<usize>(), item.len());
            if (info.dtype, found) != (item.dtype(), expected) {
                return refuse(format!(
                    "its `{name}` is {found} {}, not {expected} {}",
                    info.dtype,
                    item.dtype()
                ));
            }
        }
        let mut names = self.file.metadata.offset_keys().into_iter();
        match names.find(|name| !contents.contains_key(name) && !is_ignored(name)) {
            Some(name) => refuse(format!("it has an extra `{name}`")),
            None => Ok(()),
        }
    }

    /// The value of an [`Item::Count`] that has passed [`Self::check`].
    pub fn count(&self, name: &str) -> Result<u64> {
        u64::try_from(bytemuck::pod_read_unaligned::<i64>(&self.bytes(name, 0..8)?))
            .map_err(|_| self.damaged(format!("`{name}` is negative")))
    }

    /// A range of the bytes of a tensor that has passed [`Self::check`].
    pub fn bytes(&self, name: &str, range: Range<usize>) -> Result<Vec<u8>> {
        let offset = self.file.metadata.info(name).map_or(0, |info| info.data_offsets.0);
        let mut bytes = vec![0; range.len()];
        self.read_at(offset + range.start, &mut bytes).map(|()| bytes)
    }

    /// Copies the file's values into the views of `contents`, which has passed [`Self::check`].
    pub fn restore(&mut self, stream: &Stream, contents: &Contents<'_>) -> Result<()> {
        self.scan(|name, offset, bytes| {
            let Some(Item::Values(Values { bytes: Some(view), .. })) = contents.get(name) else {
                return Ok(());
            };
            ViewMut::new(view.slice(offset..offset + bytes.len())?).copy_from(stream, bytes)
        })
    }

    fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, bytes).map_err(|error| self.error(error))
    }

    /// Shows `visit` each piece of each tensor, with its offset there, and then checks the sum.
    fn scan(&mut self, mut visit: impl FnMut(&str, usize, &[u8]) -> Result<()>) -> Result<()> {
        let mut tensors: Vec<_> = self.file.metadata.tensors().into_iter().collect();
        tensors.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        let mut buffer = vec![0; PIECE_BYTES];
        let mut hasher = Hasher::new();
        hasher.update(self.entry(RECORD_KEY).as_bytes());
        for (name, info) in tensors {
            hasher.update(name.as_bytes());
            let (start, end) = info.data_offsets;
            for piece in pieces(end.saturating_sub(start)) {
                let bytes = &mut buffer[..piece.len()];
                self.read_at(start + piece.start, bytes)?;
                hasher.update(bytes);
                visit(&name, piece.start, bytes)?;
            }
        }
        if checksum_text(hasher.finalize()) != self.checksum() {
            return Err(self.damaged("its checksum does not match"));
        }
        Ok(())
    }
}
