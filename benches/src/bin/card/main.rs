//! `card TUNED [--rounds N] [FILTER]...`: the library beside tuned C, both on the model card.
//!
//! `cargo xtask compare` runs it. TUNED is the program built from `model-card/tuned.c`.

mod cases;
mod load;
mod tally;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::cases::{CASES, Case, Peer};
use crate::load::{DURATION, Sample};

#[derive(Parser)]
struct Args {
    tuned: PathBuf,
    /// Each figure is the median of this many runs.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Runs only the cases whose names contain one of these.
    filters: Vec<String>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let is_wanted = |case: &&Case| {
        args.filters.is_empty() || args.filters.iter().any(|part| case.name.contains(part))
    };
    let cases: Vec<_> = CASES.iter().filter(is_wanted).collect();
    ensure!(!cases.is_empty(), "no case matches {:?}", args.filters);

    // Each round runs every case and its peer, so that a slow minute slows both sides of a ratio.
    let mut runs = vec![Vec::new(); cases.len()];
    for _ in 0..args.rounds {
        let mut tuned_rates = HashMap::new();
        for (case, runs) in cases.iter().zip(&mut runs) {
            let peer_rate = match case.peer {
                Peer::Ours {
                    load, scheduler, ..
                } => load::run(load, scheduler)?.rate,
                Peer::Tuned { name, .. } if tuned_rates.contains_key(name) => tuned_rates[name],
                Peer::Tuned { name, args: shape } => {
                    let rate = run_tuned(&args.tuned, shape)?;
                    *tuned_rates.entry(name).or_insert(rate)
                }
            };
            let sample = load::run(case.load, case.scheduler).context(case.name)?;
            runs.push((sample, peer_rate));
        }
    }
    print_table(&cases, &runs);
    Ok(())
}

fn run_tuned(program: &Path, shape: [u32; 3]) -> Result<f64> {
    let output = Command::new(program)
        .args(shape.map(|number| number.to_string()))
        .arg(DURATION.as_secs_f64().to_string())
        .output()
        .with_context(|| format!("cannot run {}", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let rate = text.trim().strip_prefix("ops/s = ");
    let errors = String::from_utf8_lossy(&output.stderr);
    Ok(rate
        .with_context(|| format!("tuned C: {errors}"))?
        .parse()?)
}

fn print_table(cases: &[&Case], runs: &[Vec<(Sample, f64)>]) {
    println!("On the model card, which is not a card. Rates are millions a second.\n");
    println!("| Case | Rate | Peer | Its rate | Ratio | Target | Notes |");
    println!("|---|--:|---|--:|--:|--:|---|");
    for (case, runs) in cases.iter().zip(runs) {
        let median = |figure: fn(&(Sample, f64)) -> f64| {
            let mut figures: Vec<_> = runs.iter().map(figure).collect();
            figures.sort_by(f64::total_cmp);
            figures[figures.len() / 2]
        };
        let ratio = median(|(sample, peer_rate)| sample.rate / peer_rate);
        let mut notes = Vec::new();
        if case.target.is_some_and(|target| ratio < target) {
            notes.push("MISSED".to_owned());
        }
        if case.load.reports_fairness() {
            let share = median(|(sample, _)| sample.slowest_share);
            notes.push(format!("the slowest task has {share:.2} of the mean"));
        }
        if case.load.has_neighbour() {
            let [usual, worst] = [median(|run| run.0.delay[0]), median(|run| run.0.delay[1])];
            notes.push(format!(
                "it waits {usual:.0} us for its turn, and {worst:.0} us at the 99th percentile"
            ));
        }
        println!(
            "| {} | {:.2} | {} | {:.2} | {ratio:.2} | {} | {} |",
            case.name,
            median(|(sample, _)| sample.rate) / 1e6,
            case.peer.name(),
            median(|&(_, peer_rate)| peer_rate) / 1e6,
            case.target
                .map_or(String::new(), |target| format!("{target:.2}")),
            notes.join("; "),
        );
    }
}
