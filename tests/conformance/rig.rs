//! A fabric, and connections over it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Builder;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rdma_device::{
    CmEvent, CmId, ConnectParams, Depths, Device, EventSink, Greeting, PathParams, Provider,
};
use tokio_rdma_soft::sim::Network;

use crate::differences::Behaviour;
use crate::end::End;

/// Generous, because the guest is emulated and its host may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// How long something is watched for not happening.
pub const QUIET: Duration = Duration::from_millis(150);
/// Each seed orders the in-memory fabric's work differently.
const SEEDS: u64 = 20;

pub fn on_the_fabric(case: impl AsyncFn(Rig)) {
    let verbs = test_support::fabric::<String>() == "verbs";
    let provider = if verbs {
        tokio_rdma_verbs::open()
    } else {
        tokio_rdma_soft::open()
    };
    let rig = Rig::new(provider.unwrap_or_else(|error| panic!("{error}")), verbs);
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { timeout(3 * PATIENCE, case(rig)).await.expect("it hangs") });
}

pub fn in_memory(case: impl AsyncFn(Rig)) {
    for seed in 0..SEEDS {
        let mut runtime = Builder::new_current_thread();
        let runtime = runtime.enable_all().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let host = Network::new(seed).host();
            let rig = Rig::new(host.provider(), false);
            timeout(3 * PATIENCE, case(rig)).await.expect("it hangs");
        });
    }
}

pub fn depths(initiator_depth: u8, responder_resources: u8) -> Depths {
    Depths {
        initiator_depth,
        responder_resources,
    }
}

/// Working parameters with these depths. A SEND waits for its receive for ever.
pub fn params(initiator_depth: u8, responder_resources: u8) -> ConnectParams {
    ConnectParams {
        depths: depths(initiator_depth, responder_resources),
        private_data: Vec::new(),
        retry_count: 6,
        rnr_retry_count: 7,
        rnr_timer: 20,
    }
}

/// An id and its events.
pub struct Id {
    pub cm: Arc<dyn CmId>,
    events: mpsc::UnboundedReceiver<CmEvent>,
}

impl Id {
    fn channel() -> (EventSink, mpsc::UnboundedReceiver<CmEvent>) {
        let (sender, events) = mpsc::unbounded_channel();
        (Arc::new(move |event| drop(sender.send(event))), events)
    }

    pub async fn event(&mut self) -> CmEvent {
        self.event_within(PATIENCE).await.expect("no event came")
    }

    pub async fn event_within(&mut self, time: Duration) -> Option<CmEvent> {
        timeout(time, self.events.recv()).await.ok().flatten()
    }

    pub async fn request(&mut self) -> (Id, Greeting) {
        match self.event().await {
            CmEvent::ConnectRequest { id: cm, greeting } => {
                let (sink, events) = Self::channel();
                cm.set_sink(sink);
                (Id { cm, events }, greeting)
            }
            other => panic!("{other:?} is not a request"),
        }
    }

    pub async fn established(&mut self) -> Greeting {
        match self.event().await {
            CmEvent::Established { greeting } => greeting,
            other => panic!("{other:?} is not ESTABLISHED"),
        }
    }

    pub async fn rejected(&mut self) -> (i32, Vec<u8>) {
        match self.event().await {
            CmEvent::Rejected {
                status,
                private_data,
            } => (status, private_data),
            other => panic!("{other:?} is not REJECTED"),
        }
    }

    pub async fn disconnected(&mut self) {
        let event = self.event().await;
        assert!(
            matches!(event, CmEvent::Disconnected { status: 0 }),
            "{event:?}"
        );
    }
}

/// An established connection.
pub struct Pair {
    pub client: End,
    pub server: End,
    /// What the server was told.
    pub request: Greeting,
    /// What the client was told.
    pub reply: Greeting,
}

pub struct Rig {
    provider: Arc<dyn Provider>,
    pub device: Arc<dyn Device>,
    pub ip: IpAddr,
    pub behaviour: Behaviour,
}

impl Rig {
    fn new(provider: Arc<dyn Provider>, through_verbs: bool) -> Self {
        let reachable = provider.devices().into_iter().find_map(|device| {
            let mut ports = device.info().ports.iter().filter(|port| port.active);
            let ip = *ports.find_map(|port| port.addresses.first())?;
            Some((device, ip))
        });
        let (device, ip) = reachable.expect("no device has an active port with an address");
        Self {
            behaviour: Behaviour::of(device.info(), through_verbs),
            provider,
            device,
            ip,
        }
    }

    pub async fn id(&self) -> Id {
        let (sink, events) = Id::channel();
        let cm = self.provider.create_id(sink).await.unwrap();
        Id { cm, events }
    }

    /// An id that holds a free port, and does not listen.
    pub async fn bound(&self) -> (Id, SocketAddr) {
        let id = self.id().await;
        id.cm.bind((self.ip, 0).into()).await.unwrap();
        let addr = id.cm.local_addr().expect("a bound id has an address");
        (id, addr)
    }

    pub async fn listen(&self) -> (Id, SocketAddr) {
        let (id, addr) = self.bound().await;
        id.cm.listen().await.unwrap();
        (id, addr)
    }

    /// An id that is ready for its queue pair.
    pub async fn route_to(&self, addr: SocketAddr) -> Id {
        let mut id = self.id().await;
        id.cm.resolve_addr(None, addr, PATIENCE).await.unwrap();
        let event = id.event().await;
        assert!(matches!(event, CmEvent::AddrResolved), "{event:?}");
        let path = PathParams {
            ack_timeout: 18,
            type_of_service: None,
        };
        id.cm.set_path(path).await.unwrap();
        id.cm.resolve_route(PATIENCE).await.unwrap();
        let event = id.event().await;
        assert!(matches!(event, CmEvent::RouteResolved), "{event:?}");
        id
    }

    /// An end that has asked `addr` for a connection.
    pub async fn dial(&self, addr: SocketAddr, params: ConnectParams) -> End {
        let client = End::new(self.route_to(addr).await).await;
        client.id.cm.connect(params).await.unwrap();
        client
    }

    pub async fn pair(&self) -> Pair {
        self.pair_with(params(4, 4), params(4, 4)).await
    }

    pub async fn pair_with(&self, connect: ConnectParams, accept: ConnectParams) -> Pair {
        let (listener, addr) = self.listen().await;
        Pair::accept(listener, self.dial(addr, connect).await, accept).await
    }
}

impl Pair {
    /// Accepts the request of `client`. The connection outlives the listener.
    pub async fn accept(mut listener: Id, mut client: End, params: ConnectParams) -> Self {
        let (id, request) = listener.request().await;
        let mut server = End::new(id).await;
        server.id.cm.accept(params).await.unwrap();
        let reply = client.id.established().await;
        server.id.established().await;
        Self {
            client,
            server,
            request,
            reply,
        }
    }
}
