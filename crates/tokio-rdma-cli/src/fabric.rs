//! The choice of fabric and device.

use std::env;
use std::sync::OnceLock;

use tokio_rdma::names::Client;
use tokio_rdma::{Endpoint, Fabric, Options};

use crate::exit::Failure;
use crate::{address, output};

/// What `--device` names.
pub static DEVICE: OnceLock<Option<String>> = OnceLock::new();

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
    let mut builder = Endpoint::builder().fabric(fabric).options(options);
    if let Some(Some(name)) = DEVICE.get() {
        builder = builder.device(name);
    }
    let endpoint = builder.build()?;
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
    let endpoint = open(flag, Options::new())?;
    Ok(Client::connect(&endpoint, address::of_peer(&endpoint, addr)?).await?)
}
