//! Writes a file beside its destination, then renames it into place.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Linux's limit on a chain of symbolic links.
const MAX_LINKS: usize = 40;

/// The next version of a file. Until it is committed, the old one is whole.
pub struct Replacement {
    temporary: NamedTempFile,
    target: PathBuf,
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        let old = match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        if let Some(old) = &old {
            // The rename would replace a pipe or a device, even /dev/null, rather than write to it.
            require_regular(old)?;
            require_writable(path, old)?;
        }
        let target = follow_links(path)?;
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
        // Syncing the folder makes the rename durable. Windows cannot open a folder and some network
        // file systems cannot sync one, but any other failure means that a crash could undo the save.
        let cannot = [ErrorKind::PermissionDenied, ErrorKind::InvalidInput, ErrorKind::Unsupported];
        match File::open(folder_of(&self.target)).and_then(|folder| folder.sync_all()) {
            Err(error) if cannot.contains(&error.kind()) => Ok(()),
            synced => synced,
        }
    }
}

pub fn require_regular(file: &fs::Metadata) -> io::Result<()> {
    if file.is_file() {
        return Ok(());
    }
    Err(io::Error::new(ErrorKind::InvalidInput, "it is not a regular file; choose another path"))
}

/// A rename needs only the folder's permission, so the file's own has to be tested here.
fn require_writable(path: &Path, file: &fs::Metadata) -> io::Result<()> {
    // Root may write to any file, but one that nobody may write to was meant to be kept.
    if file.permissions().readonly() {
        let remedy = "it is read-only; make it writable, or choose another path";
        return Err(io::Error::new(ErrorKind::PermissionDenied, remedy));
    }
    File::options().write(true).open(path).map(drop)
}

/// The file that `path` leads to. Unlike `canonicalize`, it need not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        path = folder_of(&path).join(fs::read_link(&path)?);
    }
    Err(io::Error::other("its symbolic links form a loop; choose another path"))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}
