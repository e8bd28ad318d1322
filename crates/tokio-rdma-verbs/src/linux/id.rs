//! Ids of the connection manager. Every call on one is a job of the control thread.
#![expect(unsafe_code, reason = "it calls librdmacm")]

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, io, ptr};

use libc::c_int;
use tokio_rdma_device::{
    CmEvent, CmId, ConnectParams, Device, EventSink, PathParams, Pending, QueuePair, QueuePairSpec,
    Result, Transport,
};

use super::address::{self, CAddress};
use super::control::{self, Control};
use super::device::{self, VerbsDevice};
use super::error::Attempt;
use super::lock;
use super::mailbox::Mailbox;
use super::queue_pair::{self, Attached};
use super::resolve::Resolution;
use super::sys::{self, Raw, api};

const UNRESOLVED: &str = "the id has no device yet: resolve an address first";

/// An owner of an id. Its queue pair is another.
#[derive(Clone)]
pub(super) struct Id(Arc<Shared>);

struct Shared {
    raw: Raw<sys::rdma_cm_id>,
    mailbox: Mailbox,
    /// A copy, because librdmacm writes the original without a lock.
    place: Mutex<Place>,
}

#[derive(Default)]
struct Place {
    device: Option<Arc<VerbsDevice>>,
    local: Option<SocketAddr>,
    peer: Option<SocketAddr>,
}

/// The control thread's record of an id, which is alive for as long as this exists.
pub(super) struct Entry {
    pub raw: Raw<sys::rdma_cm_id>,
    pub device: Option<Arc<VerbsDevice>>,
    pub port: u8,
    pub queue_pair: Option<Attached>,
    pub resolution: Option<Resolution>,
    /// To be applied once the queue pair can send.
    rnr_timer: Option<u8>,
    shared: Weak<Shared>,
}

pub(super) fn create(sink: EventSink) -> Pending<Arc<dyn CmId>> {
    control::call(move |control| {
        let (channel, mut raw) = (control.events.get(), ptr::null_mut());
        // SAFETY: the channel lives for ever, and `raw` is writable for the call.
        let status = unsafe {
            (api().rdma_create_id)(channel, &raw mut raw, ptr::null_mut(), sys::RDMA_PS_TCP)
        };
        let created = sys::check(status).and_then(|()| Raw::created(raw));
        let id = control.adopt(created.map_err(|os| Attempt::CreateId.failed(os))?);
        id.set_sink(sink);
        Ok(Arc::new(id) as _)
    })
}

impl Control {
    /// Takes charge of a new id. Events find it by its address, since the context pointer of a
    /// request's id is the listener's.
    pub fn adopt(&mut self, raw: Raw<sys::rdma_cm_id>) -> Id {
        let id = Id(Arc::new(Shared {
            raw,
            mailbox: Mailbox::default(),
            place: Mutex::default(),
        }));
        let shared = Arc::downgrade(&id.0);
        let entry = Entry {
            raw,
            device: None,
            port: 0,
            queue_pair: None,
            resolution: None,
            rnr_timer: None,
            shared,
        };
        self.ids.insert(raw.key(), entry);
        self.refresh(raw);
        id
    }

    /// Copies what a call or an event may have taught librdmacm about an id.
    pub fn refresh(&mut self, raw: Raw<sys::rdma_cm_id>) {
        let Some(entry) = self.ids.get_mut(&raw.key()) else {
            return;
        };
        // SAFETY: the id has an entry, only this thread writes it, and each address has the room
        // of a `sockaddr_storage`.
        let (verbs, port, local, peer) = unsafe {
            let id = &*raw.get();
            let local = address::read((&raw const id.route.addr.__bindgen_anon_1).cast());
            let peer = address::read((&raw const id.route.addr.__bindgen_anon_2).cast());
            (Raw::new(id.verbs), id.port_num, local, peer)
        };
        let mut hot_plugged = false;
        entry.port = port;
        entry.device = verbs.and_then(|verbs| {
            device::find(verbs).or_else(|| {
                hot_plugged = true;
                drop(device::scan());
                device::find(verbs)
            })
        });
        if let Some(shared) = entry.shared.upgrade() {
            // For an id without a peer, the kernel gives a wildcard.
            let peer = peer.filter(|peer| peer.port() != 0 || !peer.ip().is_unspecified());
            *lock(&shared.place) = Place {
                device: entry.device.clone(),
                local,
                peer,
            };
        }
        if hot_plugged {
            self.watch_devices();
        }
    }

    /// The entry of an id that had an owner when the running job was submitted.
    pub fn entry(&mut self, raw: Raw<sys::rdma_cm_id>) -> &mut Entry {
        self.ids
            .get_mut(&raw.key())
            .expect("an id is destroyed by its last job")
    }
}

