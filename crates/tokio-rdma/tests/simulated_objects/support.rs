//! An owner on a simulated network.

use std::time::Duration;

use tokio::runtime::Builder;
use tokio::time::timeout;
use tokio_rdma::names::Client;
use tokio_rdma::testing::{Host, Network};
use tokio_rdma::{Options, Result};

pub use crate::objects::*;

/// A simulated network with an owner on it.
pub struct World {
    pub network: Network,
    pub host: Host,
    pub owner: Owner,
}

impl World {
    /// A reconnecting client on a new host, which finds a dead link within 300 ms.
    pub async fn join(&self) -> Result<(Host, Client)> {
        let host = self.network.host();
        let options = Options::new().ack_timeout(ms(30)).connect_timeout(ms(500));
        let builder = Client::builder(&host.endpoint()).options(options);
        Ok((
            host,
            builder.reconnect(true).connect(self.owner.addr).await?,
        ))
    }
}

/// Runs `test` once for each seed, on a paused clock.
pub fn simulate(
    seeds: impl IntoIterator<Item = u64> + Send + 'static,
    test: impl AsyncFn(World) -> Result<()> + Send + Sync + Clone + 'static,
) {
    for seed in seeds {
        let test = test.clone();
        within(DEADLINE, move || {
            let mut builder = Builder::new_current_thread();
            let runtime = builder.enable_all().start_paused(true).build().unwrap();
            runtime.block_on(async {
                let network = Network::new(seed);
                let host = network.host();
                let addr = (host.ip(), 7471).into();
                let owner = Owner::start_at(&host.endpoint(), addr).await.unwrap();
                let world = World {
                    network: network.clone(),
                    host,
                    owner,
                };
                let ended = timeout(Duration::from_secs(600), test(world)).await;
                ended.expect("something waits for ever").unwrap();
            });
        });
    }
}
