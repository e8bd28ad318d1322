//! Which kind of device an endpoint uses.

use std::env::{self, VarError};
use std::{fmt, str};

use super::Devices;
use crate::base::choice::parse_choice;
use crate::base::error::{Error, Result};

const VARIABLE: &str = "TOKIO_RDMA_FABRIC";
const DEVICE_VARIABLE: &str = "TOKIO_RDMA_DEVICE";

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
    /// What `TOKIO_RDMA_FABRIC` names, if it names one of the others. Else verbs, if a device is
    /// [named](crate::Builder::device) or has an active port with an address, whether or not it has
    /// atomics. Else the software device. The choice is logged.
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

    /// Opens the fabric and the device that the builder, or else the environment, names.
    pub(super) fn open(chosen: Option<Self>, device: Option<String>) -> Result<(Self, Devices)> {
        let fabric = match chosen {
            Some(fabric @ (Self::Verbs | Self::Soft)) => fabric,
            _ => Self::from_env()?.or(chosen).unwrap_or(Self::Verbs),
        };
        let soft = |device| {
            let provider = tokio_rdma_soft::open().map_err(Error::from_device)?;
            Ok((Self::Soft, Devices::new(provider, device)?))
        };
        if fabric == Self::Soft {
            return soft(device);
        }
        let variable = env::var_os(DEVICE_VARIABLE).filter(|name| !name.is_empty());
        let device = device.or(variable.map(|name| name.to_string_lossy().into_owned()));
        if fabric == Self::Verbs || device.is_some() {
            let provider = tokio_rdma_verbs::open().map_err(|mut error| {
                error.message += "; or use the software device, with TOKIO_RDMA_FABRIC=soft or \
                                  `Endpoint::builder().fabric(Fabric::Soft)`";
                Error::from_device(error)
            })?;
            return Ok((Self::Verbs, Devices::new(provider, device)?));
        }
        let usable = tokio_rdma_verbs::open()
            .map_err(Error::from_device)
            .and_then(|provider| Devices::new(provider, None))
            .and_then(|devices| devices.default_ip().and(Ok(devices)));
        match usable {
            Ok(devices) => {
                tracing::info!("fabric auto: using verbs");
                Ok((Self::Verbs, devices))
            }
            Err(reason) => {
                tracing::warn!(%reason, "fabric auto: using the software device over TCP");
                soft(None)
            }
        }
    }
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
