//! The last release, which today's code has to stay compatible with.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo::{self, Workspace};
use crate::stage::Stage;
use crate::vm::Guest;
use crate::{package, process, suite};

/// Version 0.1.0.
const COMMIT: &str = "76738d811cd8e333288cf93c99bb15ada3420f93";
const NEEDS_HISTORY: &str = "this needs the whole git history: run `git fetch --unshallow`";

/// Checks that the released `tokio-rdma` command and today's work with each other
///
/// It builds the released one from the git history. Each serves the other's counters and list, and
/// clients of both contend for a lock.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// After the software device, do the same on Soft-RoCE in the guest
    #[arg(long)]
    device: bool,
}

pub fn main(args: Args) -> Result<()> {
    let workspace = Workspace::load()?;
    let stage = Stage::new(&workspace)?;
    stage.add(&build_command(&workspace)?, "released")?;
    let suites = stage.build(workspace.command("build").arg("--test=command"))?;
    let runner = |fabric| {
        let mut runner = suite::runner(&stage, &suites, &["--ignored", "released::"]);
        runner.env("TOKIO_RDMA_RELEASED", stage.path("released"));
        runner.env("TOKIO_RDMA_FABRIC", fabric);
        runner
    };
    process::run(&mut runner("soft"))?;
    if args.device {
        Guest::from_env()?.run(&runner("verbs"))?;
    }
    Ok(())
}

/// The text of a file as it was released.
pub fn read(path: &str) -> Result<String> {
    process::output(git("show").arg(format!("{COMMIT}:{path}"))).context(NEEDS_HISTORY)
}

fn git(subcommand: &str) -> Command {
    let mut git = Command::new("git");
    git.arg(subcommand).current_dir(cargo::root());
    git
}

fn build_command(workspace: &Workspace) -> Result<PathBuf> {
    process::heading("Building the released command");
    let (archive, source) = (
        tempfile::NamedTempFile::new()?,
        workspace.target_dir().join(COMMIT),
    );
    let mut export = git("archive");
    export.args([COMMIT, "--output"]).arg(archive.path());
    process::run(&mut export).context(NEEDS_HISTORY)?;
    std::fs::create_dir_all(&source)?;
    let mut tar = Command::new("tar");
    process::run(tar.arg("-xf").arg(archive.path()).current_dir(&source))?;

    let mut build = package::unoptimised("build", workspace);
    build.args(["--release", "--locked", "--package=tokio-rdma-cli"]);
    let built = cargo::build(build.current_dir(&source))?.pop();
    Ok(built.context("Cargo built no program")?.path)
}
