//! The connection to a lock's owner, which rides out an outage of the link.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use tokio_rdma::names::Client;
use tokio_rdma::{Endpoint, Error, ErrorKind, Fabric, Options};

use crate::exit::Failure;
use crate::{address, fabric};

/// The pause between two checks on an owner that cannot be reached.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// How long an exit waits for the connection to close in order.
const LEAVE_TIMEOUT: Duration = Duration::from_millis(1500);

#[derive(Debug)]
pub struct Owner {
    pub client: Client,
    endpoint: Endpoint,
}

impl Owner {
    pub async fn connect(fabric: Fabric, addr: &str) -> Result<Self, Failure> {
        let endpoint = fabric::open(fabric, Options::new())?;
        let client = Client::builder(&endpoint)
            .reconnect(true)
            .connect(address::of_peer(&endpoint, addr)?)
            .await?;
        Ok(Self { client, endpoint })
    }

    /// Waits until the owner's host says that its program has ended. The lease is worth nothing
    /// then, because a new owner would grant the lock at once.
    pub async fn gone(&self) -> Error {
        loop {
            let connection = self.client.connection();
            connection.closed().await;
            if let Err(error) = Client::connect(&self.endpoint, connection.peer_addr()).await
                && error.kind() == ErrorKind::NotListening
            {
                return error.context("the lock's owner has gone");
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Closes the connection, which has the owner pass over this process if it is still waiting.
    pub async fn leave(self) {
        let _ = timeout(LEAVE_TIMEOUT, self.client.close()).await;
    }
}
