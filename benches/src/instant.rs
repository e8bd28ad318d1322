//! A device that completes each atomic inside its post, so that all the time spent is software's.
//!
//! It calls itself a card. The software device makes its connections, to a server on the software
//! fabric, but no request leaves: each queue pair has one word of its own, which starts at 0 and
//! stands for every remote address. Completion queues share nothing with each other.
#![expect(unsafe_code, reason = "a device writes to posted memory")]

use std::any::Any;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{io, mem, ptr};

use futures::TryFutureExt;
use tokio_rdma::{Builder, Endpoint};
use tokio_rdma_device::{
    CmId, Completion, CompletionQueue, ConnectParams, Destroyed, Device, DeviceInfo, Engine,
    EventSink, Opcode, PathParams, Pending, PostError, ProtectionDomain, Provider, QueuePair,
    QueuePairSpec, QueueSizes, Result, Segment, SendFlags, SendRequest,
};

/// Starts an endpoint that connects through this device. It cannot listen.
pub fn builder() -> Result<Builder> {
    let soft = tokio_rdma_soft::open()?;
    let device = soft.devices().swap_remove(0);
    let info = DeviceInfo {
        id: DeviceInfo::next_id(),
        name: "instant".into(),
        engine: Engine::Hardware,
        completion_vectors: 64,
        ..device.info().clone()
    };
    let card = Arc::new(Card { soft: device, info });
    Ok(Endpoint::builder().__provider(Arc::new(Host { soft, card })))
}

fn later<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Pending<T> {
    let (resolver, pending) = Pending::channel();
    tokio::spawn(async { resolver.resolve(work.await) });
    pending
}

#[derive(Debug)]
struct Host {
    soft: Arc<dyn Provider>,
    card: Arc<dyn Device>,
}

impl Provider for Host {
    fn devices(&self) -> Vec<Arc<dyn Device>> {
        vec![Arc::clone(&self.card)]
    }

    fn has_loopback(&self) -> bool {
        true
    }

    fn create_id(&self, sink: EventSink) -> Pending<Arc<dyn CmId>> {
        let (id, card) = (self.soft.create_id(sink), Arc::clone(&self.card));
        later(id.map_ok(|soft| Arc::new(Id { soft, card }) as _))
    }
}

#[derive(Debug)]
struct Card {
    soft: Arc<dyn Device>,
    info: DeviceInfo,
}

impl Device for Card {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn create_domain(&self) -> Pending<Arc<dyn ProtectionDomain>> {
        self.soft.create_domain()
    }

    fn create_completion_queue(&self, capacity: u32, _: u32) -> Pending<Arc<dyn CompletionQueue>> {
        let ring = Mutex::new(Ring {
            entries: VecDeque::with_capacity(capacity as usize),
            ..Ring::default()
        });
        let soft = self.soft.create_completion_queue(capacity, 0);
        later(soft.map_ok(|soft| Arc::new(Completions { soft, ring }) as _))
    }
}

#[derive(Debug)]
struct Id {
    soft: Arc<dyn CmId>,
    card: Arc<dyn Device>,
}

macro_rules! forward {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($arg: $type),*) -> $result {
            self.soft.$name($($arg),*)
        })*
    };
}

impl CmId for Id {
    forward! {
        set_sink(sink: EventSink) -> ();
        local_addr() -> Option<SocketAddr>;
        peer_addr() -> Option<SocketAddr>;
        set_path(path: PathParams) -> Pending<()>;
        bind(addr: SocketAddr) -> Pending<()>;
        listen() -> Pending<()>;
        resolve_addr(from: Option<SocketAddr>, to: SocketAddr, timeout: Duration) -> Pending<()>;
        resolve_route(timeout: Duration) -> Pending<()>;
        connect(params: ConnectParams) -> Pending<()>;
        accept(params: ConnectParams) -> Pending<()>;
        reject(private_data: Vec<u8>) -> Pending<()>;
        disconnect() -> Pending<()>;
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        self.soft.device().map(|_| Arc::clone(&self.card))
    }

    fn create_queue_pair(&self, mut spec: QueuePairSpec) -> Pending<Box<dyn QueuePair>> {
        let completions: Arc<dyn Any + Send + Sync> = spec.completions;
        let completions: Arc<Completions> = completions.downcast().expect("a queue of this device");
        spec.completions = Arc::clone(&completions.soft);
        later(self.soft.create_queue_pair(spec).map_ok(|soft| {
            Box::new(Pair {
                soft,
                completions,
                word: 0,
            }) as _
        }))
    }
}

#[derive(Debug)]
#[repr(align(128))]
struct Completions {
    /// Stays empty. The software device's queue pairs need one.
    soft: Arc<dyn CompletionQueue>,
    ring: Mutex<Ring>,
}

#[derive(Debug, Default)]
struct Ring {
    entries: VecDeque<Completion>,
    armed: bool,
    notified: bool,
    waker: Option<Waker>,
}

impl Completions {
    fn ring(&self) -> MutexGuard<'_, Ring> {
        self.ring.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, id: u64) {
        let mut ring = self.ring();
        ring.entries.push_back(Completion {
            id,
            ..Completion::default()
        });
        if mem::take(&mut ring.armed) {
            ring.notified = true;
            if let Some(waker) = ring.waker.take() {
                waker.wake();
            }
        }
    }
}

impl CompletionQueue for Completions {
    fn poll(&self, completions: &mut [Completion]) -> io::Result<usize> {
        let entries = &mut self.ring().entries;
        let count = entries.len().min(completions.len());
        for (place, entry) in completions.iter_mut().zip(entries.drain(..count)) {
            *place = entry;
        }
        Ok(count)
    }

    fn arm(&self) -> io::Result<()> {
        self.ring().armed = true;
        Ok(())
    }

    fn poll_notified(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut ring = self.ring();
        if mem::take(&mut ring.notified) {
            return Poll::Ready(Ok(()));
        }
        ring.waker = Some(cx.waker().clone());
        Poll::Pending
    }
}

#[derive(Debug)]
#[repr(align(128))]
struct Pair {
    soft: Box<dyn QueuePair>,
    completions: Arc<Completions>,
    word: u64,
}

impl QueuePair for Pair {
    fn sizes(&self) -> QueueSizes {
        self.soft.sizes()
    }

    unsafe fn post_send(
        &mut self,
        requests: &[SendRequest],
        segments: &[Segment],
    ) -> Result<(), PostError> {
        for (posted, request) in requests.iter().enumerate() {
            let prior = self.word;
            match request.opcode {
                Opcode::FetchAdd { addend, .. } => self.word = prior.wrapping_add(addend),
                Opcode::CompareSwap { expected, new, .. } if prior == expected => self.word = new,
                Opcode::CompareSwap { .. } => {}
                // A keep-alive.
                Opcode::Write { .. } if request.segments.is_empty() => {}
                _ => {
                    let error = io::ErrorKind::Unsupported.into();
                    return Err(PostError { posted, error });
                }
            }
            if request.opcode.fetches() {
                let cell = segments[request.segments.start as usize].addr as usize;
                // SAFETY: an atomic's one segment is 8 bytes, which the caller has lent to us.
                unsafe { ptr::with_exposed_provenance_mut::<u64>(cell).write_unaligned(prior) };
            }
            if request.flags.contains(SendFlags::SIGNALED) {
                self.completions.push(request.id);
            }
        }
        Ok(())
    }

    unsafe fn post_receive(&mut self, _: u64, _: Option<Segment>) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn destroy(self: Box<Self>, done: Destroyed) {
        self.soft.destroy(done);
    }
}
