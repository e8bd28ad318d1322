//! `mirror ADDR`: our end of `cargo xtask interop`. It sends each message back, reversed.

use std::env;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use tokio_rdma::{Endpoint, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let addr = env::args().nth(1).context("usage: mirror ADDR")?;
    let options = Options::new().receive_pool(4, 1 << 16);
    let endpoint = Endpoint::builder().options(options).build()?;
    let mut listener = endpoint.listen(addr).await?;
    println!("listening on {}", listener.local_addr());
    while let Some(request) = listener.try_next().await? {
        let connection = request.accept().await?;
        // The client judges the exchange, and leaves when it likes.
        while let Ok(message) = connection.recv().await {
            let reversed = Vec::from_iter(message.iter().rev().copied());
            let _ = connection.send_slice(&reversed).await;
        }
    }
    Ok(())
}
