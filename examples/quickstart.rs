//! An owner and a client in one process.
use tokio_rdma::{Access, Endpoint, Fabric};

#[tokio::main]
async fn main() -> tokio_rdma::Result<()> {
    // An RDMA device if there is one, else the software device.
    let endpoint = Endpoint::builder().fabric(Fabric::Auto).build()?;
    let counter = endpoint.share(8, Access::ATOMIC)?;
    let mut listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let (client, _owner) = tokio::try_join!(endpoint.connect(listener.local_addr()), async {
        let request = listener.next_request().await?;
        request.accept().offer(&counter).await
    })?;

    // The client could be on any host. The owner's code takes no part in this.
    let remote = client.offered_region()?.atomic_u64(0)?;
    for _ in 0..3 {
        println!("prior value: {}", remote.fetch_add(1).await?);
    }
    println!("{} on {}", counter.load_u64(0)?, endpoint.fabric());
    Ok(())
}
