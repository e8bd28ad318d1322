//! Running other programs, and scratch space for them.

use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fmt, fs};

use anyhow::{Context, Result};
use tempfile::TempDir;

/// A program ran and failed. Its exit code becomes ours.
#[derive(Debug)]
pub struct Failed {
    pub what: String,
    pub code: u8,
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed with status {}", self.what, self.code)
    }
}

impl std::error::Error for Failed {}

/// Runs `command` to its successful end.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| cannot_start(command))?;
    check(command, status)
}

/// Runs `command` to its successful end, and gives its standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| cannot_start(command))?;
    check(command, output.status)?;
    Ok(String::from_utf8(output.stdout)?)
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

fn check(command: &Command, status: ExitStatus) -> Result<()> {
    if status.success() {
        return Ok(());
    }
    let program = Path::new(command.get_program()).file_name();
    let first = command.get_args().next().unwrap_or_default().display();
    let what = format!("`{} {first}`", program.unwrap_or_default().display());
    let code = status.code().and_then(|code| code.try_into().ok());
    let code = code.unwrap_or(1);
    Err(Failed { what, code }.into())
}

/// `PATH`, with the directories of administrators' tools, which users' paths lack on Debian.
pub fn admin_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default())
}

/// Announces a step.
pub fn heading(text: &str) {
    eprintln!("\n==> {text}");
}

/// A new directory in `parent`, which is made if need be. It is removed on drop.
pub fn scratch_in(parent: &Path) -> Result<TempDir> {
    let scratch =
        fs::create_dir_all(parent).and_then(|()| TempDir::with_prefix_in("xtask-", parent));
    scratch.with_context(|| format!("cannot create a directory in {}", parent.display()))
}
