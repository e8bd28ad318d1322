//! Protection domains and registered memory.
#![expect(unsafe_code, reason = "it lends memory to the device")]

use std::mem;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;

use tokio_rdma_device::{Access, Memory, Pending, ProtectionDomain, Registration, Result};

use super::control;
use super::device::Context;
use super::error::Attempt;
use super::sys::{self, Raw, api};

/// Pinning up to this many bytes costs about as much as creating a queue pair. It is done on the
/// control thread, so that the buffers of a new connection never wait behind a large region.
const SMALL: usize = 256 * 1024;

type Job = Box<dyn FnOnce() + Send>;

static LARGE_JOBS: OnceLock<mpsc::Sender<Job>> = OnceLock::new();

/// Starts the thread for large registrations, unless it is running.
pub(super) fn start() -> Result<()> {
    if LARGE_JOBS.get().is_none() {
        let (sender, jobs) = mpsc::channel::<Job>();
        let builder = thread::Builder::new().name("rdma-memory".into());
        let started = builder.spawn(move || jobs.into_iter().for_each(control::shielded));
        started.map_err(|os| Attempt::Start.failed(os))?;
        LARGE_JOBS.get_or_init(|| sender);
    }
    Ok(())
}

/// Runs a job that pins or unpins `len` bytes.
fn submit(len: usize, job: impl FnOnce() + Send + 'static) {
    match LARGE_JOBS.get() {
        Some(jobs) if len > SMALL => jobs.send(Box::new(job)).expect("the thread never ends"),
        _ => control::submit(move |_| job()),
    }
}

/// An owner of a protection domain. Its registrations and queue pairs are others.
#[derive(Clone, Debug)]
pub(super) struct Domain(Arc<Allocated>);

#[derive(Debug)]
struct Allocated {
    raw: Raw<sys::ibv_pd>,
    context: Context,
}

pub(super) fn create_domain(context: Context) -> Pending<Arc<dyn ProtectionDomain>> {
    control::call(move |_| {
        sys::set_errno(0);
        // SAFETY: the context lives for ever.
        let raw = Raw::created(unsafe { (api().ibv_alloc_pd)(context.get()) });
        let raw = raw.map_err(|os| Attempt::CreateDomain.failed(os))?;
        Ok(Arc::new(Domain(Arc::new(Allocated { raw, context }))) as _)
    })
}

impl Domain {
    pub fn raw(&self) -> Raw<sys::ibv_pd> {
        self.0.raw
    }

    pub fn context(&self) -> Context {
        self.0.context
    }

    fn pin(self, memory: Arc<Memory>, access: Access) -> Result<Box<dyn Registration>> {
        let attempt = Attempt::Register(memory.len());
        if memory.is_empty() {
            return Err(attempt.refused("a region needs at least one byte"));
        }
        let (start, access) = (memory.as_ptr().cast(), access.bits() as libc::c_int);
        sys::set_errno(0);
        // SAFETY: `self` keeps the domain alive. The memory is kept until it is deregistered, and
        // tolerates changes at any moment.
        let raw = Raw::created(unsafe {
            (api().ibv_reg_mr)(self.raw().get(), start, memory.len(), access)
        });
        let raw = raw.map_err(|os| attempt.failed(os))?;
        // SAFETY: the region was just created.
        let (lkey, rkey) = unsafe { ((*raw.get()).lkey, (*raw.get()).rkey) };
        let pinned = Some(Pinned {
            raw,
            memory,
            domain: self,
        });
        Ok(Box::new(Region { lkey, rkey, pinned }))
    }
}

impl ProtectionDomain for Domain {
    fn register(&self, memory: Arc<Memory>, access: Access) -> Pending<Box<dyn Registration>> {
        let ((resolver, pending), domain) = (Pending::channel(), self.clone());
        submit(memory.len(), move || {
            resolver.resolve(domain.pin(memory, access))
        });
        pending
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        let raw = self.raw;
        control::submit(move |_| {
            // SAFETY: whatever was made in the domain owned it, and is gone.
            if let Err(os) = sys::check(unsafe { (api().ibv_dealloc_pd)(raw.get()) }) {
                tracing::warn!("{}", Attempt::Release("protection domain").failed(os));
            }
        });
    }
}

#[derive(Debug)]
struct Region {
    lkey: u32,
    rkey: u32,
    /// Taken when deregistration starts.
    pinned: Option<Pinned>,
}

#[derive(Debug)]
struct Pinned {
    raw: Raw<sys::ibv_mr>,
    memory: Arc<Memory>,
    domain: Domain,
}

impl Pinned {
    fn release(self) -> Result<()> {
        // SAFETY: this is the region's only owner, and is consumed.
        sys::check(unsafe { (api().ibv_dereg_mr)(self.raw.get()) }).map_err(|os| {
            let error = Attempt::Release("memory region").failed(os);
            tracing::error!("{error}");
            self.memory.leak();
            mem::forget(self.domain);
            error
        })
    }
}

impl Region {
    fn release(&mut self, done: impl FnOnce(Result<()>) + Send + 'static) {
        if let Some(pinned) = self.pinned.take() {
            submit(pinned.memory.len(), move || done(pinned.release()));
        }
    }
}

impl Registration for Region {
    fn lkey(&self) -> u32 {
        self.lkey
    }

    fn rkey(&self) -> u32 {
        self.rkey
    }

    fn deregister(mut self: Box<Self>) -> Pending<()> {
        let (resolver, pending) = Pending::channel();
        self.release(|result| resolver.resolve(result));
        pending
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.release(drop);
    }
}
