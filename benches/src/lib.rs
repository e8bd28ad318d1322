//! What the benchmarks share.

pub mod instant;

use std::net::SocketAddr;

use futures::TryStreamExt;
use tokio_rdma::{Access, Endpoint, SharedRegion};

/// Listens on an address of `endpoint`'s own, and offers every client the same word, from a task
/// that lasts as long as the runtime.
pub async fn offer_word(endpoint: &Endpoint) -> tokio_rdma::Result<SocketAddr> {
    offer(endpoint, endpoint.share(8, Access::ATOMIC)?).await
}

/// Like [`offer_word`], for any region.
pub async fn offer(endpoint: &Endpoint, region: SharedRegion) -> tokio_rdma::Result<SocketAddr> {
    let mut listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let addr = listener.local_addr();
    tokio::spawn(async move {
        while let Ok(Some(request)) = listener.try_next().await {
            let accepting = request.accept().offer(&region);
            tokio::spawn(async { Some(accepting.await.ok()?.closed().await) });
        }
    });
    Ok(addr)
}
