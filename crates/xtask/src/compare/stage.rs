//! Building the programs that are measured, and taking them to a device.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::cargo::{self, Workspace};
use crate::process::{self, Scratch};
use crate::vm::Guest;
use crate::{debian, test};

/// The argument that tells a command that it is the staged copy, beside a device.
pub const STAGED: &str = "--staged";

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
pub struct Stage(Scratch);

impl Stage {
    /// Starts with xtask, `counter_client`, and these targets of the examples and the benchmarks.
    pub fn new(targets: &[&str]) -> Result<Self> {
        debian::install(&["ibverbs-providers", "iproute2", "rdmacm-utils"])?;
        let parent = Workspace::load()?.target_dir().join("tmp");
        let stage = Self(Scratch::new_in(&parent)?);
        stage.add(&env::current_exe()?, "xtask")?;
        stage.add_built(&mut release_build(targets))?;
        Ok(stage)
    }

    fn add(&self, program: &Path, name: &str) -> Result<()> {
        let copied = fs::copy(program, self.0.path().join(name)).map(drop);
        copied.with_context(|| format!("cannot copy {}", program.display()))
    }

    fn add_built(&self, build: &mut Command) -> Result<()> {
        let artifacts = cargo::build(build)?;
        let mut artifacts = artifacts.iter();
        artifacts.try_for_each(|artifact| self.add(&artifact.path, &artifact.name))
    }

    pub fn add_tuned_c(&self) -> Result<()> {
        debian::install(&["gcc", "libc6-dev", "librdmacm-dev"])?;
        let mut gcc = Command::new("gcc");
        gcc.args(["-O2", "-Wall", "-Wextra", "-o"])
            .arg(self.0.path().join("tuned"))
            .arg(cargo::root().join("benches/c/tuned.c"));
        process::run(gcc.args(["-lrdmacm", "-libverbs"]))
    }

    pub fn add_peers(&self) -> Result<()> {
        process::heading("Building async-rdma and rdma-io, which takes minutes the first time");
        debian::install(&["gcc", "make", "pkg-config", "librdmacm-dev"])?;
        let mut build = cargo::command("build");
        build.args(["--release", "--locked"]);
        if env::var_os("LIBCLANG_PATH").is_none() {
            debian::install(&["libclang-14-dev"])
                .context("async-rdma builds only with libclang 14: set LIBCLANG_PATH to a copy")?;
            build.env("LIBCLANG_PATH", "/usr/lib/llvm-14/lib");
        }
        self.add_built(build.current_dir(cargo::root().join("benches/peers")))
    }

    /// Runs the staged `xtask TASK`, on a card, or else in the guest on the instruction clock.
    /// There only `out` can be written.
    pub fn run(&self, task: &str, args: &[String], out: Option<&Path>) -> Result<()> {
        let mut command = Command::new(self.0.path().join("xtask"));
        command.args([task, STAGED]).args(args);
        command.env("TOKIO_RDMA_FABRIC", "verbs");
        if test::card().is_some() {
            return process::run(&mut command);
        }
        process::heading("Soft-RoCE in a guest, on the instruction clock");
        let mut guest = Guest::from_env()?;
        guest.instruction_clock = true;
        guest.out = out.map(Path::to_owned);
        if env::var_os("RXE_TIMEOUT").is_none() {
            guest.timeout_seconds = 3600;
        }
        guest.run(command.env("RXE_CLOCK", "instructions"))
    }
}
