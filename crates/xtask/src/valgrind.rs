//! The tests of cancellation and teardown, under a memory checker.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Workspace};
use crate::{debian, suite, test};

pub const HELP: &str = "\
Runs the cancellation and teardown tests under valgrind, on the software device

usage: cargo xtask valgrind [TEST_ARG]...

Any invalid access or definite leak fails it. Arguments pick other tests of the suite `api`.";

const MEMCHECK: &[&str] = &[
    "--quiet",
    "--error-exitcode=1",
    "--leak-check=full",
    "--show-leak-kinds=definite",
    "--errors-for-leak-kinds=definite",
    // Valgrind runs one thread at a time, and otherwise one that polls can starve the device's.
    "--fair-sched=yes",
];

pub fn main(args: &[String]) -> Result<()> {
    debian::install(&["valgrind"])?;
    let built =
        cargo::build(test::cargo_workspace("build", &Workspace::load()?).arg("--test=api"))?;
    let api = built.iter().find(|artifact| artifact.kind == "test");
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(MEMCHECK)
        .arg(&api.context("the suite was not built")?.path);
    valgrind
        .arg("--test-threads=1")
        .env("TOKIO_RDMA_FABRIC", "soft");
    match args {
        [] => valgrind.args(["cancellation::", "teardown::"]),
        args => valgrind.args(args),
    };
    ensure!(suite::count_passed(&mut valgrind)? > 0, "no test ran");
    Ok(())
}
