//! What the benchmarks share.

pub mod heap;
pub mod instant;

use std::net::SocketAddr;

use futures::TryStreamExt;
use tokio_rdma::{Endpoint, Listener, SharedRegion};

/// Offers `region` to every client of `listener`, from a task, until the runtime ends.
pub fn offer(mut listener: Listener, region: SharedRegion) -> SocketAddr {
    let addr = listener.local_addr();
    tokio::spawn(async move {
        while let Ok(Some(request)) = listener.try_next().await {
            let accepting = request.accept().offer(&region);
            tokio::spawn(async { Some(accepting.await.ok()?.closed().await) });
        }
    });
    addr
}

/// Listens on an address of `endpoint`'s own, and offers every client the same word.
pub async fn offer_word(endpoint: &Endpoint) -> tokio_rdma::Result<SocketAddr> {
    let word = endpoint.share(8, tokio_rdma::Access::ATOMIC)?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    Ok(offer(listener, word))
}
