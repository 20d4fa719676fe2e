//! What every kind of `save` and `load` does with an awkward path or file.
#![cfg(unix)]

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use fusedstep::mlp::{Mlp, Network};
use fusedstep::{Adam, Buffer, DType, LossScale, LossScaler, Optimizer, Stream};

use crate::support::{Outcome, refusal, stream};

/// One of each thing that has a file.
enum Saver {
    Optimizer(Box<Optimizer<Adam>>),
    Scaler(LossScaler),
    Mlp(Box<Mlp<f32>>),
}

fn optimizer(stream: &Stream, param: &str) -> Optimizer<Adam> {
    let weight = Buffer::<f32>::zeroed(stream, 1).unwrap();
    Optimizer::builder(stream).group("all", Adam::new(0.1), [(param, &weight)]).build().unwrap()
}

impl Saver {
    fn all(stream: &Stream) -> [Self; 3] {
        let network = Network::new(&[2, 1], DType::F32).unwrap();
        [
            Self::Optimizer(optimizer(stream, "w").into()),
            Self::Scaler(LossScaler::new(stream, LossScale::dynamic()).unwrap()),
            Self::Mlp(Mlp::new(stream, network, 1, 0).unwrap().into()),
        ]
    }

    fn save(&mut self, stream: &Stream, path: &Path) -> Outcome {
        match self {
            Self::Optimizer(optimizer) => optimizer.save(stream, path),
            Self::Scaler(scaler) => scaler.save(stream, path),
            Self::Mlp(mlp) => mlp.save(stream, path),
        }
    }

    fn load(&mut self, stream: &Stream, path: &Path) -> Outcome {
        match self {
            Self::Optimizer(optimizer) => optimizer.load(stream, path),
            Self::Scaler(scaler) => scaler.load(stream, path),
            Self::Mlp(mlp) => mlp.load(stream, path),
        }
    }
}

#[test]
fn links_to_a_file_that_does_not_exist_yet_are_followed() -> Outcome {
    let stream = stream();
    for mut saver in Saver::all(&stream) {
        let folder = tempfile::tempdir().unwrap();
        let [latest, disk] = ["latest", "disk"].map(|name| folder.path().join(name));
        fs::create_dir(&disk).unwrap();
        // Each is relative to its own folder.
        symlink("disk/current", &latest).unwrap();
        symlink("step-1", disk.join("current")).unwrap();
        saver.save(&stream, &latest)?;
        assert!(latest.is_symlink() && disk.join("current").is_symlink());
        saver.load(&stream, &disk.join("step-1"))?;
    }
    Ok(())
}

#[test]
fn links_that_lead_nowhere_are_refused_and_kept() {
    let stream = stream();
    for (mut saver, target) in
        Saver::all(&stream).into_iter().zip(["latest", "unmounted/file", "latest"])
    {
        let folder = tempfile::tempdir().unwrap();
        let latest = folder.path().join("latest");
        symlink(target, &latest).unwrap();
        refusal(saver.save(&stream, &latest), &["latest"]);
        assert_eq!(fs::read_link(&latest).unwrap(), Path::new(target));
    }
}

#[test]
fn a_read_only_file_is_kept() {
    let (stream, file) = (stream(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "the best so far").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o444)).unwrap();
    for mut saver in Saver::all(&stream) {
        refusal(saver.save(&stream, file.path()), &["read-only"]);
        assert_eq!(fs::read(&file).unwrap(), b"the best so far");
    }
}

#[test]
fn only_a_regular_file_is_loaded() {
    let (done, finished) = mpsc::channel();
    // On its own thread, so that a load that waits for the pipe's writer fails the test.
    std::thread::spawn(move || {
        let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
        let pipe = folder.path().join("pipe");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        for mut saver in Saver::all(&stream) {
            for path in [&pipe, folder.path(), Path::new("/dev/zero")] {
                refusal(saver.load(&stream, path), &["not a regular file"]);
            }
        }
        done.send(()).unwrap();
    });
    finished.recv_timeout(Duration::from_secs(300)).expect("a load hung or was not refused");
}

#[test]
#[cfg_attr(not(feature = "cuda"), ignore = "slow")]
fn a_header_that_no_reader_would_take_is_refused_long() {
    let (stream, file) = (stream(), tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, "old").unwrap();
    // The name is in the record, and in the keys of the step count and of both moments.
    let mut optimizer = optimizer(&stream, &"w".repeat(25_000_001));
    refusal(optimizer.save(&stream, &file), &["header", "100000000", "shorter names"]);
    assert_eq!(fs::read(&file).unwrap(), b"old");
}
