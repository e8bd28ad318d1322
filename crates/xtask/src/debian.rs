//! Installing system packages.

use std::io::ErrorKind;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};

use crate::process;

/// Installs those of `packages` that are missing, through `sudo` unless this is root.
pub fn install(packages: &[&str]) -> Result<()> {
    let missing = missing(packages)?;
    if missing.is_empty() {
        return Ok(());
    }
    let list = missing.join(" ");
    process::heading(&format!("Installing {list}"));
    update()?;
    let install = ["install", "-y", "--no-install-recommends"];
    process::run(apt_get()?.args(install).args(&missing))
        .with_context(|| format!("as root, run `apt-get install {list}`"))
}

/// Whether `package` is installed, or can be.
pub fn offers(package: &str) -> Result<bool> {
    if missing(&[package])?.is_empty() {
        return Ok(true);
    }
    let mut simulate = Command::new("apt-get");
    simulate.args(["install", "--simulate", package]);
    Ok(simulate.output()?.status.success())
}

/// Refreshes the lists of packages.
pub fn update() -> Result<()> {
    process::run(apt_get()?.args(["update", "-qq"])).context("as root, run `apt-get update`")
}

fn missing<'a>(packages: &[&'a str]) -> Result<Vec<&'a str>> {
    let query = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status} ${Package}\n"])
        .args(packages)
        .stderr(Stdio::null())
        .output();
    let states = match query {
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            "this command needs Debian 12 or 13, for the packages {}. Run it in a Debian \
             container, which needs no privileges. Plain `cargo test` works anywhere, on the \
             software device",
            packages.join(", ")
        ),
        query => String::from_utf8(query?.stdout)?,
    };
    let installed = |package: &str| {
        states
            .lines()
            .any(|line| line == format!("installed {package}"))
    };
    Ok(packages.iter().copied().filter(|p| !installed(p)).collect())
}

fn apt_get() -> Result<Command> {
    let is_root = process::output(Command::new("id").arg("-u"))?.trim() == "0";
    let mut command = Command::new(if is_root { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get"]);
    // Standard output belongs to the program that runs in the guest.
    command.stdout(std::io::stderr());
    Ok(command)
}
