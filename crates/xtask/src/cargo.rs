//! Asking Cargo about the workspace, and for executables.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process;

/// The root of the workspace.
pub fn root() -> &'static Path {
    let manifest_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    manifest_dir.ancestors().nth(2).unwrap_or(manifest_dir)
}

/// `cargo SUBCOMMAND`, in the root of the workspace.
pub fn command(subcommand: &str) -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.arg(subcommand).current_dir(root());
    // `cargo run` describes this package in the environment. Build scripts that watch those
    // variables would be rerun, and their dependents rebuilt, whenever Cargo is next run by hand.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
}

/// What `cargo metadata` says of the workspace's own packages.
#[derive(Debug)]
pub struct Workspace(Value);

impl Workspace {
    pub fn load() -> Result<Self> {
        let json = process::output(command("metadata").args(["--no-deps", "--format-version=1"]))?;
        Ok(Self(serde_json::from_str(&json)?))
    }

    pub fn target_dir(&self) -> &Path {
        Path::new(text(&self.0["target_directory"]))
    }

    /// The name and version of each package that goes to the registry.
    pub fn published(&self) -> impl Iterator<Item = (&str, &str)> {
        items(&self.0["packages"])
            .filter(|package| package["publish"].is_null())
            .map(|package| (text(&package["name"]), text(&package["version"])))
    }

    /// The names of a package's features.
    pub fn features(&self, package: &str) -> impl Iterator<Item = &str> {
        let features = self.package(package)["features"].as_object();
        features.into_iter().flatten().map(|(name, _)| &**name)
    }

    /// The names of a package's integration tests.
    pub fn tests(&self, package: &str) -> impl Iterator<Item = &str> {
        items(&self.package(package)["targets"])
            .filter(|target| target["kind"][0] == "test")
            .map(|target| text(&target["name"]))
    }

    fn package(&self, name: &str) -> &Value {
        let found = items(&self.0["packages"]).find(|package| package["name"] == name);
        found.unwrap_or(&Value::Null)
    }
}

/// An executable that Cargo built.
#[derive(Debug)]
pub struct Artifact {
    /// The name of its target.
    pub name: String,
    /// `bin`, `example`, `test` or `bench`.
    pub kind: String,
    pub package_dir: PathBuf,
    pub path: PathBuf,
}

/// Runs a Cargo command that builds, and lists the executables.
pub fn build(command: &mut Command) -> Result<Vec<Artifact>> {
    executables(&process::output(
        command.arg("--message-format=json-render-diagnostics"),
    )?)
}

/// The executables that Cargo's JSON messages name.
pub fn executables(messages: &str) -> Result<Vec<Artifact>> {
    let mut artifacts = Vec::new();
    for line in messages.lines() {
        let message: Value = serde_json::from_str(line).context("Cargo's output is not JSON")?;
        if let Some(path) = message["executable"].as_str() {
            artifacts.push(Artifact {
                name: text(&message["target"]["name"]).into(),
                kind: text(&message["target"]["kind"][0]).into(),
                package_dir: Path::new(text(&message["manifest_path"])).with_file_name(""),
                path: path.into(),
            });
        }
    }
    Ok(artifacts)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
