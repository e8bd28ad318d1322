//! Which runtime a new connection belongs to.

use tokio::runtime::{Handle, Id};

use crate::base::error::{Error, Result};
use crate::base::mutex::Mutex;
use crate::base::runtime::Runtime;

pub(super) struct Runtimes {
    /// The one that the builder names.
    named: Option<Runtime>,
    /// Whether the fabric waits on file descriptors, and so needs the I/O driver.
    needs_io: bool,
    /// For callers on plain threads: the first runtime that used the endpoint and still runs.
    fallback: Mutex<Option<Runtime>>,
    /// The last runtime that was found to have its drivers.
    verified: Mutex<Option<Id>>,
}

impl Runtimes {
    pub(super) fn new(named: Option<Handle>, needs_io: bool) -> Result<Self> {
        let runtimes = Self {
            named: named.map(Runtime::new),
            needs_io,
            fallback: Mutex::new(Runtime::try_current()),
            verified: Mutex::default(),
        };
        if let Some(named) = &runtimes.named {
            runtimes.verify(named)?;
        }
        Ok(runtimes)
    }

    /// The named runtime, or else the caller's, or else the fallback.
    pub(super) fn choose(&self) -> Result<Runtime> {
        let chosen = self.named.clone().or_else(|| self.note_caller());
        let runtime = chosen
            .or_else(|| self.fallback.lock().clone())
            .ok_or_else(|| {
                Error::invalid_input(
                    "a connection needs a Tokio runtime, and this thread is in none: name one with \
                 `Builder::runtime`",
                )
            })?;
        self.verify(&runtime)?;
        Ok(runtime)
    }

    /// Gives the caller's runtime, which becomes the fallback if there is none that runs.
    pub(super) fn note_caller(&self) -> Option<Runtime> {
        let current = Runtime::try_current()?;
        let mut fallback = self.fallback.lock();
        if fallback
            .as_ref()
            .is_none_or(|old| old.id() != current.id() && old.is_gone())
        {
            *fallback = Some(current.clone());
        }
        Some(current)
    }

    fn verify(&self, runtime: &Runtime) -> Result<()> {
        runtime.check()?;
        if *self.verified.lock() != Some(runtime.id()) {
            runtime.require_timers()?;
            if self.needs_io {
                runtime.require_io()?;
            }
            *self.verified.lock() = Some(runtime.id());
        }
        Ok(())
    }
}
