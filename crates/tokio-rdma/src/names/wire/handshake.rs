//! The private data of a connect, an accept and a reject.

use std::time::Duration;

use super::fields::{Decoder, put_millis};
use super::invalid;
use crate::base::error::{Error, ErrorKind, Result};

const MAGIC: [u8; 8] = *b"RDMANAME";
const VERSION: u16 = 1;

/// Marks the optional part of a request to connect, in which a client says who it is.
const CLIENT_TAG: [u8; 4] = *b"CLID";
/// The bit by which an accept says that the owner takes a Watch.
const SENDS_NOTICES: u8 = 1;
/// The bit by which an accept says that the owner has a store, and that a [`Trust`] follows.
const HAS_STORE: u8 = 2;
/// Takes the place of [`CLIENT_TAG`] when a client connects to apply to a gate.
const APPLICATION_TAG: [u8; 4] = *b"AUTH";
/// Where a request to connect has its [`Pass`].
const PASS_OFFSET: usize = 40;

/// A random number with which a gate lets one request to connect through.
pub(crate) type Pass = [u8; 16];

/// A random number that tells a directory from all others, and so shows a restart of its owner.
pub(crate) type Incarnation = [u8; 16];

/// Tells the connections of one reconnecting client from those of others, and puts them in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId {
    /// A random number that the client keeps.
    pub(crate) client: [u8; 16],
    /// Higher in each attempt to connect.
    pub(crate) generation: u64,
}

/// What an accept says about the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Welcome {
    pub(crate) incarnation: Incarnation,
    pub(crate) sends_notices: bool,
    /// There is one if the owner has a store.
    pub(crate) trust: Option<Trust>,
}

/// How long an owner's life is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Trust {
    /// Just after a confirmation.
    pub(crate) period: Duration,
    /// Now.
    pub(crate) left: Duration,
}

/// The private data of a request to connect: the oldest and the newest version that the client
/// speaks, who it is if it reconnects, and the pass that a gate has given it.
pub(crate) fn hello(id: Option<ConnectionId>, pass: Option<Pass>) -> Vec<u8> {
    let mut out = [&MAGIC[..], &VERSION.to_be_bytes(), &VERSION.to_be_bytes()].concat();
    if let Some(ConnectionId { client, generation }) = id {
        out.extend([&CLIENT_TAG[..], &client, &generation.to_be_bytes()].concat());
    }
    if let Some(pass) = pass {
        out.resize(PASS_OFFSET, 0);
        out.extend(pass);
    }
    out
}

/// The private data with which a client connects to apply to a gate.
pub(crate) fn application() -> Vec<u8> {
    [&hello(None, None)[..], &APPLICATION_TAG].concat()
}

pub(crate) fn is_applying(hello: &[u8]) -> bool {
    (hello.get(MAGIC.len() + 4..)).is_some_and(|rest| rest.starts_with(&APPLICATION_TAG))
}

/// The pass in a [`hello`]. Zeros are padding.
pub(crate) fn read_pass(hello: &[u8]) -> Option<Pass> {
    let pass = Decoder(hello.get(PASS_OFFSET..)?).array().ok();
    pass.filter(|pass| *pass != Pass::default())
}

/// Who a [`hello`] says that it is from, if it does.
pub(crate) fn read_connection_id(hello: &[u8]) -> Option<ConnectionId> {
    let after_versions = hello.get(MAGIC.len() + 4..)?;
    let mut decoder = Decoder(after_versions.strip_prefix(&CLIENT_TAG)?);
    Some(ConnectionId {
        client: decoder.array().ok()?,
        generation: decoder.u64().ok()?,
    })
}

/// The private data of an accept.
pub(crate) fn welcome(incarnation: Incarnation, trust: Option<Trust>) -> Vec<u8> {
    let flags = SENDS_NOTICES | trust.map_or(0, |_| HAS_STORE);
    let mut out = [&MAGIC[..], &VERSION.to_be_bytes(), &incarnation, &[flags]].concat();
    if let Some(Trust { period, left }) = trust {
        put_millis(&mut out, period);
        put_millis(&mut out, left);
    }
    out
}

/// The private data of a reject: the owner's versions, and a line for whoever prints it.
pub(crate) fn farewell() -> Vec<u8> {
    [&hello(None, None)[..], b"named objects: use names::Client"].concat()
}

/// Checks that a [`hello`] or a [`farewell`] has a version in common with this end.
pub(crate) fn check_versions(data: &[u8]) -> Result<()> {
    let Some(mut decoder) = data.strip_prefix(&MAGIC).map(Decoder) else {
        return Err(invalid("the peer is not a client of named objects"));
    };
    let (oldest, newest) = (decoder.u16()?, decoder.u16()?);
    match (oldest..=newest).contains(&VERSION) {
        true => Ok(()),
        false => Err(other_version(&format!("versions {oldest} to {newest}"))),
    }
}

pub(crate) fn read_welcome(data: &[u8]) -> Result<Welcome> {
    let Some(mut decoder) = data.strip_prefix(&MAGIC).map(Decoder) else {
        return Err(invalid(
            "the peer accepts connections but publishes no named objects: it has to serve a \
             `names::Directory`, as `tokio-rdma serve` does",
        ));
    };
    match decoder.u16()? {
        VERSION => {
            let (incarnation, flags) = (decoder.array()?, decoder.u8().unwrap_or(0));
            let trust = (flags & HAS_STORE != 0).then(|| decoder.trust());
            Ok(Welcome {
                incarnation,
                sends_notices: flags & SENDS_NOTICES != 0,
                trust: trust.transpose()?,
            })
        }
        version => Err(other_version(&format!("version {version}"))),
    }
}

fn other_version(theirs: &str) -> Error {
    let message = format!(
        "the peer speaks {theirs} of the format of named objects, and this end version {VERSION}: \
         upgrade the older one"
    );
    Error::new(ErrorKind::Unsupported, message)
}
