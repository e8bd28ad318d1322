//! Measuring `counter_client` beside other programs, on one device in one run.

mod site;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Result, bail};

use self::site::{Rate, Site};
use crate::cargo::{self, Workspace};
use crate::process::{self, Scratch};
use crate::vm::Guest;
use crate::{debian, test};

pub const HELP: &str = "\
Measures counter_client beside tuned C

usage: cargo xtask compare --quick

Runs on a card if there is one, else in one boot of the guest on the instruction clock.";

/// The argument with which the staged copy of this program does the measuring.
const STAGED: &str = "--staged";

pub fn main(args: &[String]) -> Result<()> {
    match &Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["--quick"] => {
            let stage = Stage::new()?;
            stage.add_ours()?;
            stage.run(&["compare", STAGED, "--quick"])
        }
        [STAGED, "--quick"] => targets(&Site::find()?),
        _ => bail!(HELP),
    }
}

/// Builds `targets` of the examples and the benchmarks. Naming both packages every time gives the
/// library the same features, so that it is built once.
pub fn release_build(targets: &[&str]) -> Command {
    let mut build = cargo::command("build");
    build.args(["--release", "--package=examples", "--package=benches"]);
    // An example brings in the features of the examples' dependencies.
    build.arg("--example=counter_client").args(targets);
    build
}

/// A directory of programs, which a build in the meantime cannot replace.
#[derive(Debug)]
struct Stage(Scratch);

impl Stage {
    fn new() -> Result<Self> {
        let parent = Workspace::load()?.target_dir().join("tmp");
        let stage = Self(Scratch::new_in(&parent)?);
        stage.add(&env::current_exe()?, "xtask")?;
        Ok(stage)
    }

    fn add(&self, program: &Path, name: &str) -> Result<()> {
        fs::copy(program, self.0.path().join(name))?;
        Ok(())
    }

    fn add_built(&self, build: &mut Command) -> Result<()> {
        let artifacts = cargo::build(build)?;
        let mut artifacts = artifacts.iter();
        artifacts.try_for_each(|artifact| self.add(&artifact.path, &artifact.name))
    }

    fn add_ours(&self) -> Result<()> {
        debian::install(&["gcc", "libc6-dev", "librdmacm-dev", "iproute2"])?;
        let mut gcc = Command::new("gcc");
        gcc.args(["-O2", "-Wall", "-Wextra", "-o"])
            .arg(self.0.path().join("tuned"))
            .arg(cargo::root().join("benches/c/tuned.c"));
        process::run(gcc.args(["-lrdmacm", "-libverbs"]))?;
        self.add_built(&mut release_build(&["--example=counter_server"]))
    }

    /// Runs the staged xtask on a card, or else in the guest on the instruction clock.
    fn run(&self, args: &[&str]) -> Result<()> {
        let mut command = Command::new(self.0.path().join("xtask"));
        command.args(args).env("TOKIO_RDMA_FABRIC", "verbs");
        if test::card().is_some() {
            return process::run(&mut command);
        }
        process::heading("Soft-RoCE in a guest, on the instruction clock");
        let mut guest = Guest::from_env()?;
        guest.instruction_clock = true;
        guest.run(&command)
    }
}

/// Prints our ratios to tuned C, beside their targets.
fn targets(site: &Site) -> Result<()> {
    let (_server, addr) = site.serve(&format!("counter_server --listen {}:0", site.ip))?;
    let tuned = |window, adds| site.rate(&format!("tuned {addr} {adds} {window}"));
    let (c1, c16, c64) = (tuned(1, 4000)?, tuned(16, 8000)?, tuned(64, 8000)?);
    println!("\nFetch-and-adds a second on {}\n", site.device);
    println!("| Case | Ours | Tuned C | Ratio | Target |\n|---|--:|--:|--:|--:|");
    for (case, args, adds, c, target) in [
        ("1 task", "", 4000, c1, 0.85),
        ("1 task, busy", "--poll busy", 4000, c1, 0.93),
        ("16, uncombined", "--tasks 16 --no-combine", 8000, c16, 0.9),
        ("256, combined", "--tasks 256", 200_000, c64, 12.0),
    ] {
        let ours = site.rate(&format!("counter_client {addr} --adds {adds} {args}"))?;
        let (Rate(Some(rate)), Rate(Some(yardstick))) = (ours, c) else {
            bail!("{case}: ours {ours}, tuned C {c}");
        };
        let ratio = rate / yardstick;
        let verdict = if ratio < target { ", missed" } else { "" };
        println!("| {case} | {ours} | {c} | {ratio:.3} | {target}{verdict} |");
    }
    Ok(())
}
