//! Writes a file beside its destination, then renames it into place.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// The next version of a file. Until it is committed, the old one is whole.
pub struct Replacement {
    temporary: NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        // Through a symbolic link, replace the file that it names.
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        let old = fs::metadata(&target).ok();
        // The rename would replace a pipe or a device, even /dev/null, rather than write to it.
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            let remedy = "it is not a regular file; choose another path";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, remedy));
        }
        // Opened by hand, since a temporary file's usual permissions would hide it from other users.
        let temporary = tempfile::Builder::new()
            .prefix(".fusedstep-")
            .make_in(folder_of(&target), |path| File::create_new(path))?;
        if let Some(old) = old {
            temporary.as_file().set_permissions(old.permissions())?;
        }
        Ok(Self { temporary, target })
    }

    pub fn file(&self) -> &File {
        self.temporary.as_file()
    }

    pub fn commit(self) -> io::Result<()> {
        self.file().sync_all()?;
        self.temporary.persist(&self.target).map_err(|error| error.error)?;
        // Makes the rename durable. Not every system can open a folder, and the file is whole anyway.
        let _ = File::open(folder_of(&self.target)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}
