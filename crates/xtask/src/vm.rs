//! A throw-away Linux guest that has the kernel's Soft-RoCE devices.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, anyhow, ensure};

use crate::debian;
use crate::process::{self, Failed, Scratch};

pub const HELP: &str = "\
Runs a command in a guest that has Soft-RoCE devices

usage: cargo xtask vm -- COMMAND [ARG...]

The guest needs neither KVM nor privileges. It sees this machine's files at the same paths, and
keeps its writes in memory. It has no network card, so nothing that it sends can leave it:

  rxe0 on veth0 = 192.0.2.1, 2001:db8::1      rxe1 on veth1 = 192.0.2.2, 2001:db8::2

IPv4 traffic between the two addresses crosses the veth pair, where netem and tcpdump see it.
Variables named RUST_*, CARGO_*, TOKIO_*, RDMA*, RXE_* and NEXTEST_* are passed in. Settings:

  RXE_CPUS     processors (2)
  RXE_MEM      memory (3G)
  RXE_TIMEOUT  seconds until the guest is stopped, with exit status 125 (600)
  RXE_OUT      a directory that the guest shares for writing
  RXE_CLOCK    `instructions`: one processor, whose clock advances 1 ns per instruction, so that
               timings repeat whatever the host's load
  RXE_KERNEL   the Debian meta-package of the kernel (Linux 6.12)
  RXE_CACHE    where the kernel is kept (~/.cache/tokio-rdma)";

/// What the host needs to start the guest, and what the guest uses of the host's files.
const PACKAGES: &[&str] = &[
    "qemu-system-x86",
    "cpio",
    "kmod",
    "xz-utils",
    "iproute2",
    "ibverbs-providers",
    // This brings librdmacm, whose own package differs between releases.
    "rdmacm-utils",
];
/// Linux 6.12 on Debian 12, and on Debian 13.
const KERNELS: &str = "linux-image-6.12-amd64 linux-image-amd64";
const KERNEL_OPTIONS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests tsc=reliable";
const PASSED_PREFIXES: &[&str] = &["RUST_", "CARGO_", "TOKIO_", "RDMA", "RXE_", "NEXTEST_"];

const IMAGE_SCRIPT: &str = include_str!("../guest/image.sh");
const INIT_SCRIPT: &str = include_str!("../guest/init.sh");
const BOOT_SCRIPT: &str = include_str!("../guest/boot.sh");

pub fn main(args: &[String]) -> Result<()> {
    let args = args.strip_prefix(&["--".to_owned()]).unwrap_or(args);
    let (program, args) = args.split_first().context(HELP)?;
    Guest::from_env()?.run(Command::new(program).args(args))
}

/// How to boot the guest.
#[derive(Debug)]
pub struct Guest {
    pub timeout_seconds: u64,
    pub instruction_clock: bool,
    /// A directory that the guest shares for writing.
    pub out: Option<PathBuf>,
}

impl Guest {
    pub fn from_env() -> Result<Self> {
        let clock = setting("RXE_CLOCK", "");
        ensure!(
            matches!(&*clock, "" | "instructions"),
            "RXE_CLOCK is `{clock}`: set it to `instructions`, or leave it unset"
        );
        let timeout = setting("RXE_TIMEOUT", "600").parse();
        Ok(Self {
            timeout_seconds: timeout.context("RXE_TIMEOUT is not a number of seconds")?,
            instruction_clock: !clock.is_empty(),
            out: env::var_os("RXE_OUT").map(PathBuf::from),
        })
    }

    /// Boots, runs `command` with its arguments, directory and variables, and powers off.
    /// Both its output streams go to standard output.
    pub fn run(&self, command: &Command) -> Result<()> {
        let image = image()?;
        let job = Scratch::new_in(&env::temp_dir())?;
        let job = job.path();
        let out = self.out.as_deref().map(fs::canonicalize).transpose();
        let out = out.context("the directory that RXE_OUT names must exist")?;
        fs::write(job.join("boot"), BOOT_SCRIPT)?;
        fs::write(job.join("command"), script(command, out.as_deref())?)?;

        let mut qemu = self.qemu(&image, job);
        if let Some(out) = &out {
            qemu.args(share("out", out, ""));
        }
        // QEMU reopens its standard output, which would truncate a log file. A pipe is safe.
        let qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let mut qemu = qemu.context("cannot start QEMU")?;
        io::copy(
            &mut qemu.stdout.take().context("no pipe")?,
            &mut io::stdout(),
        )?;
        let timed_out = qemu.wait()?.code() == Some(124);

        let status = fs::read_to_string(job.join("status")).unwrap_or_default();
        let (what, code) = match status.trim().parse() {
            Ok(0) => return Ok(()),
            Ok(code) => ("the command in the guest".into(), code),
            Err(_) if timed_out => {
                let limit = self.timeout_seconds;
                (
                    format!("the guest, stopped after {limit} s (RXE_TIMEOUT),"),
                    125,
                )
            }
            Err(_) => ("the guest".into(), 125),
        };
        if code == 125 {
            let console = fs::read(job.join("console")).unwrap_or_default();
            let tail = &console[console.len().saturating_sub(4000)..];
            eprintln!("The guest's console:\n{}", String::from_utf8_lossy(tail));
        }
        Err(Failed { what, code }.into())
    }

