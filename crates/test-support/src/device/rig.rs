//! Two hosts, and connections between them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use tokio_rdma_device::{
    CmEvent, ConnectParams, Depths, Device, Greeting, PathParams, Provider, QueueSizes,
};

use super::{End, Id, SIZES};
use crate::PATIENCE;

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

/// Private data as it arrives: filled up with zeros to `len` bytes.
pub fn padded(data: &[u8], len: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.resize(len, 0);
    data
}

/// An established connection.
#[derive(Debug)]
pub struct Pair {
    pub client: End,
    pub server: End,
    /// What the server was told.
    pub request: Greeting,
    /// What the client was told.
    pub reply: Greeting,
}

/// Where the two ends of a connection live, and how they are made.
#[derive(Clone, Debug)]
pub struct Rig {
    pub client: Arc<dyn Provider>,
    pub server: Arc<dyn Provider>,
    /// The server's device, and its address there.
    pub device: Arc<dyn Device>,
    pub ip: IpAddr,
    pub ack_timeout: u8,
    pub sizes: QueueSizes,
    /// The capacity of each end's completion queue.
    pub completions: u32,
}

impl Rig {
    pub fn on_one_host(provider: Arc<dyn Provider>) -> Self {
        Self::between(Arc::clone(&provider), provider)
    }

    pub fn between(client: Arc<dyn Provider>, server: Arc<dyn Provider>) -> Self {
        let reachable = server.devices().into_iter().find_map(|device| {
            let mut ports = device.info().ports.iter().filter(|port| port.active);
            let ip = *ports.find_map(|port| port.addresses.first())?;
            Some((device, ip))
        });
        let (device, ip) = reachable.expect("no device has an active port with an address");
        Self {
            client,
            server,
            device,
            ip,
            ack_timeout: 18,
            sizes: SIZES,
            completions: 256,
        }
    }

    /// Gives `id` its queue pair.
    pub async fn end(&self, id: Id) -> End {
        End::new(id, self.sizes, self.completions).await
    }

    /// An id that holds a free port, and does not listen.
    pub async fn bound(&self) -> (Id, SocketAddr) {
        let id = Id::new(&*self.server).await;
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
        let mut id = Id::new(&*self.client).await;
        id.cm.resolve_addr(None, addr, PATIENCE).await.unwrap();
        let event = id.event().await;
        assert!(matches!(event, CmEvent::AddrResolved), "{event:?}");
        let path = PathParams {
            ack_timeout: self.ack_timeout,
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
        let client = self.end(self.route_to(addr).await).await;
        client.id.cm.connect(params).await.unwrap();
        client
    }

    /// An end that has accepted the listener's next request, and what that request said.
    pub async fn accept(&self, listener: &mut Id, params: ConnectParams) -> (End, Greeting) {
        let (id, request) = listener.request().await;
        let server = self.end(id).await;
        server.id.cm.accept(params).await.unwrap();
        (server, request)
    }

    /// Accepts the request of `client`, and waits until both ends are established.
    pub async fn establish(
        &self,
        listener: &mut Id,
        mut client: End,
        params: ConnectParams,
    ) -> Pair {
        let (mut server, request) = self.accept(listener, params).await;
        let reply = client.id.established().await;
        server.id.established().await;
        Pair {
            client,
            server,
            request,
            reply,
        }
    }

    /// The client's and the server's end of a new connection.
    pub async fn connect(&self) -> (End, End) {
        self.pair().await.ends()
    }

    /// The same, through a listener that is at `addr` already.
    pub async fn connect_to(&self, listener: &mut Id, addr: SocketAddr) -> (End, End) {
        let client = self.dial(addr, params(4, 4)).await;
        self.establish(listener, client, params(4, 4)).await.ends()
    }

    pub async fn pair(&self) -> Pair {
        self.pair_with(params(4, 4), params(4, 4)).await
    }

    /// The connection outlives its listener.
    pub async fn pair_with(&self, connect: ConnectParams, accept: ConnectParams) -> Pair {
        let (mut listener, addr) = self.listen().await;
        let client = self.dial(addr, connect).await;
        self.establish(&mut listener, client, accept).await
    }
}

impl Pair {
    /// The client's end, and the server's.
    pub fn ends(self) -> (End, End) {
        (self.client, self.server)
    }
}
