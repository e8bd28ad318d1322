//! Child processes that can neither hang a test nor outlive it.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// The limit on every wait. It is generous, because the guest is emulated and its host may be busy.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A command whose arguments are the words of `args`.
pub fn command(program: impl AsRef<OsStr>, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace());
    command
}

/// A running program, which is killed on drop. Its methods block.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    lines: Receiver<String>,
    stderr: Option<JoinHandle<String>>,
}

/// What a program left behind.
#[derive(Debug)]
pub struct Ended {
    /// How it ended.
    pub status: ExitStatus,
    /// The lines of its standard output that had not been read.
    pub lines: Vec<String>,
    /// All of its standard error.
    pub stderr: String,
}

impl Process {
    /// Starts a program.
    pub fn spawn(mut command: Command) -> Self {
        let name = format!("{command:?}");
        command.stdin(Stdio::null());
        let child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = child.unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let mut stderr = child.stderr.take().unwrap();
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = stdout.split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        let stderr = Some(thread::spawn(move || {
            let mut bytes = Vec::new();
            stderr.read_to_end(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        }));
        Self {
            name,
            child,
            lines,
            stderr,
        }
    }

    /// Runs a program to its end.
    #[track_caller]
    pub fn run(command: Command) -> Ended {
        Self::spawn(command).wait()
    }

    /// Starts a server, whose first line must be `listening on ADDR`.
    #[track_caller]
    pub fn serve(command: Command) -> (Self, SocketAddr) {
        let mut server = Self::spawn(command);
        let line = server.line();
        let addr = line
            .strip_prefix("listening on ")
            .and_then(|addr| addr.parse().ok());
        (
            server,
            addr.unwrap_or_else(|| panic!("a server began with {line:?}")),
        )
    }

    /// The next line of standard output.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let line = self.line_before(Instant::now() + PATIENCE);
        line.unwrap_or_else(|| panic!("{} ended early", self.name))
    }

    /// Reads up to and including the line `wanted`.
    #[track_caller]
    pub fn skip_to(&mut self, wanted: &str) {
        while self.line() != wanted {}
    }

    /// Sends a signal, such as `libc::SIGTERM`.
    #[expect(unsafe_code, reason = "std can send only SIGKILL")]
    pub fn signal(&self, signal: i32) {
        // SAFETY: it touches no memory, and the id is still our child's, which is not yet reaped.
        let sent = unsafe { libc::kill(self.child.id().cast_signed(), signal) };
        assert_eq!(sent, 0, "cannot signal {}", self.name);
    }

    /// Sends SIGTERM, and waits.
    #[track_caller]
    pub fn terminate(self) -> Ended {
        self.signal(libc::SIGTERM);
        self.wait()
    }

    /// Waits for the program to end.
    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let deadline = Instant::now() + PATIENCE;
        let lines = std::iter::from_fn(|| self.line_before(deadline)).collect();
        // Its output has closed, so it is exiting.
        let status = self.child.wait().unwrap();
        let stderr = self.stderr.take().unwrap().join().unwrap();
        Ended {
            status,
            lines,
            stderr,
        }
    }

    #[track_caller]
    fn line_before(&mut self, deadline: Instant) -> Option<String> {
        let left = deadline.checked_duration_since(Instant::now());
        match left.map(|left| self.lines.recv_timeout(left)) {
            Some(Ok(line)) => Some(line),
            Some(Err(RecvTimeoutError::Disconnected)) => None,
            _ => panic!("{} kept us waiting for {PATIENCE:?}", self.name),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let status = self.child.kill().and_then(|()| self.child.wait());
        // The harness shows this only if the test fails.
        if let Some(Ok(stderr)) = self.stderr.take().map(JoinHandle::join) {
            println!("{} ended with {status:?}, and said: {stderr}", self.name);
        }
    }
}

impl Ended {
    /// The lines of a program that must have succeeded.
    #[track_caller]
    pub fn success(self) -> Vec<String> {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        self.lines
    }

    /// The last line of a program that must have succeeded.
    #[track_caller]
    pub fn last_line(self) -> String {
        self.success().pop().expect("it printed nothing")
    }

    /// The standard error of a program that must have exited with status 1.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_eq!(
            self.status.code(),
            Some(1),
            "{}: {}",
            self.status,
            self.stderr
        );
        self.stderr
    }
}
