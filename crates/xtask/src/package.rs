//! Proof that the crates work for someone who has no checkout.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::cargo::{self, Workspace};
use crate::process::{self, Scratch};

pub const HELP: &str = "\
Checks that the published crates work outside the checkout

usage: cargo xtask package [--features] [--crates] [--git]

It uses the files as they are now, committed or not. With no part named, all three run:

  --features  each feature of each crate builds alone. `rdma-sys` needs what `test --layout` installs.
  --crates    from what `cargo package` makes, a new crate runs the quickstart, and `cargo install`
              gives a working `tokio-rdma`. It needs Cargo 1.90.
  --git       the same from a git URL";

const COMMAND_CRATE: &str = "tokio-rdma-cli";
const REQUIRED_FILES: &[&str] = &["LICENSE-APACHE", "LICENSE-MIT", "README.md"];
const QUICKSTART_PRINTS: &str = "prior value: 0\nprior value: 1\nprior value: 2\n3 on soft\n";
/// Where Debian has the one version with which rdma-sys builds.
const LIBCLANG: &str = "/usr/lib/llvm-14/lib";

pub fn main(args: &[String]) -> Result<()> {
    let is_part = |arg: &&String| matches!(arg.as_str(), "--features" | "--crates" | "--git");
    if let Some(unknown) = args.iter().find(|arg| !is_part(arg)) {
        bail!("there is no option {unknown}\n\n{HELP}");
    }
    let wanted = |part: &str| args.is_empty() || args.iter().any(|arg| arg == part);
    let workspace = Workspace::load()?;
    // Under the checkout, Cargo would find our workspace and its settings.
    let outside = Outside(Scratch::new_in(&env::temp_dir())?);
    if wanted("--features") {
        check_features(&workspace)?;
    }
    if wanted("--crates") {
        outside.try_out(&outside.packaged(&workspace)?)?;
    }
    if wanted("--git") {
        outside.try_out(&outside.committed()?)?;
    }
    process::heading("Done");
    Ok(())
}

fn check_features(workspace: &Workspace) -> Result<()> {
    for (name, _) in workspace.published() {
        for feature in [""].into_iter().chain(workspace.features(name)) {
            process::heading(&format!("{name}, with the features [{feature}]"));
            let mut check = cargo::command("check");
            check.args(["--quiet", "--no-default-features", "--package", name]);
            if env::var_os("LIBCLANG_PATH").is_none() {
                check.env("LIBCLANG_PATH", LIBCLANG);
            }
            process::run(check.args(["--features", feature]))?;
        }
    }
    Ok(())
}

/// Where a user gets the crates from.
struct Source {
    name: &'static str,
    /// The value of `tokio-rdma` under `[dependencies]`.
    dependency: String,
    /// What tells `cargo install` where the command is.
    install: Vec<String>,
    /// For every Cargo command.
    config: Vec<String>,
}

/// A directory outside the checkout, with one target directory for all that is built in it.
struct Outside(Scratch);

impl Outside {
    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    fn cargo(&self, subcommand: &str) -> Command {
        let mut command = cargo::command(subcommand);
        command.arg("--quiet").current_dir(self.0.path());
        command.env("CARGO_TARGET_DIR", self.path("target"));
        command.env("CARGO_INCREMENTAL", "0");
        // `cargo install --git` would take the repository's profile, and build everything again.
        command.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        command.env("CARGO_PROFILE_DEV_DEBUG", "false");
        command
    }

    /// Packages the crates, and lets their unpacked contents stand in for the registry.
    fn packaged(&self, workspace: &Workspace) -> Result<Source> {
        process::heading("Packaging");
        let mut package = self.cargo("package");
        // Trying them out builds every one of them.
        package.args(["--allow-dirty", "--no-verify"]);
        package.args(
            workspace
                .published()
                .map(|(name, _)| format!("--package={name}")),
        );
        process::run(package.current_dir(cargo::root()))?;

        let mut source = Source {
            name: "crates",
            dependency: String::new(),
            install: Vec::new(),
            config: Vec::new(),
        };
        for (name, version) in workspace.published() {
            let archive = format!("target/package/{name}-{version}.crate");
            let mut tar = Command::new("tar");
            process::run(tar.args(["-xzf", &archive]).current_dir(self.0.path()))?;
            let unpacked = self.path(format!("{name}-{version}"));
            for file in REQUIRED_FILES {
                // A checkout without symbolic links has only a path in each licence file.
                let text = fs::read_to_string(unpacked.join(file)).unwrap_or_default();
                ensure!(text.lines().count() > 1, "the package {name} has no {file}");
            }
            if name == COMMAND_CRATE {
                source.install = vec![format!("--path={}", unpacked.display())];
            } else {
                let patch = format!("--config=patch.crates-io.{name}.path={unpacked:?}");
                source.config.push(patch);
            }
            if name == "tokio-rdma" {
                source.dependency = format!("\"={version}\"");
            }
        }
        Ok(source)
    }

