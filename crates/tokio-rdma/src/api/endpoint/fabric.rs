//! Which kind of device an endpoint uses.

use std::env::{self, VarError};
use std::sync::Arc;
use std::{fmt, str};

use tokio_rdma_device::Provider;

use crate::base::capability::reachable_ip;
use crate::base::choice::parse_choice;
use crate::base::error::{Error, ErrorKind, Result};

const VARIABLE: &str = "TOKIO_RDMA_FABRIC";

/// The kind of device that an endpoint uses. Both ends of a connection must use the same.
///
/// It parses from and prints as `verbs`, `soft` or `auto`, which are also the values of the
/// environment variable `TOKIO_RDMA_FABRIC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fabric {
    /// The kernel's RDMA stack, through libibverbs and librdmacm: a card, or Soft-RoCE.
    Verbs,
    /// This crate's software device, over TCP. It needs no privileges and no system package.
    Soft,
    /// What `TOKIO_RDMA_FABRIC` names, if it names one of the others. Else verbs, if a device has
    /// an active port with an address, and else the software device. The choice is logged.
    Auto,
}

impl Fabric {
    const NAMES: [(Self, &str); 3] = [
        (Self::Verbs, "verbs"),
        (Self::Soft, "soft"),
        (Self::Auto, "auto"),
    ];

    fn from_env() -> Result<Option<Self>> {
        match env::var(VARIABLE) {
            Err(VarError::NotPresent) => Ok(None),
            Ok(text) if text.is_empty() => Ok(None),
            Ok(text) => text.parse().map(Some),
            Err(VarError::NotUnicode(text)) => text.to_string_lossy().parse().map(Some),
        }
        .map_err(|error: Error| error.context(VARIABLE))
    }

    /// Opens the fabric that the builder or else the environment names, and says which that was.
    pub(super) fn open(chosen: Option<Self>) -> Result<(Self, Arc<dyn Provider>)> {
        let fabric = match chosen {
            Some(fabric @ (Self::Verbs | Self::Soft)) => fabric,
            _ => Self::from_env()?.or(chosen).unwrap_or(Self::Verbs),
        };
        let verbs = || tokio_rdma_verbs::open().map(|provider| (Self::Verbs, provider));
        let soft = || tokio_rdma_soft::open().map(|provider| (Self::Soft, provider));
        match fabric {
            Self::Soft => soft().map_err(Error::from_device),
            Self::Verbs => verbs().map_err(|mut error| {
                error.message += "; or use the software device, with TOKIO_RDMA_FABRIC=soft or \
                                  `Endpoint::builder().fabric(Fabric::Soft)`";
                Error::from_device(error)
            }),
            Self::Auto => {
                let usable = verbs().map_err(Error::from_device).and_then(|opened| {
                    local_ip(&*opened.1)?;
                    Ok(opened)
                });
                match usable {
                    Ok(opened) => {
                        tracing::info!("fabric auto: using verbs");
                        Ok(opened)
                    }
                    Err(reason) => {
                        tracing::warn!(%reason, "fabric auto: using the software device over TCP");
                        soft().map_err(Error::from_device)
                    }
                }
            }
        }
    }
}

/// An address of the first device that has one. Cards come before software devices.
pub(super) fn local_ip(provider: &dyn Provider) -> Result<std::net::IpAddr> {
    let mut devices = provider.devices();
    devices.sort_by_key(|device| device.info().engine != tokio_rdma_device::Engine::Hardware);
    devices.iter().find_map(|device| reachable_ip(device.info())).ok_or_else(|| {
        Error::new(
            ErrorKind::AddrNotAvailable,
            "no RDMA device has an active port with an IP address: see `rdma link`, and bring its \
             interface up with `ip addr add` and `ip link set`",
        )
    })
}

impl fmt::Display for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl str::FromStr for Fabric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice(text, "fabric", &Self::NAMES)
    }
}
