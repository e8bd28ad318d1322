//! Asking Cargo about the workspace, and for executables.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use cargo_metadata::{Message, Metadata, MetadataCommand, Package};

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
pub struct Workspace(Metadata);

impl Workspace {
    pub fn load() -> Result<Self> {
        Ok(Self(
            MetadataCommand::new()
                .current_dir(root())
                .no_deps()
                .exec()?,
        ))
    }

    /// A Cargo command for the whole workspace, with every feature that needs no system package.
    /// All tests use these same features, so that the dependencies are built once.
    pub fn command(&self, subcommand: &str) -> Command {
        let mut command = command(subcommand);
        command.arg("--workspace");
        for feature in self.features("tokio-rdma") {
            if !matches!(feature, "default" | "rdma-sys") {
                command.arg(format!("--features={feature}"));
            }
        }
        command
    }

    pub fn target_dir(&self) -> &Path {
        self.0.target_directory.as_std_path()
    }

    /// The name and version of each package that goes to the registry.
    pub fn published(&self) -> impl Iterator<Item = (&str, String)> {
        let published = self
            .0
            .packages
            .iter()
            .filter(|package| package.publish.is_none());
        published.map(|package| (package.name.as_str(), package.version.to_string()))
    }

    /// The names of a package's features.
    pub fn features(&self, package: &str) -> impl Iterator<Item = &str> {
        let features = self
            .package(package)
            .into_iter()
            .flat_map(|package| package.features.keys());
        features.map(String::as_str)
    }

    /// The names of a package's integration tests.
    pub fn tests(&self, package: &str) -> impl Iterator<Item = &str> {
        let targets = self
            .package(package)
            .into_iter()
            .flat_map(|package| &package.targets);
        targets
            .filter(|target| target.is_test())
            .map(|target| &*target.name)
    }

    fn package(&self, name: &str) -> Option<&Package> {
        self.0
            .packages
            .iter()
            .find(|package| package.name.as_str() == name)
    }
}

/// An executable that Cargo built.
#[derive(Debug)]
pub struct Artifact {
    /// The name of its target.
    pub name: String,
    /// Whether it is an integration test.
    pub is_suite: bool,
    pub package_dir: PathBuf,
    pub path: PathBuf,
}

/// What makes Cargo print the messages that [`executables`] reads.
pub const JSON_MESSAGES: &str = "--message-format=json-render-diagnostics";

/// Runs a Cargo command that builds, and lists the executables.
pub fn build(command: &mut Command) -> Result<Vec<Artifact>> {
    executables(&process::output(command.arg(JSON_MESSAGES))?)
}

/// The executables that Cargo's JSON messages name.
pub fn executables(messages: &str) -> Result<Vec<Artifact>> {
    let mut artifacts = Vec::new();
    for message in Message::parse_stream(messages.as_bytes()) {
        if let Message::CompilerArtifact(built) = message.context("cannot read Cargo's output")?
            && let Some(path) = built.executable
        {
            artifacts.push(Artifact {
                is_suite: built.target.is_test(),
                name: built.target.name,
                package_dir: built.manifest_path.with_file_name("").into(),
                path: path.into(),
            });
        }
    }
    Ok(artifacts)
}
