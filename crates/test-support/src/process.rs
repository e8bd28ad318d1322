//! Child processes that can neither hang a test nor outlive it.

use std::env;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::PATIENCE;

/// A command whose arguments are the words of `args`.
pub fn command(program: impl AsRef<OsStr>, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace());
    command
}

/// The command that runs the calling test again, alone in a new process, or `None` in that process.
/// The words of `wrapper`, if any, are a program that starts it.
pub fn rerun(wrapper: &[&str]) -> Option<Command> {
    const MARK: &str = "TOKIO_RDMA_TEST_CHILD";
    if env::var_os(MARK).is_some() {
        return None;
    }
    let this_program = env::current_exe().unwrap();
    let mut words = wrapper
        .iter()
        .map(OsStr::new)
        .chain([this_program.as_os_str()]);
    let mut command = Command::new(words.next().unwrap());
    let thread = thread::current();
    let test = thread.name().expect("the harness names a test's thread");
    command.args(words).args(["--exact", test, "--nocapture"]);
    command.env(MARK, "1");
    Some(command)
}

/// Makes a server that [`Process::try_serve`] started end with its parent, even one that is killed.
pub fn exit_with_parent() {
    thread::spawn(|| {
        // Whether it ends or fails, the pipe from the parent is gone.
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(0);
    });
}

fn listening_on(line: &str) -> Option<SocketAddr> {
    line.strip_prefix("listening on ")?.parse().ok()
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
    #[track_caller]
    pub fn spawn(command: Command) -> Self {
        Self::start(command, Stdio::null()).unwrap()
    }

    fn start(mut command: Command, stdin: Stdio) -> io::Result<Self> {
        let name = format!("{command:?}");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = command.stdin(stdin).spawn();
        let mut child =
            child.map_err(|error| io::Error::other(format!("cannot start {name}: {error}")))?;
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
        Ok(Self {
            name,
            child,
            lines,
            stderr,
        })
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
        let addr = listening_on(&line).unwrap_or_else(|| panic!("a server began with {line:?}"));
        (server, addr)
    }

    /// Starts a server, and reads up to its line `listening on ADDR`. Each line may take `patience`.
    pub fn try_serve(command: Command, patience: Duration) -> io::Result<(Self, SocketAddr)> {
        let server = Self::start(command, Stdio::piped())?;
        let mut lines = std::iter::from_fn(|| server.lines.recv_timeout(patience).ok());
        match lines.find_map(|line| listening_on(&line)) {
            Some(addr) => Ok((server, addr)),
            None => Err(io::Error::other(format!("{} did not listen", server.name))),
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Whether the program is still running.
    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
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
    #[cfg(unix)]
    #[expect(unsafe_code, reason = "std can send only SIGKILL")]
    pub fn signal(&self, signal: i32) {
        // SAFETY: it touches no memory.
        let sent = unsafe { libc::kill(self.child.id().cast_signed(), signal) };
        assert_eq!(sent, 0, "cannot signal {}", self.name);
    }

    /// Sends SIGTERM, and waits.
    #[cfg(unix)]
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
        // In a test, the harness shows this only if the test fails.
        if let Some(Ok(stderr)) = self.stderr.take().map(JoinHandle::join)
            && !stderr.is_empty()
        {
            eprintln!("{} ended with {status:?}, and said: {stderr}", self.name);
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

    /// Checks that the test which [`rerun`] started has run, and has passed.
    #[track_caller]
    pub fn assert_test_passed(self) {
        let passed = self.lines.iter().any(|line| line.contains("ok. 1 passed"));
        assert!(passed, "{}\n{}", self.lines.join("\n"), self.stderr);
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
