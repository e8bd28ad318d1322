//! The control thread, which makes every call that can block or race with the connection manager.
//!
//! Jobs run in the order of submission. An object is destroyed by a job that its last owner
//! submits, so it is alive in every job that was submitted while it had an owner.
#![expect(unsafe_code, reason = "it owns the event channel and sleeps in poll")]

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{mem, thread};

use tokio_rdma_device::{Pending, Result};

use super::channel::Channels;
use super::device::{self, Context};
use super::error::Attempt;
use super::id::Entry;
use super::lock;
use super::sys::{self, Raw, api};

/// How many events of one descriptor are handled before the others get their turn.
const EVENTS_PER_TURN: usize = 32;

/// The same for jobs. A request that is turned away leaves two, to reject and to destroy it, so
/// with fewer than twice the events a flood of requests would make the queue grow without end.
const JOBS_PER_TURN: usize = 4 * EVENTS_PER_TURN;

/// How long the event channel is left alone after a read has failed, so that nothing spins.
const BACK_OFF: Duration = Duration::from_millis(100);

type Job = Box<dyn FnOnce(&mut Control) + Send>;

static INBOX: OnceLock<Arc<Inbox>> = OnceLock::new();

struct Inbox {
    jobs: Mutex<VecDeque<Job>>,
    /// An eventfd, written whenever `jobs` stops being empty.
    bell: File,
}

/// What only the control thread touches.
pub(super) struct Control {
    /// The one event channel of all ids.
    pub events: Raw<sys::rdma_event_channel>,
    /// Every id that has not been destroyed, by its key.
    pub ids: HashMap<usize, Entry>,
    /// The key of each queue pair's id, by the queue pair's key.
    pub queue_pairs: HashMap<usize, usize>,
    pub channels: Channels,
    devices: Vec<Watched>,
}

struct Watched {
    context: Context,
    /// Its async descriptor has failed, and would be ready for ever.
    gone: bool,
}

/// Starts the thread. It is called until it succeeds once.
pub(super) fn start() -> Result<()> {
    let failed = |os| Attempt::Start.failed(os);
    // SAFETY: the descriptor is new, so the file is its only owner.
    let bell = unsafe {
        match libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) {
            -1 => return Err(failed(io::Error::last_os_error())),
            fd => File::from_raw_fd(fd),
        }
    };
    let inbox = Arc::new(Inbox {
        jobs: Mutex::default(),
        bell,
    });

    // SAFETY: it takes no arguments.
    let events = Raw::created(unsafe { (api().rdma_create_event_channel)() }).map_err(failed)?;
    // SAFETY: the channel was just created.
    let events_fd = unsafe { (*events.get()).fd };
    let control = Control {
        events,
        ids: HashMap::new(),
        queue_pairs: HashMap::new(),
        channels: Channels::default(),
        devices: Vec::new(),
    };
    let started = sys::set_nonblocking(events_fd).and_then(|()| {
        let inbox = Arc::clone(&inbox);
        let builder = thread::Builder::new().name("rdma-control".into());
        builder.spawn(move || control.run(&inbox, events_fd))
    });
    if let Err(os) = started {
        // SAFETY: the thread did not start, so the channel has no ids and no other user.
        unsafe { (api().rdma_destroy_event_channel)(events.get()) };
        return Err(failed(os));
    }
    INBOX.get_or_init(|| inbox);
    Ok(())
}

/// Queues `job` for the control thread, from any thread, that one included.
pub(super) fn submit(job: impl FnOnce(&mut Control) + Send + 'static) {
    let inbox = INBOX
        .get()
        .expect("every object comes from a successful open");
    let job = Box::new(job);
    let mut jobs = lock(&inbox.jobs);
    jobs.push_back(job);
    let first = jobs.len() == 1;
    drop(jobs);
    if first {
        // It fails only if the count is so high that the bell is ringing anyway.
        let _ = (&inbox.bell).write(&1u64.to_ne_bytes());
    }
}

