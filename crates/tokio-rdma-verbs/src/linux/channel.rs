//! Completion channels. All queues of one device, runtime and vector share one, and one task.
#![expect(unsafe_code, reason = "it reads completion events")]

use std::cell::RefCell;
use std::collections::HashMap;
use std::convert::Infallible;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::{self, Poll};
use std::{io, ptr};

use futures::task::AtomicWaker;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{self, Handle};
use tokio::task::{AbortHandle, coop};
use tokio_rdma_device::Result;

use super::context::KeepOpen;
use super::error::Attempt;
use super::jobs::Thread;
use super::sys::{self, Raw, api};
use super::util::{lock, remove_and_shrink};

/// The id of a device, that of a runtime, and a completion vector.
type Key = (u64, runtime::Id, u32);

thread_local! {
    /// The channels that are in use. Only the control thread has them.
    static READERS: RefCell<HashMap<Key, Weak<Reader>>> = RefCell::default();
}

/// The channel for new queues of this device, runtime and vector, which is made if there is none.
pub(super) fn reader(device: Arc<KeepOpen>, runtime: &Handle, vector: u32) -> Result<Arc<Reader>> {
    let key = (device.0.device.info.id, runtime.id(), vector);
    let shared = READERS.with_borrow(|readers| readers.get(&key)?.upgrade());
    // The id of a runtime that has ended may be used again.
    if let Some(reader) = shared.filter(|reader| reader.channel.end.get().is_none()) {
        return Ok(reader);
    }
    let channel = Channel::create(device).map_err(|os| Attempt::CreateChannel.failed(os))?;
    let task = runtime
        .spawn(ReadTask(Arc::clone(&channel)).run())
        .abort_handle();
    let reader = Arc::new(Reader { channel, task });
    READERS.with_borrow_mut(|readers| {
        readers.retain(|_, reader| reader.strong_count() > 0);
        readers.insert(key, Arc::downgrade(&reader));
    });
    Ok(reader)
}

/// A channel and its task, which ends when the last queue drops this.
#[derive(Debug)]
pub(super) struct Reader {
    channel: Arc<Channel>,
    task: AbortHandle,
}

impl Reader {
    pub fn raw(&self) -> Raw<sys::ibv_comp_channel> {
        self.channel.raw
    }

    /// Starts routing the events of a new queue.
    pub fn subscribe(&self, queue: Raw<sys::ibv_cq>) -> Arc<Signal> {
        let signal = Arc::<Signal>::default();
        lock(&self.channel.signals).insert(queue.key(), Arc::clone(&signal));
        signal
    }

    pub fn unsubscribe(&self, queue: Raw<sys::ibv_cq>) {
        let signal = remove_and_shrink(&mut lock(&self.channel.signals), queue.key());
        // It may hold a waker, which is dropped with the lock released.
        drop(signal);
    }

    pub fn poll_notified(&self, signal: &Signal, cx: &task::Context<'_>) -> Poll<io::Result<()>> {
        signal.waker.register(cx.waker());
        if signal.raised.swap(false, Ordering::AcqRel) {
            return Poll::Ready(Ok(()));
        }
        match self.channel.end.get() {
            Some(why) => Poll::Ready(Err(io::Error::other(why.clone()))),
            None => Poll::Pending,
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// The notification of one queue.
#[derive(Debug, Default)]
pub(super) struct Signal {
    raised: AtomicBool,
    waker: AtomicWaker,
}

#[derive(Debug)]
struct Channel {
    raw: Raw<sys::ibv_comp_channel>,
    fd: RawFd,
    device: Arc<KeepOpen>,
    /// By the key of the queue.
    signals: Mutex<HashMap<usize, Arc<Signal>>>,
    /// Why nobody reads it any more.
    end: OnceLock<String>,
}

impl Channel {
    fn create(device: Arc<KeepOpen>) -> io::Result<Arc<Self>> {
        sys::set_errno(0);
        // SAFETY: `device` keeps the context valid.
        let raw = Raw::created(unsafe { (api().ibv_create_comp_channel)(device.0.get()) })?;
        // SAFETY: the channel was just created.
        let fd = unsafe { (*raw.get()).fd };
        let channel = Arc::new(Self {
            raw,
            fd,
            device,
            signals: Mutex::default(),
            end: OnceLock::new(),
        });
        sys::set_nonblocking(fd)?;
        Ok(channel)
    }

    fn read_event(&self) -> io::Result<()> {
        let (mut queue, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `self` keeps the channel alive, and both pointers are writable for the call.
        sys::check(unsafe {
            (api().ibv_get_cq_event)(self.raw.get(), &raw mut queue, &raw mut unused)
        })?;
        // Looked up before the ack, while the address can be no other queue's.
        let signal = lock(&self.signals).get(&queue.addr()).cloned();
        // SAFETY: the queue is alive, because destroying it waits for this ack.
        unsafe { (api().ibv_ack_cq_events)(queue, 1) };
        if let Some(signal) = signal {
            signal.raised.store(true, Ordering::Release);
            signal.waker.wake();
        }
        Ok(())
    }

    /// Ends every wait, present and future. The first reason stands.
    fn close(&self, why: impl FnOnce() -> String) {
        self.end.get_or_init(why);
        let signals: Vec<_> = lock(&self.signals).values().cloned().collect();
        signals.iter().for_each(|signal| signal.waker.wake());
    }
}

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        self.fd
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let (raw, device) = (self.raw, Arc::clone(&self.device));
        Thread::Control.submit(move || {
            // SAFETY: its queues and its task owned it, and are gone.
            if let Err(os) = sys::check(unsafe { (api().ibv_destroy_comp_channel)(raw.get()) }) {
                tracing::warn!("{}", Attempt::Release("completion channel").failed(os));
            }
            drop(device);
        });
    }
}

/// The task that reads a channel. Dropping it ends every wait, even if it never ran.
struct ReadTask(Arc<Channel>);

impl ReadTask {
    async fn run(self) {
        let Err(error) = self.read_events().await;
        self.0.close(|| {
            format!(
                "cannot read completion events: {error}; unless the runtime is shutting down, the \
                 device has been removed or has failed: see `rdma link` and `dmesg`"
            )
        });
    }

    async fn read_events(&self) -> io::Result<Infallible> {
        // A removed device shows as an error, and never as readable.
        let interest = Interest::READABLE | Interest::ERROR;
        // The descriptor is open for as long as the `Arc` that is registered.
        #[allow(
            deprecated,
            reason = "the successor is newer than the oldest Tokio we support"
        )]
        let fd = AsyncFd::with_interest(Arc::clone(&self.0), interest)?;
        loop {
            let mut ready = fd.ready(interest).await?;
            loop {
                match self.0.read_event() {
                    Ok(()) => coop::consume_budget().await,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            // Tokio never clears this state, so waiting again would spin.
            if ready.ready().is_read_closed() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            ready.clear_ready();
        }
    }
}

impl Drop for ReadTask {
    fn drop(&mut self) {
        self.0.close(|| {
            "the Tokio runtime that waits for this completion queue has shut down, or was built \
             without `enable_io`"
                .to_owned()
        });
    }
}
