//! Talking to async-rdma.

use anyhow::{Context, Result};

use super::programs;
use super::site::Site;

/// Checks that async-rdma can connect to us and exchange messages
///
/// async-rdma's cm_connect, send_raw and receive_raw, with 1 to 65,000 bytes, against a server on
/// this library: on a card if there is one, else in the guest. Its first build takes minutes.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// This is the staged copy, beside a device
    #[arg(long, hide = true)]
    staged: bool,
}

pub fn main(args: Args) -> Result<()> {
    if args.staged {
        return talk(&Site::find()?);
    }
    let stage = programs::stage(&["--bin=mirror"])?;
    programs::add_peers(&stage, true)?;
    programs::run_on_device(&stage, "interop", &[], None)
}

fn talk(site: &Site) -> Result<()> {
    let (_server, addr) = site.serve(&format!("mirror {}:0", site.ip))?;
    let output = site.run(&format!("async-rdma-peer talk {} {addr}", site.device))?;
    print!("{}", output.context("the exchange hangs")?);
    println!("passed: async-rdma against us, on {}", site.device);
    Ok(())
}