    /// Commits the files of the checkout to a new repository.
    fn committed(&self) -> Result<Source> {
        let repository = self.path("tokio-rdma.git");
        let git = |args: &str| {
            let mut git = Command::new("git");
            git.env("GIT_CONFIG_GLOBAL", "/dev/null");
            git.env("GIT_DIR", &repository).env("GIT_WORK_TREE", ".");
            git.env_remove("GIT_INDEX_FILE").current_dir(cargo::root());
            process::run(git.args(args.split(' ')))
        };
        git("init --quiet --initial-branch=main")?;
        git("add --all")?;
        git("-c user.name=xtask -c user.email=xtask@localhost commit --quiet --message=Snapshot")?;
        let url = format!("file://{}", repository.display());
        Ok(Source {
            name: "git",
            dependency: format!("{{ git = {url:?} }}"),
            install: vec![format!("--git={url}"), COMMAND_CRATE.into()],
            config: Vec::new(),
        })
    }

    fn try_out(&self, source: &Source) -> Result<()> {
        process::heading(&format!(
            "From {}: the quickstart, in a new crate",
            source.name
        ));
        let user = self.path(format!("user-of-{}", source.name));
        fs::create_dir_all(user.join("src"))?;
        let quickstart = cargo::root().join("examples/quickstart.rs");
        fs::copy(quickstart, user.join("src/main.rs"))?;
        let manifest = format!(
            "package = {{ name = \"user-of-{}\", edition = \"2024\" }}\n\
             [dependencies]\n\
             tokio = {{ version = \"1\", features = [\"macros\", \"rt-multi-thread\"] }}\n\
             tokio-rdma = {}\n",
            source.name, source.dependency
        );
        fs::write(user.join("Cargo.toml"), manifest)?;
        let mut run = self.cargo("run");
        run.args(&source.config).current_dir(&user);
        let printed = process::output(run.env("TOKIO_RDMA_FABRIC", "soft"))?;
        ensure!(
            printed == QUICKSTART_PRINTS,
            "the quickstart printed {printed:?}"
        );

        process::heading(&format!("From {}: cargo install", source.name));
        let mut install = self.cargo("install");
        install.args(["--debug", "--root"]).arg(&user);
        process::run(install.args(&source.config).args(&source.install))?;
        try_command(&user.join("bin/tokio-rdma"))
    }
}

fn try_command(program: &Path) -> Result<()> {
    let command = |args: &str| {
        let mut command = Command::new(program);
        command
            .args(args.split(' '))
            .env("TOKIO_RDMA_FABRIC", "soft");
        command
    };
    process::run(&mut command("doctor"))?;
    let mut serve = command("serve --listen 127.0.0.1:0 --counter orders=41 --lock job");
    let mut server = serve.stdout(Stdio::piped()).spawn()?;
    let talked = (|| {
        let mut line = String::new();
        BufReader::new(server.stdout.as_mut().context("no pipe")?).read_line(&mut line)?;
        let addr = line.trim().strip_prefix("listening on ");
        let addr = addr.with_context(|| format!("`serve` printed {line:?}"))?;
        for (args, due) in [
            (format!("add {addr} orders"), "41\n"),
            (format!("get {addr} orders"), "42\n"),
            (format!("lock {addr} job -- echo held"), "held\n"),
        ] {
            let printed = process::output(&mut command(&args))?;
            ensure!(printed == due, "`{args}` printed {printed:?}, not {due:?}");
        }
        Ok(())
    })();
    server.kill()?;
    server.wait()?;
    talked
}
