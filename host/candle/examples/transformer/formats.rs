//! Trains with each format and several seeds, and compares the final losses with full state's.

use std::env;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::curve::{CSV_HEADER, Format};
use crate::train::Recipe;

/// How far a format's mean final loss may be from that of full state.
const TOLERANCE: f64 = 0.01;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    recipe: Recipe,
    /// Runs for each format, with seeds from `--seed` up.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=16))]
    seeds: u64,
}

/// Prints every curve as CSV, and the comparison on standard error.
pub fn run(Options { recipe, seeds }: &Options) -> Result<()> {
    // A run is bound by the host's launches, so each gets a process and they share the GPU.
    let start_all = |&format: &Format| -> Result<_> {
        let runs =
            (0..*seeds).map(|offset| start(recipe, format, recipe.seed.wrapping_add(offset)));
        Ok((format, runs.collect::<Result<Vec<_>>>()?))
    };
    let started = Format::value_variants().iter().map(start_all).collect::<Result<Vec<_>>>()?;

    println!("{CSV_HEADER}");
    let mut finals = Vec::new();
    for (format, runs) in started {
        finals.push((format, runs.into_iter().map(finish).collect::<Vec<_>>()));
    }
    let (mut full_mean, mut misses) = (None, Vec::new());
    for (format, losses) in finals {
        let losses = losses.into_iter().collect::<Result<Vec<_>>>().context(format)?;
        let mean = losses.iter().sum::<f64>() / losses.len() as f64;
        let change = mean / *full_mean.get_or_insert(mean) - 1.0;
        eprintln!("{format:<14}{mean:.4} {:+.2}%  from {losses:.4?}", 100.0 * change);
        misses.extend((change.abs() > TOLERANCE).then(|| format.to_string()));
    }
    ensure!(misses.is_empty(), "not within 1% of full state: {}", misses.join(", "));
    eprintln!("every format ends within 1% of full state");
    Ok(())
}

fn start(recipe: &Recipe, format: Format, seed: u64) -> Result<Child> {
    let Recipe { steps, every, seed: _, layers, heads, context, batch } = recipe;
    let arguments = format!(
        "curve --format={format} --seed={seed} --steps={steps} --every={every} \
         --layers={layers} --heads={heads} --context={context} --batch={batch}"
    );
    let mut command = Command::new(env::current_exe()?);
    Ok(command.args(arguments.split(' ')).stdout(Stdio::piped()).spawn()?)
}

/// Passes on a run's rows, and returns its final loss.
fn finish(run: Child) -> Result<f64> {
    let output = run.wait_with_output()?;
    ensure!(output.status.success(), "a run failed ({})", output.status);
    let csv = String::from_utf8(output.stdout)?;
    csv.lines().skip(1).for_each(|row| println!("{row}"));
    Ok(csv.trim_end().rsplit_once(',').context("a run printed no loss")?.1.parse()?)
}
