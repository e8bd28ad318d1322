//! Limits on waiting. They are generous, because the guest is emulated and its host may be busy.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

/// The limit on one wait.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// The limit on a whole test. A wait runs out first, and so can say what it was waiting for.
pub const DEADLINE: Duration = Duration::from_secs(240);

/// Runs `test` on a thread of its own, so that the deadline holds even if it blocks or spins.
pub fn within(deadline: Duration, test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let name = thread::current().name().unwrap_or("test").to_owned();
    let thread = thread::Builder::new().name(name).spawn(move || {
        let _running = running;
        test();
    });
    let hangs = ended.recv_timeout(deadline) == Err(RecvTimeoutError::Timeout);
    assert!(!hangs, "the test has not ended after {deadline:?}");
    if let Err(panic) = thread.unwrap().join() {
        panic::resume_unwind(panic);
    }
}
