//! The choice of fabric and device, and the way to an owner.

use std::env;
use std::sync::OnceLock;
use std::time::Duration;

use tokio_rdma::names::{Client, ClientBuilder};
use tokio_rdma::{Endpoint, Fabric, Options};

use crate::address::Owners;
use crate::exit::Failure;
use crate::{output, secret};

/// How long the forms that ride out a restart do without an owner: a minute, and time for the next
/// one to wait out the last and be found.
pub const OUTAGE: Duration = Duration::from_secs(70);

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

/// The settings of a client that has the secret, if one was given.
pub fn client_builder(endpoint: &Endpoint) -> ClientBuilder {
    let builder = Client::builder(endpoint);
    match secret::get() {
        Some(secret) => builder.secret(secret),
        None => builder,
    }
}

/// Connects to the named objects of whichever owner serves.
pub async fn client(flag: Fabric, owners: &Owners) -> Result<Client, Failure> {
    let endpoint = open(flag, Options::new())?;
    let owners = owners.of_peers(&endpoint)?;
    Ok(client_builder(&endpoint).connect_any(owners).await?)
}