    fn qemu(&self, image: &Path, job: &Path) -> Command {
        // The guest ends when this process does, however that happens.
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "TERM", "timeout", "--foreground"])
            .arg(self.timeout_seconds.to_string())
            .args("qemu-system-x86_64 -nodefaults -nic none -display none -no-reboot".split(' '))
            .args(["-cpu", "max", "-m", &setting("RXE_MEM", "3G")]);
        if self.instruction_clock {
            qemu.args("-accel tcg,thread=single -smp 1 -icount shift=0,sleep=off".split(' '));
        } else {
            qemu.args(["-accel", "tcg", "-smp", &setting("RXE_CPUS", "2")]);
        }
        qemu.current_dir(job)
            .args([OsStr::new("-kernel"), image.join("vmlinuz").as_ref()])
            .args([OsStr::new("-initrd"), image.join("initrd").as_ref()])
            .args(["-append", KERNEL_OPTIONS, "-serial", "file:console"])
            .args(["-device", "virtio-serial-pci"])
            .args(["-chardev", "file,id=out,path=/dev/stdout"])
            .args(["-device", "virtserialport,chardev=out"])
            .args(share(
                "host",
                Path::new("/"),
                ",readonly=on,multidevs=remap",
            ))
            .args(share("job", job, ""));
        qemu
    }
}

fn setting(name: &str, default: &str) -> String {
    let value = env::var(name).ok().filter(|value| !value.is_empty());
    value.unwrap_or_else(|| default.into())
}

fn share(tag: &str, path: &Path, options: &str) -> [String; 2] {
    let path = path.to_string_lossy().replace(',', ",,");
    let share = format!("local,path={path},mount_tag={tag},security_model=none{options}");
    ["-virtfs".into(), share]
}

/// The shell script that runs `command` in the guest.
fn script(command: &Command, out: Option<&Path>) -> Result<String> {
    let passed = |name: &OsString| {
        let name = name.to_string_lossy();
        name == "HOME" || PASSED_PREFIXES.iter().any(|p| name.starts_with(p))
    };
    let given = command.get_envs();
    let variables = env::vars_os()
        .filter(|(name, _)| passed(name))
        .chain(given.filter_map(|(name, value)| Some((name.into(), value?.into()))))
        .chain([("PATH".into(), process::admin_path().into())])
        .chain([("RXE_GUEST".into(), "1".into())]);

    let mut script = String::from("set -e\n");
    if let Some(out) = out {
        let out = quote(out)?;
        writeln!(
            script,
            "mount -t 9p -o trans=virtio,version=9p2000.L out {out}"
        )?;
    }
    let dir = env::current_dir()?.join(command.get_current_dir().unwrap_or(Path::new("")));
    write!(script, "cd {}\nexec env", quote(dir)?)?;
    for (mut assignment, value) in variables {
        assignment.extend([OsStr::new("="), &value]);
        write!(script, " {}", quote(assignment)?)?;
    }
    // `env` would take a program with `=` in its path for one more variable.
    write!(
        script,
        r#" sh -c 'exec "$@"' guest {}"#,
        quote(command.get_program())?
    )?;
    for arg in command.get_args() {
        write!(script, " {}", quote(arg)?)?;
    }
    Ok(script)
}

fn quote(word: impl AsRef<OsStr>) -> Result<String> {
    let word = word.as_ref();
    let word = word
        .to_str()
        .ok_or_else(|| anyhow!("{word:?} is not UTF-8"))?;
    Ok(format!("'{}'", word.replace('\'', r"'\''")))
}

/// The directory that holds the kernel and its initrd, made on first use.
fn image() -> Result<PathBuf> {
    ensure!(
        cfg!(all(target_os = "linux", target_arch = "x86_64")),
        "the guest runs this machine's own programs, so it needs x86-64 Linux. Plain `cargo test` \
         works anywhere, on the software device"
    );
    debian::install(PACKAGES)?;
    let cache = env::var_os("RXE_CACHE").map(PathBuf::from).or_else(|| {
        let caches = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
        let caches = caches.or_else(|| Some(env::home_dir()?.join(".cache")));
        Some(caches?.join("tokio-rdma"))
    });
    let cache = cache.context("there is no home directory: set RXE_CACHE")?;
    let kernels = setting("RXE_KERNEL", KERNELS);
    let mut recipe = DefaultHasher::new();
    (IMAGE_SCRIPT, INIT_SCRIPT, &kernels).hash(&mut recipe);
    let image = std::path::absolute(cache.join(format!("guest-{:016x}", recipe.finish())))?;
    if image.exists() {
        return Ok(image);
    }

    process::heading("Preparing the guest's kernel");
    let make = || {
        let scratch = Scratch::new_in(&cache)?;
        let mut bash = Command::new("bash");
        bash.args(["-c", IMAGE_SCRIPT, "image.sh", INIT_SCRIPT])
            .args(kernels.split(' '))
            .env("PATH", process::admin_path())
            .env("LC_ALL", "C")
            .current_dir(scratch.path())
            .stdout(io::stderr());
        process::run(&mut bash).map(|()| scratch)
    };
    // Package lists that are stale name a kernel that is no longer on the mirror.
    let scratch = make().or_else(|_| debian::update().and_then(|()| make()));
    let scratch = scratch.context("cannot make the guest from Debian's kernel package")?;
    // The image appears whole or not at all. If another run got there first, its copy is as good.
    let renamed = fs::rename(scratch.path(), &image);
    if !image.exists() {
        renamed.with_context(|| format!("cannot create {}", image.display()))?;
    }
    Ok(image)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_keeps_arguments_and_variables_intact() {
        let awkward = "it's $HOME, \"*\" `id` \\ \n";
        let mut command = Command::new("sh");
        command.args(["-c", r#"printf '%s|' "$1" "$GIVEN" "$PWD""#, "sh", awkward]);
        command.env("GIVEN", awkward).current_dir("/");
        let script = script(&command, None).unwrap();
        let output = process::output(Command::new("sh").args(["-c", &script])).unwrap();
        assert_eq!(output, format!("{awkward}|{awkward}|/|"));
    }
}
