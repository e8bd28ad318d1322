//! Clients that contend for one lock, give up waiting, and die with their process.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokio::time::{sleep, timeout};
use tokio_rdma::Endpoint;
use tokio_rdma::names::{Client, Counter, Directory};
use tokio_rdma::sync::{Mutex, MutexGuard};

use crate::tally::{Count, TALLY};

const LOCK: &str = "lock";
/// The highest token that any holder has shown.
const LATEST: &str = "latest";
const LEASE: Duration = Duration::from_secs(2);

/// Starts the lock's owner, and gives its address.
pub async fn serve(endpoint: &Endpoint) -> Result<SocketAddr> {
    let directory = Directory::new(endpoint)?;
    directory.publish_lock(LOCK).await?;
    directory.publish_counter(LATEST, 0).await?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let addr = listener.local_addr();
    tokio::spawn(directory.serve(listener));
    Ok(addr)
}

#[derive(Debug)]
pub struct Contender {
    lock: Mutex,
    latest: Counter,
}

impl Contender {
    pub async fn connect(endpoint: &Endpoint, owner: SocketAddr) -> tokio_rdma::Result<Self> {
        let client = Client::builder(endpoint).reconnect(true);
        let client = client.connect(owner).await?;
        Ok(Self {
            lock: client.open_lock(LOCK).await?.with_lease(LEASE)?,
            latest: client.open_counter(LATEST).await?,
        })
    }

    /// Waits for as long as it takes, and fails on any error.
    pub async fn take_turn(&self) -> Result<()> {
        self.check(self.lock.lock().await?).await
    }

    /// Contends for ever, through any fault. It fails only if two have held the lock at once.
    pub async fn run(endpoint: &Endpoint, owner: SocketAddr) -> Result<()> {
        let contender = loop {
            match Self::connect(endpoint, owner).await {
                Ok(contender) => break contender,
                Err(_) => sleep(Duration::from_millis(50)).await,
            }
        };
        loop {
            let patience = Duration::from_millis(1 << fastrand::u8(..12));
            match timeout(patience, contender.lock.lock()).await {
                Ok(Ok(guard)) => contender.check(guard).await?,
                Ok(Err(_)) => sleep(Duration::from_millis(50)).await,
                Err(_) => TALLY.add(Count::AbandonedWaits, 1),
            }
        }
    }

    /// While a lease lasts, nobody can have shown its token or a later one.
    async fn check(&self, guard: MutexGuard) -> Result<()> {
        sleep(Duration::from_millis(fastrand::u64(..20))).await;
        let token = guard.fencing_token();
        if let Ok(latest) = self.latest.fetch_max(token + 1).await
            && guard.is_held()
        {
            ensure!(latest <= token, "{token} and {} overlap", latest - 1);
            TALLY.add(Count::Grants, 1);
        }
        Ok(())
    }
}
