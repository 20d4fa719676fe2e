//! What saving does to the disk and to the host's memory.

use std::fs;
use std::path::Path;

use fusedstep::{Adam, Buffer, Optimizer, State, f16};

use super::run::adam;
use crate::support::{Outcome, host_allocations, refusal, stream};

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().display().to_string()).collect();
    names.sort();
    names
}

#[test]
fn saving_replaces_the_file_and_leaves_no_other() -> Outcome {
    let (mut run, folder) = (adam().after(1), tempfile::tempdir().unwrap());
    let path = folder.path().join("latest");
    fs::write(&path, vec![1; 100_000]).unwrap();
    run.optimizer.save(&run.stream, &path)?;
    assert_eq!(fs::read(path).unwrap(), run.save());
    assert_eq!(names_in(folder.path()), ["latest"]);
    Ok(())
}

#[test]
fn a_folder_that_does_not_exist_is_named() {
    let (mut run, folder) = (adam().after(0), tempfile::tempdir().unwrap());
    refusal(run.optimizer.save(&run.stream, folder.path().join("absent/file")), &["absent"]);
}

#[test]
fn the_state_passes_through_little_host_memory() -> Outcome {
    const LEN: usize = (1 << 23) + 5;
    const STATE_BYTES: usize = 3 * 4 * LEN;
    let (stream, folder) = (stream(), tempfile::tempdir().unwrap());
    let path = folder.path().join("large");
    let build = |param: &Buffer<f16>| {
        Optimizer::builder(&stream).group("all", Adam::new(0.1), [("w", param)]).build()
    };
    // The period is prime, so a piece in the wrong place shows.
    let values = || (0..LEN).map(|index| (index % 2039) as f32);
    let param = Buffer::from_slice(&stream, &values().map(f16::from_f32).collect::<Vec<_>>())?;
    let (mut saved, mut loaded) = (build(&param)?, build(&Buffer::zeroed(&stream, LEN)?)?);

    let saving = host_allocations(|| saved.save(&stream, &path).unwrap());
    let loading = host_allocations(|| loaded.load(&stream, &path).unwrap());
    assert!(fs::metadata(&path).unwrap().len() > STATE_BYTES as u64);
    for peak in [saving.peak_bytes, loading.peak_bytes] {
        assert!((1..STATE_BYTES / 16).contains(&peak), "{peak} bytes for {STATE_BYTES} of state");
    }
    let master = loaded.state::<f32>("w", State::MasterWeights)?.to_vec(&stream)?;
    assert!(master.into_iter().eq(values()));
    Ok(())
}

#[cfg(unix)]
mod unix {
    use std::env;
    use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Output};

    use fusedstep::{DType, Device, Stream};

    use super::*;

    #[test]
    fn a_link_and_its_files_permissions_are_kept() -> Outcome {
        let (mut run, folder) = (adam().after(1), tempfile::tempdir().unwrap());
        let [link, file] = ["latest", "step-1"].map(|name| folder.path().join(name));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        symlink(&file, &link).unwrap();
        run.optimizer.save(&run.stream, &link)?;
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), run.save());
        assert_eq!(fs::metadata(file).unwrap().permissions().mode() & 0o777, 0o640);
        Ok(())
    }

    #[test]
    fn only_a_regular_file_is_replaced() {
        let (mut run, folder) = (adam().after(0), tempfile::tempdir().unwrap());
        let pipe = folder.path().join("pipe");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        for path in [&pipe, folder.path()] {
            refusal(run.optimizer.save(&run.stream, path), &["not a regular file"]);
        }
        assert!(fs::metadata(pipe).unwrap().file_type().is_fifo());
    }

    /// Tells a copy of this program to save there.
    const CHILD: &str = "FUSEDSTEP_TEST_SAVE_TO";

    /// Runs the test below in a process whose files cannot pass 16 blocks. `SIGXFSZ` then kills
    /// it, unless the shell's `prelude` has that ignored, in which case the write fails.
    fn save_with_little_room(prelude: &str, path: &Path) -> Output {
        let module = module_path!().split_once("::").unwrap().1;
        Command::new("sh")
            .args(["-c", &format!(r#"{prelude} ulimit -c 0; ulimit -f 16; exec "$0" "$@""#)])
            .arg(env::current_exe().unwrap())
            .args(["--exact", &format!("{module}::a_failed_or_killed_save_leaves_the_old_file")])
            .env(CHILD, path)
            .output()
            .unwrap()
    }

    #[test]
    fn a_failed_or_killed_save_leaves_the_old_file() -> Outcome {
        if let Some(path) = env::var_os(CHILD) {
            // On the emulator always, since a GPU's driver writes files of its own.
            let mut setup = adam();
            setup.groups[0].2.push(("large", DType::F32, 100_000));
            let mut run = setup.start_on(Stream::new(&Device::emulator())?);
            refusal(run.optimizer.save(&run.stream, path), &["latest", "too large"]);
            return Ok(());
        }
        let (old, folder) = (adam().after(1).save(), tempfile::tempdir().unwrap());
        let path = folder.path().join("latest");
        fs::write(&path, &old).unwrap();

        let failed = save_with_little_room("trap '' XFSZ;", &path);
        assert!(String::from_utf8_lossy(&failed.stdout).contains("ok. 1 passed"), "{failed:?}");
        assert_eq!(fs::read(&path).unwrap(), old);
        assert_eq!(names_in(folder.path()), ["latest"]);

        let killed = save_with_little_room("", &path);
        assert!(killed.status.signal().is_some(), "{killed:?}");
        assert_eq!(fs::read(&path).unwrap(), old);
        // Its temporary file shows that it died while saving.
        assert!(names_in(folder.path())[0].starts_with(".fusedstep-"));
        Ok(())
    }
}
