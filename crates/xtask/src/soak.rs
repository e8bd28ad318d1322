//! Mixed load with faults, for as long as asked. The program is `crates/soak`.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::cargo::{self, Workspace};
use crate::process::{self, Scratch};
use crate::vm::Guest;

pub const HELP: &str = "\
Runs mixed, verified load with faults, and watches for leaks

usage: cargo xtask soak soft|verbs [SECONDS]

Two processes run atomics, READs, WRITEs, batches and messages against each other, and check every
value. Meanwhile futures and handshakes are dropped, connections come and go, and one process is
killed every few seconds. The other's descriptors and memory must not grow. The default is 600 s.

  soft   the software device, over loopback
  verbs  Soft-RoCE in the guest, where netem also loses, duplicates, reorders and cuts";

pub fn main(args: &[String]) -> Result<()> {
    let (fabric, seconds): (&str, u64) = match args {
        [fabric] => (fabric, 600),
        [fabric, seconds] => (fabric, seconds.parse().context(HELP)?),
        _ => bail!(HELP),
    };
    let network: &[&str] = match fabric {
        "soft" => &["127.0.0.1", "127.0.0.1"],
        "verbs" => &["192.0.2.1", "192.0.2.2", "--netem", "veth0", "veth1"],
        _ => bail!(HELP),
    };
    let built = cargo::build(cargo::command("build").arg("--package=soak"))?;
    // The program starts itself again and again, so a build in the meantime must not replace it.
    let scratch = Scratch::new_in(&Workspace::load()?.target_dir().join("tmp"))?;
    let program = scratch.path().join("soak");
    fs::copy(&built.first().context("nothing was built")?.path, &program)?;

    let mut soak = Command::new(program);
    soak.arg(seconds.to_string())
        .args(network)
        .env("TOKIO_RDMA_FABRIC", fabric);
    // An error explains itself, and a backtrace of a task says nothing.
    soak.env("RUST_LIB_BACKTRACE", "0");
    if fabric == "soft" {
        return process::run(&mut soak);
    }
    let mut guest = Guest::from_env()?;
    guest.timeout_seconds = guest.timeout_seconds.saturating_add(seconds);
    guest.run(&soak)
}