/// Queues `job`, and gives its result.
pub(super) fn call<T: Send + 'static>(
    job: impl FnOnce(&mut Control) -> Result<T> + Send + 'static,
) -> Pending<T> {
    let (resolver, pending) = Pending::channel();
    submit(move |control| resolver.resolve(job(control)));
    pending
}

/// Runs `work`, which may reach a caller's sink, waker or destructor, and survives its panic.
pub(super) fn shielded(work: impl FnOnce()) {
    if panic::catch_unwind(AssertUnwindSafe(work)).is_err() {
        tracing::error!("a callback panicked on an RDMA thread, which carries on");
    }
}

/// Removes an entry, and gives back the memory of a past peak at an amortised constant cost.
pub(super) fn remove<V>(map: &mut HashMap<usize, V>, key: usize) -> Option<V> {
    let value = map.remove(&key);
    if map.capacity() > 16 && map.len() < map.capacity() / 8 {
        map.shrink_to(map.len() * 2);
    }
    value
}

impl Control {
    /// Starts reading the async events of devices that are new since the last call.
    pub fn watch_devices(&mut self) {
        for context in device::known().iter().map(|device| device.context) {
            if self
                .devices
                .iter()
                .all(|old| old.context.key() != context.key())
            {
                let gone = sys::set_nonblocking(context.async_fd()).is_err();
                self.devices.push(Watched { context, gone });
            }
        }
    }

    fn run(mut self, inbox: &Inbox, events_fd: RawFd) {
        let mut jobs = VecDeque::<Job>::new();
        let mut fds = Vec::new();
        let mut resume = None;
        loop {
            resume = resume.filter(|&at| Instant::now() < at);
            // poll ignores a negative descriptor.
            let unless = |skip: bool, fd| libc::pollfd {
                fd: if skip { -1 } else { fd },
                events: libc::POLLIN,
                revents: 0,
            };
            fds.clear();
            fds.push(unless(!jobs.is_empty(), inbox.bell.as_raw_fd()));
            fds.push(unless(resume.is_some(), events_fd));
            fds.extend(
                self.devices
                    .iter()
                    .map(|it| unless(it.gone, it.context.async_fd())),
            );
            let timeout = match (jobs.is_empty(), resume) {
                (false, _) => 0,
                (true, Some(_)) => BACK_OFF.as_millis() as _,
                (true, None) => -1,
            };
            // SAFETY: the pointer and length are those of `fds`.
            if let -1 = unsafe { libc::poll(fds.as_mut_ptr(), fds.len() as _, timeout) } {
                if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted {
                    continue;
                }
                // Out of memory, or `ulimit -n` was lowered: try everything, slowly.
                thread::sleep(BACK_OFF);
                fds.iter_mut()
                    .for_each(|fd| fd.revents = (fd.fd >= 0).into());
            }

            for (index, fd) in fds[2..].iter().enumerate() {
                let context = self.devices[index].context;
                if fd.revents != 0
                    && let Err(error) = self.drain(|control| control.read_async_event(context))
                {
                    tracing::warn!(%error, "an RDMA device has gone");
                    self.devices[index].gone = true;
                    shielded(|| self.fail_device(context));
                }
            }
            if fds[1].revents != 0
                && let Err(error) = self.drain(Self::read_cm_event)
            {
                tracing::error!(%error, "cannot read the connection manager's events");
                resume = Some(Instant::now() + BACK_OFF);
            }
            if fds[0].revents != 0 {
                // Silenced first, so that a job queued after the take rings it again.
                let _ = (&inbox.bell).read(&mut [0; 8]);
                jobs = mem::take(&mut *lock(&inbox.jobs));
            }
            for job in jobs.drain(..jobs.len().min(JOBS_PER_TURN)) {
                shielded(|| job(&mut self));
            }
        }
    }

    /// Reads one turn's events. Running out of them is no error.
    fn drain(&mut self, mut read: impl FnMut(&mut Self) -> io::Result<()>) -> io::Result<()> {
        use io::ErrorKind::{Interrupted, WouldBlock};

        for _ in 0..EVENTS_PER_TURN {
            let mut result = Ok(());
            shielded(|| result = read(self));
            match result {
                Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => break,
                other => other?,
            }
        }
        Ok(())
    }
}
