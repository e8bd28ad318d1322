//! Two ends of a connection, driven through the device traits.
#![expect(unsafe_code, reason = "a post lends raw memory to the device")]

use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio_rdma_device::*;
use tokio_rdma_soft::sim::Host;

pub const SIGNALED: SendFlags = SendFlags::SIGNALED;
pub const QUIET: SendFlags = SendFlags::empty();
pub const SEND: Opcode = Opcode::Send { immediate: None };

/// Ends a wait that would otherwise hang the test.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(100), future)
        .await
        .expect("timed out")
}

/// Where the two ends live, and how they connect.
#[derive(Clone)]
pub struct Setup {
    pub client: Arc<dyn Provider>,
    pub server: Arc<dyn Provider>,
    pub ip: IpAddr,
    pub ask: ConnectParams,
    pub grant: ConnectParams,
    pub ack_timeout: u8,
    pub queue: u32,
    pub completions: u32,
}

pub fn params(initiator_depth: u8, responder_resources: u8) -> ConnectParams {
    ConnectParams {
        depths: Depths {
            initiator_depth,
            responder_resources,
        },
        private_data: Vec::new(),
        retry_count: 6,
        rnr_retry_count: 7,
        rnr_timer: 12,
    }
}

impl Setup {
    fn new(client: Arc<dyn Provider>, server: Arc<dyn Provider>, ip: IpAddr) -> Self {
        let (ask, grant) = (params(16, 16), params(16, 16));
        Self {
            client,
            server,
            ip,
            ask,
            grant,
            ack_timeout: 18,
            queue: 64,
            completions: 256,
        }
    }

    pub fn tcp() -> Self {
        let provider = tokio_rdma_soft::open().unwrap();
        Self::new(provider.clone(), provider, Ipv4Addr::LOCALHOST.into())
    }

    pub fn sim(client: &Host, server: &Host) -> Self {
        Self::new(client.provider(), server.provider(), server.ip())
    }

    pub async fn listen(&self) -> (Id, SocketAddr) {
        let listener = Id::create(&self.server).await;
        listener.id.bind((self.ip, 0).into()).await.unwrap();
        listener.id.listen().await.unwrap();
        let addr = listener.id.local_addr().unwrap();
        (listener, addr)
    }

    /// An end whose request is on its way.
    pub async fn dial(&self, addr: SocketAddr) -> End {
        let mut cm = Id::create(&self.client).await;
        cm.id
            .resolve_addr(None, addr, Duration::from_secs(1))
            .await
            .unwrap();
        assert!(matches!(cm.event().await, CmEvent::AddrResolved));
        let path = PathParams {
            ack_timeout: self.ack_timeout,
            type_of_service: None,
        };
        cm.id.set_path(path).await.unwrap();
        cm.id.resolve_route(Duration::from_secs(1)).await.unwrap();
        assert!(matches!(cm.event().await, CmEvent::RouteResolved));
        let end = End::new(cm, self).await;
        end.cm.id.connect(self.ask.clone()).await.unwrap();
        end
    }

    pub async fn accept(&self, listener: &mut Id) -> End {
        let end = End::new(listener.request().await.0, self).await;
        end.cm.id.accept(self.grant.clone()).await.unwrap();
        end
    }

    pub async fn connect_to(&self, listener: &mut Id, addr: SocketAddr) -> (End, End) {
        let mut client = self.dial(addr).await;
        let mut server = self.accept(listener).await;
        client.cm.established().await;
        server.cm.established().await;
        (client, server)
    }

    pub async fn connect(&self) -> (End, End) {
        let (mut listener, addr) = self.listen().await;
        self.connect_to(&mut listener, addr).await
    }
}

pub struct Id {
    pub id: Arc<dyn CmId>,
    pub events: UnboundedReceiver<CmEvent>,
}

impl Id {
    pub async fn create(provider: &Arc<dyn Provider>) -> Self {
        Self::adopt(provider.create_id(Arc::new(drop)).await.unwrap())
    }

    fn adopt(id: Arc<dyn CmId>) -> Self {
        let (sender, events) = unbounded_channel();
        id.set_sink(Arc::new(move |event| drop(sender.send(event))));
        Self { id, events }
    }

    pub async fn event(&mut self) -> CmEvent {
        soon(self.events.recv()).await.unwrap()
    }

    /// Takes the next event, which must print as `expected` does.
    pub async fn expect(&mut self, expected: CmEvent) {
        assert_eq!(format!("{:?}", self.event().await), format!("{expected:?}"));
    }

    pub async fn request(&mut self) -> (Self, Greeting) {
        match self.event().await {
            CmEvent::ConnectRequest { id, greeting } => (Self::adopt(id), greeting),
            other => panic!("no request, but {other:?}"),
        }
    }

    pub async fn established(&mut self) -> Greeting {
        match self.event().await {
            CmEvent::Established { greeting } => greeting,
            other => panic!("not established, but {other:?}"),
        }
    }
}