impl Entry {
    /// Drops the event if the id is about to be destroyed.
    pub fn deliver(&self, event: CmEvent) {
        if let Some(shared) = self.shared.upgrade() {
            shared.mailbox.deliver(event);
        }
    }

    /// The connection manager leaves the timer at 655 ms. iWARP has none.
    pub fn apply_rnr_timer(&mut self) {
        if let (Some(timer), Some(pair), Some(device)) = (self.rnr_timer.take(), self.queue_pair, &self.device)
            && device.info.transport == Transport::InfiniBand
            // SAFETY: a queue pair is alive while it is attached to its id's entry.
            && let Err(error) = unsafe { queue_pair::set_rnr_timer(pair.raw, timer) }
        {
            tracing::warn!(%error, "cannot set the RNR timer, so a missing receive costs 655 ms");
        }
    }

    /// librdmacm follows the id's device pointer unchecked in several calls.
    pub fn require_device(&self, attempt: Attempt) -> Result<&VerbsDevice> {
        self.device
            .as_deref()
            .ok_or_else(|| attempt.refused(UNRESOLVED))
    }

    fn set_option<T: Copy>(&self, name: u32, mut value: T) -> io::Result<()> {
        let (level, value) = (sys::RDMA_OPTION_ID as c_int, (&raw mut value).cast());
        // SAFETY: the id is alive, and the pointer and size are those of one value.
        sys::check(unsafe {
            (api().rdma_set_option)(self.raw.get(), level, name as c_int, value, size_of::<T>())
        })
    }

    /// `rdma_connect` or `rdma_accept`, which take the same arguments.
    fn handshake(&mut self, attempt: Attempt, params: &ConnectParams) -> Result<()> {
        let info = &self.require_device(attempt)?.info;
        let limits = info.transport.private_data_limits();
        let (call, limit) = match attempt {
            Attempt::Accept => (api().rdma_accept, limits.accept),
            _ => (api().rdma_connect, limits.connect),
        };
        if self.queue_pair.is_none() {
            return Err(attempt.refused("the id has no queue pair: create one first"));
        }
        let depths = params.depths;
        for (name, asked, most) in [
            (
                "initiator_depth",
                depths.initiator_depth,
                info.max_initiator_depth,
            ),
            (
                "responder_resources",
                depths.responder_resources,
                info.max_responder_resources,
            ),
        ] {
            if asked > most {
                let device = &info.name;
                return Err(
                    attempt.refused(format!("{name} is {asked}, but {device} allows {most}"))
                );
            }
        }
        let mut param = sys::rdma_conn_param {
            private_data: params.private_data.as_ptr().cast(),
            private_data_len: private_data_len(attempt, &params.private_data, limit)?,
            responder_resources: depths.responder_resources,
            initiator_depth: depths.initiator_depth,
            flow_control: 1,
            retry_count: params.retry_count,
            rnr_retry_count: params.rnr_retry_count,
            srq: 0,
            qp_num: 0,
        };
        // SAFETY: the id is alive with a device and a queue pair, and the data outlives the call.
        sys::check(unsafe { call(self.raw.get(), &raw mut param) })
            .map_err(|os| attempt.failed(os))?;
        self.rnr_timer = Some(params.rnr_timer);
        Ok(())
    }
}

fn private_data_len(attempt: Attempt, data: &[u8], limit: usize) -> Result<u8> {
    let len = data.len();
    let fitting = u8::try_from(len).ok().filter(|_| len <= limit);
    fitting.ok_or_else(|| {
        attempt.refused(format!(
            "the private data is {len} bytes, but the limit is {limit}"
        ))
    })
}

