//! From a name to its addresses.

use std::io;
use std::net::SocketAddr;

use tokio::net::{ToSocketAddrs, lookup_host};
use tokio::runtime;

use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::runtime::Runtime;

/// The addresses to connect to, found within the options' `connect_timeout`.
pub(crate) async fn resolve(
    endpoint: &Endpoint,
    addr: impl ToSocketAddrs,
    options: &Options,
) -> Result<Vec<SocketAddr>> {
    let runtime = endpoint.runtime()?;
    let lookup = runtime.enter(look_up(addr));
    let found = runtime.timeout(options.connect_timeout, lookup).await?;
    let waiting_for = "the name lookup: check the resolver";
    found.unwrap_or_else(|| Err(timed_out(options, waiting_for).context("cannot connect")))
}

pub(super) fn timed_out(options: &Options, waiting_for: &str) -> Error {
    let message = format!(
        "timed out after {:?} (`Options::connect_timeout`) waiting for {waiting_for}",
        options.connect_timeout
    );
    Error::new(ErrorKind::TimedOut, message)
}

/// Gives at least one address. It needs no runtime.
pub(crate) async fn look_up(addr: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let lookup = async { lookup_host(addr).await.map(Vec::from_iter) };
    let found = match Runtime::try_current() {
        Some(runtime) => runtime.enter(lookup).await,
        None => BlockingPool::run(lookup).await,
    };
    let found = found.map_err(|os| {
        let kind = match os.kind() {
            io::ErrorKind::InvalidInput => ErrorKind::InvalidInput,
            _ => ErrorKind::Unreachable,
        };
        let message = format!(
            "cannot look the address up ({os}): write it as HOST:PORT, with a host that resolves"
        );
        Error::new(kind, message).with_source(os)
    })?;
    match found.is_empty() {
        true => Err(Error::invalid_input("the name has no address")),
        false => Ok(found),
    }
}

/// A runtime for a caller that has none, because Tokio looks names up on a runtime's blocking pool.
struct BlockingPool(Option<runtime::Runtime>);

impl BlockingPool {
    async fn run<T>(lookup: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        let runtime = runtime::Builder::new_current_thread().build()?;
        let (handle, _pool) = (runtime.handle().clone(), Self(Some(runtime)));
        Runtime::new(handle).enter(lookup).await
    }
}

impl Drop for BlockingPool {
    /// Does not wait for a lookup that is still running.
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
