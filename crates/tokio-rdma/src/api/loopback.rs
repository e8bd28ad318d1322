//! The owner's connection to its own region.

use futures::TryStreamExt;
use futures::future::try_join;
use tokio::sync::Mutex;
use tokio_rdma_device::DeviceInfo;

use crate::api::connection::{Connection, WeakConnection};
use crate::api::endpoint::Endpoint;
use crate::api::shared_region::SharedRegion;
use crate::base::capability::reachable_ip;
use crate::base::error::{Error, ErrorKind, Result, explain};

/// Makes and remembers a connection from a device to itself, on which one region is offered.
#[derive(Debug)]
pub(crate) struct Loopback {
    endpoint: Endpoint,
    /// Weak, because the connection keeps the region alive, and the region holds this.
    connection: Mutex<WeakConnection>,
}

impl Loopback {
    pub(crate) fn new(endpoint: &Endpoint) -> Self {
        Self {
            endpoint: endpoint.clone(),
            connection: Mutex::default(),
        }
    }

    /// The connection, through `home` if the region is tied to a device already.
    pub(crate) async fn connect(
        &self,
        region: &SharedRegion,
        home: Option<&DeviceInfo>,
    ) -> Result<Connection> {
        let mut known = self.connection.lock().await;
        if let Some(connection) = known.upgrade().filter(|connection| !connection.is_closed()) {
            return Ok(connection);
        }
        // Boxed, because it is large, and because accepting it shares the region in turn.
        let made = Box::pin(self.make(region, home)).await;
        let connection =
            made.map_err(|error| error.context("cannot connect the owner to its region"))?;
        *known = connection.downgrade();
        Ok(connection)
    }

    /// Other hosts can reach the listener for the moment that it lives, so it accepts only the
    /// request that carries a secret which never leaves this one.
    async fn make(&self, region: &SharedRegion, home: Option<&DeviceInfo>) -> Result<Connection> {
        let ip = match home.and_then(reachable_ip) {
            Some(ip) => ip,
            None => self.endpoint.local_ip()?,
        };
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).map_err(|error| {
            Error::new(
                ErrorKind::Other,
                format!("the system gave no random bytes ({error})"),
            )
        })?;

        let private = self.endpoint.private_twin()?;
        let options = private.options().keep_alive(None);
        let mut listener = private.listen((ip, 0)).await?;
        let asking = options.clone().source(ip).private_data(secret);
        let connecting = private.connect_with(listener.local_addr(), &asking);
        let accepting = async {
            while let Some(request) = listener.try_next().await? {
                if request.private_data().starts_with(&secret) {
                    return request.accept_with(&options).offer(region).await;
                }
            }
            Err(explain::device_removed())
        };
        let (responder, requester) = try_join(accepting, connecting).await?;
        // Not `responder.closed()`: with no keep-alive, a lost disconnect would keep it for ever.
        let ended = requester.ended();
        tokio::spawn(async move {
            ended.await;
            drop(responder);
        });
        Ok(requester)
    }
}
