//! `cargo bench`, for a host that has no RDMA device of its own.

use std::{env, fs};

use anyhow::Result;

use super::programs;
use super::site::Site;
use crate::cargo::Workspace;
use crate::process;

/// Runs the cases of `cargo bench` on verbs: on a card, or in the guest on the instruction clock
///
/// A second of that clock takes ten or more, so there a case lasts 200 ms unless
/// TOKIO_RDMA_BENCH_MILLIS says otherwise. The JSON and the plots go to target/bench.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Only the cases whose names start with this
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// This is the staged copy, beside a device
    #[arg(long, hide = true)]
    staged: bool,
}

pub fn main(Args { filters, staged }: Args) -> Result<()> {
    if !staged {
        let out = Workspace::load()?.target_dir().join("bench");
        fs::create_dir_all(&out)?;
        let (stage, filters) = (
            programs::stage(&["--bench=suite"])?,
            filters.iter().map(String::as_str),
        );
        return programs::run_on_device(&stage, "bench", &Vec::from_iter(filters), Some(&out));
    }
    let site = Site::find()?;
    let mut suite = site.command("suite");
    if site.emulated && env::var_os("TOKIO_RDMA_BENCH_MILLIS").is_none() {
        suite.env("TOKIO_RDMA_BENCH_MILLIS", "200");
    }
    process::run(suite.args(filters).arg("--bench"))
}
