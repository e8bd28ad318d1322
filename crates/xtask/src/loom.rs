//! Model checking of the queues.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{cargo, process, suite};

/// Checks the slot, wake-up and arm-then-poll code with loom
///
/// LOOM_MAX_PREEMPTIONS=3 searches deeper, and takes much longer.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only the models whose names start with this
    filter: Option<String>,
}

pub fn main(args: Args) -> Result<()> {
    // Unlike RUSTFLAGS, this sets the flag for the one crate and rebuilds none of its dependencies.
    let mut build = cargo::command("rustc");
    build.args(["--package=tokio-rdma", "--lib", "--profile=test"]);
    build.args([cargo::JSON_MESSAGES, "--", "--cfg=tokio_rdma_loom"]);
    let models = cargo::executables(&process::output(&mut build)?)?.pop();
    let models = models.context("Cargo built no test executable")?;

    let filter = format!("queue::model::{}", args.filter.unwrap_or_default());
    let passed = suite::count_passed(Command::new(models.path).arg(filter))?;
    ensure!(passed > 0, "no model ran");
    Ok(())
}