pub struct End {
    /// In a mutex only so that an `End` is `Sync`.
    pub qp: Mutex<Box<dyn QueuePair>>,
    pub cm: Id,
    pub domain: Arc<dyn ProtectionDomain>,
    pub cq: Arc<dyn CompletionQueue>,
}

/// An opcode with its flags and its local memory.
pub type Op<'a> = (Opcode, SendFlags, &'a [Segment]);

impl End {
    pub async fn new(cm: Id, setup: &Setup) -> Self {
        let device = cm.id.device().unwrap();
        let domain = device.create_domain().await.unwrap();
        let cq = device
            .create_completion_queue(setup.completions, 0)
            .await
            .unwrap();
        let sizes = QueueSizes {
            send: setup.queue,
            receive: setup.queue,
            segments: 4,
            inline: 64,
        };
        let spec = QueuePairSpec {
            domain: domain.clone(),
            completions: cq.clone(),
            sizes,
        };
        Self {
            qp: cm.id.create_queue_pair(spec).await.unwrap().into(),
            cm,
            domain,
            cq,
        }
    }

    pub async fn register(&self, memory: Arc<Memory>, access: Access) -> Region {
        let registration = self.domain.register(memory.clone(), access).await.unwrap();
        Region {
            memory,
            registration,
        }
    }

    pub async fn region(&self, len: usize, access: Access) -> Region {
        self.register(Arc::new(Memory::zeroed(len).unwrap()), access)
            .await
    }

    pub async fn private(&self, len: usize) -> Region {
        self.region(len, Access::LOCAL_WRITE).await
    }

    pub async fn shared(&self, len: usize) -> Region {
        self.region(len, Access::all()).await
    }

    /// Posts a chain, whose ids are the places in it.
    pub fn try_post(&mut self, chain: &[Op<'_>]) -> Result<(), PostError> {
        let mut all = Vec::new();
        let requests: Vec<_> = (0..)
            .zip(chain)
            .map(|(id, &(opcode, flags, segments))| {
                let start = all.len() as u32;
                all.extend(segments);
                SendRequest {
                    id,
                    opcode,
                    flags,
                    segments: start..all.len() as u32,
                }
            })
            .collect();
        // SAFETY: the tests keep their regions, and leave them alone, until they see a completion.
        unsafe { self.qp.get_mut().unwrap().post_send(&requests, &all) }
    }

    pub fn post(&mut self, chain: &[Op<'_>]) {
        self.try_post(chain).unwrap();
    }

    pub fn receive(&mut self, id: u64, segment: Segment) {
        // SAFETY: as in `try_post`.
        unsafe { self.qp.get_mut().unwrap().post_receive(id, Some(segment)) }.unwrap();
    }

    pub fn poll(&self) -> Option<Completion> {
        let mut one = [Completion::default()];
        (self.cq.poll(&mut one).unwrap() == 1).then_some(one[0])
    }

    pub async fn completion(&self) -> Completion {
        loop {
            self.cq.arm().unwrap();
            if let Some(completion) = self.poll() {
                return completion;
            }
            soon(poll_fn(|cx| self.cq.poll_notified(cx))).await.unwrap();
        }
    }

    pub async fn status(&self) -> Status {
        self.completion().await.status
    }

    pub async fn run(&mut self, opcode: Opcode, segments: &[Segment]) -> Status {
        self.post(&[(opcode, SIGNALED, segments)]);
        self.status().await
    }
}

pub struct Region {
    pub memory: Arc<Memory>,
    pub registration: Box<dyn Registration>,
}

impl Region {
    pub fn part(&self, offset: u64, len: u32) -> Segment {
        Segment {
            addr: self.memory.addr() + offset,
            len,
            lkey: self.registration.lkey(),
        }
    }

    pub fn all(&self) -> [Segment; 1] {
        [self.part(0, self.memory.len() as u32)]
    }

    pub fn at(&self, offset: u64) -> Remote {
        Remote {
            addr: self.memory.addr() + offset,
            rkey: self.registration.rkey(),
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.memory.len()];
        self.memory.read(0, &mut bytes).unwrap();
        bytes
    }

    pub fn word(&self, offset: usize) -> u64 {
        self.memory
            .word(offset)
            .unwrap()
            .load(std::sync::atomic::Ordering::SeqCst)
    }

    pub fn set(&self, offset: usize, value: u64) {
        self.memory.write(offset, &value.to_ne_bytes()).unwrap();
    }
}

pub fn add(remote: Remote, addend: u64) -> Opcode {
    Opcode::FetchAdd { remote, addend }
}

pub fn read(remote: Remote) -> Opcode {
    Opcode::Read { remote }
}

pub fn write(remote: Remote) -> Opcode {
    Opcode::Write {
        remote,
        immediate: None,
    }
}
