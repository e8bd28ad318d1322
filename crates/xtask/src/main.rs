//! Development commands, run as `cargo xtask COMMAND`.

mod api;
mod bindings;
mod cargo;
mod compare;
mod debian;
mod instructions;
mod loom;
mod package;
mod process;
mod soak;
mod suite;
mod test;
mod valgrind;
mod vm;

use std::env;
use std::process::ExitCode;

use anyhow::Result;

/// A command's name, its help text, and the function that takes its arguments.
type Task = (&'static str, &'static str, fn(&[String]) -> Result<()>);

const TASKS: &[Task] = &[
    ("test", test::HELP, test::main),
    ("vm", vm::HELP, vm::main),
    ("loom", loom::HELP, loom::main),
    ("valgrind", valgrind::HELP, valgrind::main),
    ("soak", soak::HELP, soak::main),
    ("run-suites", suite::HELP, suite::main),
    ("bindings", bindings::HELP, bindings::main),
    ("api", api::HELP, api::main),
    ("package", package::HELP, package::main),
    ("bench", compare::bench::HELP, compare::bench::main),
    ("compare", compare::HELP, compare::main),
    ("interop", compare::interop::HELP, compare::interop::main),
    ("instructions", instructions::HELP, instructions::main),
];

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let name = args.first().map_or("", String::as_str);
    let Some((_, help, run)) = TASKS.iter().find(|task| task.0 == name) else {
        eprintln!("usage: cargo xtask COMMAND [--help]\n");
        for (name, help, _) in TASKS {
            eprintln!("  {name:14}{}", help.lines().next().unwrap_or_default());
        }
        let asked = matches!(name, "help" | "--help" | "-h");
        return ExitCode::from(if asked { 0 } else { 2 });
    };
    if matches!(args.get(1).map(String::as_str), Some("--help" | "-h")) {
        println!("{help}");
        return ExitCode::SUCCESS;
    }
    let Err(error) = run(&args[1..]) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("xtask: {error:#}");
    let failed = error.downcast_ref::<process::Failed>();
    ExitCode::from(failed.map_or(1, |failed| failed.code))
}
