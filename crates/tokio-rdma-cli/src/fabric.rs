//! The choice of fabric.

use std::env;

use tokio_rdma::names::Client;
use tokio_rdma::{Endpoint, Fabric, Options};

use crate::exit::Failure;
use crate::output;

/// What `--fabric` says, or `TOKIO_RDMA_FABRIC` where that is `auto`.
pub fn chosen(flag: Fabric) -> Result<Fabric, Failure> {
    match env::var_os("TOKIO_RDMA_FABRIC") {
        Some(name) if flag == Fabric::Auto && !name.is_empty() => {
            let fabric = name.to_string_lossy().parse::<Fabric>();
            fabric.map_err(|error| Failure::new(format_args!("TOKIO_RDMA_FABRIC: {error}")))
        }
        _ => Ok(flag),
    }
}

/// Opens an endpoint, and warns if it is on the software device without having been told to be.
pub fn open(flag: Fabric, options: Options) -> Result<Endpoint, Failure> {
    let fabric = chosen(flag)?;
    let endpoint = Endpoint::builder()
        .fabric(fabric)
        .options(options)
        .build()?;
    if fabric == Fabric::Auto && endpoint.fabric() == Fabric::Soft {
        output::note(
            "no usable RDMA device, so this uses the software device over TCP: `tokio-rdma doctor` \
             says why, and `--fabric soft` silences this",
        );
    }
    Ok(endpoint)
}

/// Connects to the named objects at `addr`.
pub async fn client(flag: Fabric, addr: &str) -> Result<Client, Failure> {
    Ok(Client::connect(&open(flag, Options::new())?, addr).await?)
}