pub(super) fn milliseconds(timeout: Duration) -> c_int {
    timeout.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

impl Id {
    pub fn raw(&self) -> Raw<sys::rdma_cm_id> {
        self.0.raw
    }

    pub fn verbs_device(&self) -> Option<Arc<VerbsDevice>> {
        lock(&self.0.place).device.clone()
    }

    fn call(&self, job: impl FnOnce(&mut Entry) -> Result<()> + Send + 'static) -> Pending<()> {
        let raw = self.raw();
        control::call(move |control| {
            let result = job(control.entry(raw));
            control.refresh(raw);
            result
        })
    }
}

impl CmId for Id {
    fn set_sink(&self, sink: EventSink) {
        if self.0.mailbox.set_sink(sink) {
            let id = self.clone();
            control::submit(move |_| id.0.mailbox.flush());
        }
    }

    fn device(&self) -> Option<Arc<dyn Device>> {
        self.verbs_device().map(|device| device as _)
    }

    fn local_addr(&self) -> Option<SocketAddr> {
        lock(&self.0.place).local
    }

    fn peer_addr(&self) -> Option<SocketAddr> {
        lock(&self.0.place).peer
    }

    fn set_path(&self, path: PathParams) -> Pending<()> {
        self.call(move |entry| {
            let failed = |os| Attempt::SetPath.failed(os);
            if let Some(service) = path.type_of_service {
                entry
                    .set_option(sys::RDMA_OPTION_ID_TOS, service)
                    .map_err(failed)?;
            }
            match entry.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, path.ack_timeout) {
                Err(os) if os.raw_os_error() == Some(libc::ENOSYS) => {
                    tracing::debug!(
                        "the ACK timeout stays the default: setting it needs Linux 5.1"
                    );
                    Ok(())
                }
                other => other.map_err(failed),
            }
        })
    }

    fn bind(&self, addr: SocketAddr) -> Pending<()> {
        // As for a socket, `[::]` takes IPv4 too unless the sysctl net.ipv6.bindv6only is set.
        self.call(move |entry| {
            let failed = |os| Attempt::Bind(addr).failed(os);
            entry
                .set_option::<c_int>(sys::RDMA_OPTION_ID_REUSEADDR, 1)
                .map_err(failed)?;
            let mut addr = CAddress::new(addr);
            // SAFETY: the id is alive, and the address outlives the call.
            sys::check(unsafe { (api().rdma_bind_addr)(entry.raw.get(), addr.as_mut_ptr()) })
                .map_err(failed)
        })
    }

    fn listen(&self) -> Pending<()> {
        let id = self.clone();
        self.call(move |entry| {
            // SAFETY: the id is alive. A backlog of 0 stands for the largest.
            let listening = sys::check(unsafe { (api().rdma_listen)(entry.raw.get(), 0) });
            listening.map_err(|os| Attempt::Listen(id.local_addr()).failed(os))
        })
    }

    fn resolve_addr(
        &self,
        source: Option<SocketAddr>,
        destination: SocketAddr,
        timeout: Duration,
    ) -> Pending<()> {
        self.call(move |entry| {
            entry
                .resolve(source, destination, timeout)
                .map_err(|os| Attempt::Resolve(source, destination).failed(os))
        })
    }

    fn resolve_route(&self, timeout: Duration) -> Pending<()> {
        self.call(move |entry| {
            entry.require_device(Attempt::ResolveRoute)?;
            // SAFETY: the id is alive and has a device.
            let status =
                unsafe { (api().rdma_resolve_route)(entry.raw.get(), milliseconds(timeout)) };
            sys::check(status).map_err(|os| Attempt::ResolveRoute.failed(os))
        })
    }

    fn create_queue_pair(&self, spec: QueuePairSpec) -> Pending<Box<dyn QueuePair>> {
        let id = self.clone();
        control::call(move |control| queue_pair::create(control, id, spec))
    }

    fn connect(&self, params: ConnectParams) -> Pending<()> {
        self.call(move |entry| entry.handshake(Attempt::Connect, &params))
    }

    fn accept(&self, params: ConnectParams) -> Pending<()> {
        self.call(move |entry| {
            entry.handshake(Attempt::Accept, &params)?;
            entry.apply_rnr_timer();
            Ok(())
        })
    }

    fn reject(&self, data: Vec<u8>) -> Pending<()> {
        self.call(move |entry| {
            let transport = entry.require_device(Attempt::Reject)?.info.transport;
            let len = private_data_len(
                Attempt::Reject,
                &data,
                transport.private_data_limits().reject,
            )?;
            // SAFETY: the id is alive, and the data outlives the call.
            let status = unsafe { (api().rdma_reject)(entry.raw.get(), data.as_ptr().cast(), len) };
            sys::check(status).map_err(|os| Attempt::Reject.failed(os))
        })
    }

    fn disconnect(&self) -> Pending<()> {
        self.call(|entry| {
            if entry.device.is_none() {
                return Err(Attempt::Disconnect.refused("the id is not connected"));
            }
            // SAFETY: the id is alive and has a device.
            let status = unsafe { (api().rdma_disconnect)(entry.raw.get()) };
            sys::check(status).map_err(|os| Attempt::Disconnect.failed(os))
        })
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let raw = self.raw;
        control::submit(move |control| {
            control::remove(&mut control.ids, raw.key());
            // SAFETY: this is the id's last job, its queue pair is gone, and its events are acked.
            if let Err(os) = sys::check(unsafe { (api().rdma_destroy_id)(raw.get()) }) {
                tracing::warn!("{}", Attempt::Release("connection id").failed(os));
            }
        });
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (local, peer) = (self.local_addr(), self.peer_addr());
        f.debug_struct("Id")
            .field("local", &local)
            .field("peer", &peer)
            .finish()
    }
}
