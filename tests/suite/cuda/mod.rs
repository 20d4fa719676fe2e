//! What only a GPU has: contexts, real streams, and other libraries' captures.

mod allocation;
mod back_ends;
mod context;
mod cudarc;
mod driver;
mod foreign;
mod held_back;
#[cfg(feature = "nccl")]
mod nccl;
mod raw;
mod waits;

use std::any::type_name_of_val;
use std::env;
use std::process::Command;

use crate::support::Outcome;

/// Runs `body`, a closure written directly in a test, in a process of its own.
///
/// Freeing memory or loading kernels waits for the whole device and is forbidden during a global
/// capture, so other tests must not do either meanwhile.
fn alone(body: impl FnOnce() -> Outcome) -> Outcome {
    const CHILD: &str = "FUSEDSTEP_TEST_IS_ALONE";
    if env::var_os(CHILD).is_some() {
        return body();
    }
    let (_crate, path) = type_name_of_val(&body).split_once("::").unwrap();
    let test = path.trim_end_matches("::{{closure}}");
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child.args(["--exact", test]).env(CHILD, "1").output().unwrap();
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && out.contains(" 1 passed"), "{test}:\n{out}{err}");
    Ok(())
}
