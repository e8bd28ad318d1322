//! Talking to async-rdma.

use anyhow::{Context, Result, bail};

use super::site::Site;
use super::stage::{STAGED, Stage};

pub const HELP: &str = "\
Checks that async-rdma can connect to us and exchange messages

usage: cargo xtask interop

async-rdma's cm_connect, send_raw and receive_raw, with 1 to 65,000 bytes, against a server on this
library: on a card if there is one, else in the guest. Its first build takes minutes.";

pub fn main(args: &[String]) -> Result<()> {
    match args {
        [] => {
            let stage = Stage::new(&["--bin=mirror"])?;
            stage.add_peers()?;
            stage.run("interop", args, None)
        }
        [staged] if staged == STAGED => talk(&Site::find()?),
        _ => bail!(HELP),
    }
}

fn talk(site: &Site) -> Result<()> {
    let (_server, addr) = site.serve(&format!("mirror {}:0", site.ip))?;
    let output = site.run(&format!("async-rdma-peer talk {} {addr}", site.device))?;
    print!("{}", output.context("the exchange hangs")?);
    println!("passed: async-rdma against us, on {}", site.device);
    Ok(())
}
