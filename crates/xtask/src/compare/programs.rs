//! Building the programs that are measured, and taking them to a device.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::cargo::{self, Workspace};
use crate::stage::Stage;
use crate::vm::Guest;
use crate::{card, debian, process};

/// Builds `targets` of the examples and the benchmarks. Naming both packages every time gives the
/// library the same features, so that it is built once.
pub fn release_build(targets: &[&str]) -> Command {
    let mut build = cargo::command("build");
    build.args(["--release", "--package=examples", "--package=benches"]);
    // An example brings in the features of the examples' dependencies.
    build.arg("--example=counter_client").args(targets);
    build
}

/// A stage with `counter_client`, and these targets of the examples and the benchmarks.
pub fn stage(targets: &[&str]) -> Result<Stage> {
    debian::install(&["ibverbs-providers", "iproute2", "rdmacm-utils"])?;
    let stage = Stage::new(&Workspace::load()?)?;
    stage.build(&mut release_build(targets))?;
    Ok(stage)
}

/// Compiles a C program of the workspace that uses verbs, and stages it as `name`.
pub fn add_c(stage: &Stage, source: &str, name: &str) -> Result<()> {
    debian::install(&["gcc", "libc6-dev", "librdmacm-dev"])?;
    let mut gcc = Command::new("gcc");
    gcc.args(["-O2", "-Wall", "-Wextra", "-o"])
        .arg(stage.path(name))
        .arg(cargo::root().join(source));
    process::run(gcc.args(["-lrdmacm", "-libverbs"]))
}

/// Builds the programs of rdma-io, and perhaps of async-rdma.
pub fn add_peers(stage: &Stage, with_async_rdma: bool) -> Result<()> {
    process::heading("Building the peers, which takes minutes the first time");
    debian::install(&["gcc", "make"])?;
    let mut build = cargo::command("build");
    build
        .args(["--release", "--locked"])
        .args((!with_async_rdma).then_some("--no-default-features"))
        .env("LIBCLANG_PATH", debian::libclang()?);
    stage.build(build.current_dir(cargo::root().join("benches/peers")))?;
    Ok(())
}

/// Runs the staged `xtask TASK --staged ARGS`, on a card, or else in the guest on the instruction
/// clock. There only `out` can be written.
pub fn run_on_device(stage: &Stage, task: &str, args: &[&str], out: Option<&Path>) -> Result<()> {
    let mut command = stage.command("xtask");
    command.args([task, "--staged"]).args(args);
    command.env("TOKIO_RDMA_FABRIC", "verbs");
    if card::find().is_some() {
        return process::run(&mut command);
    }
    process::heading("Soft-RoCE in a guest, on the instruction clock");
    let mut guest = Guest::from_env()?;
    guest.instruction_clock = true;
    guest.out = out.map(Path::to_owned);
    if std::env::var_os("RXE_TIMEOUT").is_none() {
        guest.timeout_seconds = 3600;
    }
    guest.run(command.env("RXE_CLOCK", "instructions"))
}
