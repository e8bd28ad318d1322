//! The project's test command.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::cargo::{self, Artifact, Workspace};
use crate::process::{self, Scratch};
use crate::vm::Guest;
use crate::{debian, suite};

pub const HELP: &str = "\
Runs every test: on the software device, then on a card or on Soft-RoCE in a guest

usage: cargo xtask test [--host] [--layout] [--device] [--suite NAME]... [FILTER]... [-- TEST_ARG...]

Installs the Debian packages that are missing. With no part named, all three run:

  --host        the workspace's tests and doctests, on the software device
  --layout      the FFI layouts against those of rdma-sys, which needs libclang 14
  --device      the suites that take TOKIO_RDMA_FABRIC=verbs: on a card if there is one, else in
                the guest. The suite `guest` changes the network, so it always runs in the guest.
  --suite NAME  only this device suite, such as `api`, `conformance`, `programs` or `guest`
  FILTER        only the tests whose names contain this

For example: cargo xtask test --suite api fetch_add -- --nocapture";

/// The packages whose integration tests take `TOKIO_RDMA_FABRIC`, and so run on verbs too.
const DEVICE_PACKAGES: &[&str] = &["interop", "tokio-rdma", "tokio-rdma-cli"];
/// How the names start of those that have a fabric of their own.
const SIMULATED_SUITES: &str = "simulated";
/// The suite that needs the guest's network and root, and the feature that builds it.
const GUEST_SUITE: &str = "guest";
const GUEST_FEATURE: &str = "interop/guest";
/// The other suite that runs the examples.
const EXAMPLES_SUITE: &str = "programs";
/// For the C peers, and the programs of rdma-core that we talk to.
const GUEST_SUITE_PACKAGES: &[&str] = &["gcc", "libc6-dev", "librdmacm-dev", "rdmacm-utils"];

#[derive(Debug, Default)]
struct Options {
    host: bool,
    layout: bool,
    device: bool,
    suites: Vec<String>,
    test_args: Vec<String>,
}

impl Options {
    fn parse(args: &[String]) -> Result<Self> {
        let mut options = Self::default();
        let mut args = args.iter().cloned();
        while let Some(arg) = args.next() {
            match &*arg {
                "--host" => options.host = true,
                "--layout" => options.layout = true,
                "--device" => options.device = true,
                "--suite" => options
                    .suites
                    .push(args.next().context("--suite needs a name")?),
                "--" => options.test_args.extend(&mut args),
                _ if arg.starts_with('-') => bail!("there is no option {arg}\n\n{HELP}"),
                _ => options.test_args.push(arg),
            }
        }
        options.device |= !options.suites.is_empty();
        if !(options.host || options.layout || options.device) {
            ensure!(
                options.test_args.is_empty(),
                "say where to look for `{}`: add --host, --device or --suite NAME",
                options.test_args.join(" ")
            );
            (options.host, options.layout, options.device) = (true, true, true);
        }
        Ok(options)
    }
}

pub fn main(args: &[String]) -> Result<()> {
    let options = Options::parse(args)?;
    let workspace = Workspace::load()?;
    let mut summary = Vec::new();
    if options.host {
        summary.push(host_tests(&workspace, &options)?);
    }
    if options.layout {
        summary.push(layout_tests()?);
    }
    if options.device {
        summary.extend(device_tests(&workspace, &options)?);
    }
    process::heading(&format!("Done\n{}", summary.join("\n")));
    Ok(())
}

/// A Cargo command for the whole workspace, with every feature that needs no system package.
/// Each part uses these same features, so that the dependencies are built once.
pub fn cargo_workspace(subcommand: &str, workspace: &Workspace) -> Command {
    let mut command = cargo::command(subcommand);
    command.arg("--workspace");
    for feature in workspace.features("tokio-rdma") {
        if !matches!(feature, "default" | "rdma-sys") {
            command.arg(format!("--features=tokio-rdma/{feature}"));
        }
    }
    command
}

fn host_tests(workspace: &Workspace, options: &Options) -> Result<String> {
    process::heading("Host tests, on the software device");
    let mut test = cargo_workspace("test", workspace);
    test.args(["--no-fail-fast", "--"]).args(&options.test_args);
    // `cargo test` builds the examples there before it runs anything.
    let examples = env::current_exe()?.with_file_name("examples");
    test.env("TOKIO_RDMA_EXAMPLES", examples);
    let passed = suite::count_passed(test.env_remove("TOKIO_RDMA_FABRIC")).context("host tests")?;
    ensure!(passed > 0, "no host test ran");
    Ok(format!("passed: {passed} host tests"))
}

fn layout_tests() -> Result<String> {
    process::heading("FFI layouts, against rdma-sys");
    debian::install(&["pkg-config", "libibverbs-dev", "librdmacm-dev"])?;
    // The bindgen that rdma-sys uses panics with later versions of libclang.
    let libclang = match env::var_os("LIBCLANG_PATH") {
        Some(path) => path,
        None if debian::offers("libclang-14-dev")? => {
            debian::install(&["libclang-14-dev"])?;
            "/usr/lib/llvm-14/lib".into()
        }
        None => {
            let why = "rdma-sys builds only with libclang 14, which this system does not package. \
                       Set LIBCLANG_PATH to a copy, or use Debian 12";
            ensure!(env::var_os("CI").is_none(), why);
            return Ok(format!("NOT RUN: the layout tests. {why}."));
        }
    };
    let mut test = cargo::command("test");
    test.args([
        "--package=tokio-rdma-verbs",
        "--features=rdma-sys",
        "--lib",
        "layout",
    ]);
    let passed =
        suite::count_passed(test.env("LIBCLANG_PATH", libclang)).context("layout tests")?;
    ensure!(passed > 0, "no layout test ran");
    Ok(format!("passed: {passed} layout tests"))
}

