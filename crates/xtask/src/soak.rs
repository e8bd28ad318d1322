//! Mixed load with faults, for as long as asked. The program is `crates/soak`.

use anyhow::Result;

use crate::cargo::{self, Workspace};
use crate::process;
use crate::stage::Stage;
use crate::vm::Guest;

/// Runs mixed, verified load with faults, and watches for leaks
///
/// Two processes run atomics, READs, WRITEs, batches and messages against each other, and check
/// every value. They also contend for a lock. Meanwhile futures and handshakes are dropped,
/// connections come and go, and one process is killed every few seconds. The other's descriptors
/// and memory must not grow.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The software device over loopback, or Soft-RoCE in the guest, where netem also loses,
    /// duplicates, reorders and cuts
    #[arg(value_parser = ["soft", "verbs"])]
    fabric: String,
    #[arg(default_value_t = 600)]
    seconds: u64,
}

pub fn main(Args { fabric, seconds }: Args) -> Result<()> {
    let network: &[&str] = match &*fabric {
        "soft" => &["127.0.0.1", "127.0.0.1"],
        _ => &["192.0.2.1", "192.0.2.2", "--netem", "veth0", "veth1"],
    };
    let stage = Stage::new(&Workspace::load()?)?;
    stage.build(cargo::command("build").arg("--package=soak"))?;

    let mut soak = stage.command("soak");
    soak.arg(seconds.to_string())
        .args(network)
        .env("TOKIO_RDMA_FABRIC", &fabric);
    // An error explains itself, and a backtrace of a task says nothing.
    soak.env("RUST_LIB_BACKTRACE", "0");
    if fabric == "soft" {
        return process::run(&mut soak);
    }
    let mut guest = Guest::from_env()?;
    guest.timeout_seconds = guest.timeout_seconds.saturating_add(seconds);
    guest.run(&soak)
}
