//! `cargo bench`, for a host that has no RDMA device of its own.

use std::{env, fs};

use anyhow::Result;

use super::site::Site;
use super::stage::{STAGED, Stage};
use crate::cargo::Workspace;
use crate::process;

pub const HELP: &str = "\
Runs the cases of `cargo bench` on verbs: on a card, or in the guest on the instruction clock

usage: cargo xtask bench [FILTER]...

A second of that clock takes ten or more, so there a case lasts 200 ms unless
TOKIO_RDMA_BENCH_MILLIS says otherwise. The JSON and the plots go to target/bench.";

pub fn main(args: &[String]) -> Result<()> {
    let Some(filters) = args.strip_prefix(&[STAGED.into()]) else {
        let out = Workspace::load()?.target_dir().join("bench");
        fs::create_dir_all(&out)?;
        return Stage::new(&["--bench=suite"])?.run("bench", args, Some(&out));
    };
    let site = Site::find()?;
    let mut suite = site.command("suite");
    if site.emulated && env::var_os("TOKIO_RDMA_BENCH_MILLIS").is_none() {
        suite.env("TOKIO_RDMA_BENCH_MILLIS", "200");
    }
    process::run(suite.args(filters).arg("--bench"))
}
