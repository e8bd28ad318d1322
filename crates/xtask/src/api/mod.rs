//! Guarding the library's public API.

mod breaks;
mod listing;

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, Workspace};
use crate::{process, release};

const LISTING: &str = "crates/tokio-rdma/api.txt";
/// The first promises nothing. The second only changes the linking, and needs libclang.
const UNLISTED_FEATURES: &[&str] = &["__internal", "rdma-sys"];

/// Writes the listing of tokio-rdma's public API, and fails if the released API is broken
///
/// It has each item, field, variant, signature, trait impl and auto trait, under every feature.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also fail if the listing differs from the code, and write nothing
    #[arg(long)]
    check: bool,
}

pub fn main(args: Args) -> Result<()> {
    let workspace = Workspace::load()?;
    let pages = workspace.target_dir().join("doc/tokio_rdma");
    // Cargo would keep pages that were made with other features.
    if pages.exists() {
        fs::remove_dir_all(&pages)?;
    }
    let features = workspace.features("tokio-rdma");
    let features = features.filter(|feature| !UNLISTED_FEATURES.contains(feature));
    let mut doc = cargo::command("doc");
    doc.args(["--quiet", "--no-deps", "--package=tokio-rdma"]);
    process::run(doc.args(features.map(|feature| format!("--features={feature}"))))?;

    let (listing, path) = (listing::read(&pages)?, cargo::root().join(LISTING));
    let breaks = breaks::find(&release::read(LISTING)?, &listing);
    ensure!(
        breaks.is_empty(),
        "this breaks the released API, which may only be added to:\n{}",
        breaks.join("\n")
    );
    if !args.check {
        return fs::write(&path, listing).with_context(|| format!("cannot write {LISTING}"));
    }
    let committed = fs::read_to_string(&path).with_context(|| format!("cannot read {LISTING}"))?;
    ensure!(
        committed == listing,
        "the released API is intact, but {LISTING} is out of date. If these changes are meant, run \
         `cargo xtask api` and commit the file.\n{}",
        listing::difference(&committed, &listing)
    );
    Ok(())
}
