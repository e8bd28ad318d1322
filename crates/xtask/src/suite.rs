//! Running test binaries so that none can pass by running nothing.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};

use crate::process;

pub const HELP: &str = "\
Runs test binaries that are already built; `test` uses it, in the guest too

usage: cargo xtask run-suites [PACKAGE_DIR BINARY]... -- [TEST_ARG...]

Fails if a binary runs no test or, given test arguments, if all of them together run none.";

pub fn main(args: &[String]) -> Result<()> {
    let split = args.iter().position(|arg| arg == "--").context(HELP)?;
    let ((suites, []), test_args) = (args[..split].as_chunks(), &args[split + 1..]) else {
        bail!(HELP);
    };
    let mut total = 0;
    let mut problems = Vec::new();
    for [package_dir, binary] in suites {
        let name = Path::new(binary).file_name().unwrap_or_default().display();
        process::heading(&format!("Suite {name}"));
        let mut command = Command::new(binary);
        command.args(test_args).current_dir(package_dir);
        match count_passed(command.env("CARGO_MANIFEST_DIR", package_dir)) {
            Ok(0) if test_args.is_empty() => problems.push(format!("suite {name} ran no test")),
            Ok(passed) => total += passed,
            Err(error) => problems.push(format!("suite {name}: {error:#}")),
        }
    }
    ensure!(problems.is_empty(), problems.join("; "));
    ensure!(total > 0, "no test matches `{}`", test_args.join(" "));
    Ok(())
}

/// Runs a command that prints libtest's reports, and adds up the tests that they say passed.
pub fn count_passed(command: &mut Command) -> Result<usize> {
    let mut child = command
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start")?;
    let mut passed = 0;
    for line in BufReader::new(child.stdout.take().context("no pipe")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(&line);
        println!("{line}");
        passed += passed_in(&line).unwrap_or(0);
    }
    let status = child.wait()?;
    ensure!(status.success(), "tests failed ({status})");
    Ok(passed)
}

fn passed_in(line: &str) -> Option<usize> {
    let (before, _) = line.strip_prefix("test result: ")?.split_once(" passed;")?;
    before.rsplit(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_count_from_the_summary_line_alone() {
        assert_eq!(passed_in("test result: ok. 12 passed; 0 failed"), Some(12));
        assert_eq!(passed_in("test cm::all_3 passed; ... ok"), None);
    }

    #[test]
    fn a_suite_that_runs_nothing_or_fails_is_an_error() {
        let run = |args: &str| {
            let args: Vec<String> = args.split(' ').map(String::from).collect();
            main(&args).unwrap_err().to_string()
        };
        assert_eq!(run(". true --"), "suite true ran no test");
        assert_eq!(run(". true -- typo"), "no test matches `typo`");
        assert!(run(". false --").starts_with("suite false: tests failed"));
    }
}