fn device_tests(workspace: &Workspace, options: &Options) -> Result<Vec<String>> {
    process::heading("Building the device tests");
    let packages = DEVICE_PACKAGES.iter();
    let mut names: Vec<&str> = packages.flat_map(|name| workspace.tests(name)).collect();
    names.retain(|name| !name.starts_with(SIMULATED_SUITES));
    if let Some(unknown) = options.suites.iter().find(|s| !names.contains(&s.as_str())) {
        bail!("there is no suite `{unknown}`, only {}", names.join(", "));
    }
    names.retain(|&name| options.suites.is_empty() || options.suites.iter().any(|s| s == name));
    let with_guest_suite = names.contains(&GUEST_SUITE);
    names.retain(|&name| name != GUEST_SUITE);

    let stage = Stage::new(workspace)?;
    let mut portable = Vec::new();
    if !names.is_empty() {
        let mut build = cargo_workspace("build", workspace);
        build.args(names.contains(&EXAMPLES_SUITE).then_some("--examples"));
        portable = stage.add(build.args(names.iter().map(|name| format!("--test={name}"))))?;
    }
    let mut in_guest = Vec::new();
    if with_guest_suite {
        debian::install(GUEST_SUITE_PACKAGES)?;
        let mut build = cargo_workspace("build", workspace);
        build.args([
            "--examples",
            "--bin=tokio-rdma",
            "--features",
            GUEST_FEATURE,
            "--test",
            GUEST_SUITE,
        ]);
        in_guest = stage.add(&mut build)?;
    }

    let mut summary = Vec::new();
    let passed = |suites: &[Artifact], place: &str| {
        let names: Vec<&str> = suites.iter().map(|suite| &*suite.name).collect();
        format!("passed: {} on {place}", names.join(", "))
    };
    match card().filter(|_| !portable.is_empty()) {
        Some(card) => {
            process::heading(&format!("Device tests, on {card}"));
            debian::install(&["ibverbs-providers", "rdmacm-utils"])?;
            process::run(&mut stage.runner(&portable, options))?;
            summary.push(passed(&portable, &card));
        }
        None => in_guest = portable.into_iter().chain(in_guest).collect(),
    }
    if !in_guest.is_empty() {
        process::heading("Device tests, on Soft-RoCE in a guest");
        let mut guest = Guest::from_env()?;
        if env::var_os("RXE_TIMEOUT").is_none() {
            guest.timeout_seconds = 1800;
        }
        guest.run(&stage.runner(&in_guest, options))?;
        summary.push(passed(&in_guest, "Soft-RoCE in a guest"));
    }
    Ok(summary)
}

/// An InfiniBand or RoCE device of this host that has an active port.
pub fn card() -> Option<String> {
    let says =
        |file: PathBuf, word| fs::read_to_string(file).is_ok_and(|s| s.trim().ends_with(word));
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let card = entries(Path::new("/sys/class/infiniband")).find(|device| {
        let mut ports = entries(&device.path().join("ports"));
        says(device.path().join("node_type"), ": CA")
            && ports.any(|port| says(port.path().join("state"), ": ACTIVE"))
    });
    // A container can see the host's cards in /sys without being given their device nodes.
    let usable = Path::new("/dev/infiniband/rdma_cm").exists();
    Some(
        card.filter(|_| usable)?
            .file_name()
            .to_string_lossy()
            .into_owned(),
    )
}

/// Links to the executables of one run, which a build in the meantime cannot replace.
#[derive(Debug)]
struct Stage(Scratch);

impl Stage {
    fn new(workspace: &Workspace) -> Result<Self> {
        let stage = Self(Scratch::new_in(&workspace.target_dir().join("tmp"))?);
        stage.link(&env::current_exe()?, "xtask")?;
        Ok(stage)
    }

    /// Runs a build, keeps its programs and tests, and lists the tests.
    fn add(&self, build: &mut Command) -> Result<Vec<Artifact>> {
        let mut artifacts = cargo::build(build)?;
        artifacts.retain(|artifact| matches!(&*artifact.kind, "bin" | "example" | "test"));
        for artifact in &mut artifacts {
            artifact.path = self.link(
                &artifact.path,
                &format!("{}s/{}", artifact.kind, artifact.name),
            )?;
        }
        artifacts.retain(|artifact| artifact.kind == "test");
        artifacts.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(artifacts)
    }

    fn link(&self, executable: &Path, name: &str) -> Result<PathBuf> {
        let link = self.0.path().join(name);
        if link.exists() {
            let is_test = name.starts_with("tests/");
            ensure!(!is_test, "two packages both build {name}: rename one");
            return Ok(link);
        }
        fs::create_dir_all(link.with_file_name(""))?;
        fs::hard_link(executable, &link)
            .or_else(|_| fs::copy(executable, &link).map(drop))
            .with_context(|| format!("cannot copy {}", executable.display()))?;
        Ok(link)
    }

    /// The command that runs `suites` on verbs.
    fn runner(&self, suites: &[Artifact], options: &Options) -> Command {
        let mut command = Command::new(self.0.path().join("xtask"));
        command
            .arg("run-suites")
            .args(
                suites
                    .iter()
                    .flat_map(|suite| [&suite.package_dir, &suite.path]),
            )
            .arg("--")
            .args(&options.test_args)
            .env("TOKIO_RDMA_FABRIC", "verbs")
            .env("TOKIO_RDMA_COMMAND", self.0.path().join("bins/tokio-rdma"))
            .env("TOKIO_RDMA_EXAMPLES", self.0.path().join("examples"));
        command
    }
}
