//! The README shows the quickstart as it is, and the quickstart is quick to build.

use std::collections::BTreeSet;
use std::process::Command;

const README: &str = include_str!("../../README.md");
const QUICKSTART: &str = include_str!("../quickstart.rs");

/// The text of the first block in `language`.
fn first_block(language: &str) -> &'static str {
    let (_, rest) = README.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn its_first_command_runs_the_quickstart() {
    assert!(first_block("sh").starts_with("cargo run --example quickstart"));
}

#[test]
fn its_first_rust_block_is_the_whole_quickstart() {
    assert_eq!(first_block("rust"), QUICKSTART);
    assert!(QUICKSTART.lines().count() <= 25);
}

/// Cargo merges the features of all the workspace's packages, so any of them can add to this.
#[test]
fn the_quickstart_builds_at_most_fifty_crates() {
    let mut plan = Command::new(env!("CARGO"));
    plan.args([
        "build",
        "--example=quickstart",
        "--unit-graph",
        "-Zunstable-options",
    ]);
    // This lets a stable Cargo print its plan. It builds nothing.
    plan.env("RUSTC_BOOTSTRAP", "1").current_dir("..");
    let plan = plan.output().unwrap();
    assert!(
        plan.status.success(),
        "{}",
        String::from_utf8_lossy(&plan.stderr)
    );
    let plan: serde_json::Value = serde_json::from_slice(&plan.stdout).unwrap();
    let units = plan["units"].as_array().unwrap().iter();
    let crates = BTreeSet::from_iter(units.map(|unit| unit["pkg_id"].as_str().unwrap()));
    assert!(
        (2..=50).contains(&crates.len()),
        "{} crates: {crates:#?}",
        crates.len()
    );
}
