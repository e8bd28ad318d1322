//! Runtimes, endpoints and connections on the fabric under test.

use test_support::{Process, rerun};
use tokio::runtime::{self, Runtime};
pub use tokio_rdma::ErrorKind::*;
use tokio_rdma::{Access, Builder, Endpoint, Fabric, Options, Result};

pub use crate::common::*;

pub fn current_thread() -> Runtime {
    runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap()
}

pub fn multi_thread() -> Runtime {
    runtime::Builder::new_multi_thread()
        .worker_threads(3)
        .enable_all()
        .build()
        .unwrap()
}

/// Runs a test on a current-thread runtime, under the deadline.
pub fn run(test: impl Future<Output = Result<()>> + Send + 'static) {
    run_on(current_thread, test);
}

pub fn run_on(runtime: fn() -> Runtime, test: impl Future<Output = Result<()>> + Send + 'static) {
    within(DEADLINE, move || runtime().block_on(test).unwrap());
}

/// Runs the calling test again in a process of its own, which sees these `variables`, and gives it
/// the body. For tests of what belongs to a whole process.
pub fn in_own_process(variables: &[(&str, &str)], test: impl FnOnce() + Send + 'static) {
    let Some(mut child) = rerun(&[]) else {
        return within(DEADLINE, test);
    };
    child.envs(variables.iter().copied());
    Process::run(child).assert_test_passed();
}

pub fn fabric() -> Fabric {
    test_support::fabric()
}

pub fn builder() -> Builder {
    Endpoint::builder().fabric(fabric())
}

pub fn endpoint() -> Endpoint {
    builder().build().unwrap()
}

/// A connection with the defaults, and a page with all rights.
pub async fn pair() -> Result<Pair> {
    pair_with(Options::new(), Options::new()).await
}

pub async fn pair_with(client: Options, server: Options) -> Result<Pair> {
    pair_on(&endpoint(), 4096, all_rights(), client, server).await
}

pub async fn pair_sharing(len: usize, access: Access) -> Result<Pair> {
    pair_on(&endpoint(), len, access, Options::new(), Options::new()).await
}

/// The client is on `client_endpoint`, and the server on an endpoint of its own.
pub async fn pair_on(
    client_endpoint: &Endpoint,
    len: usize,
    access: Access,
    client: Options,
    server: Options,
) -> Result<Pair> {
    let owner = endpoint();
    let region = owner.share(len, access)?;
    Pair::connect(
        client_endpoint,
        &client,
        &mut listen(&owner).await?,
        &server,
        &region,
    )
    .await
}

/// A pair whose server has posted no receive, so that a SEND holds up all that is behind it until
/// [`release`] is called. Of that, the device holds up to `queue_depth` requests.
pub async fn stallable_pair(queue_depth: u32) -> Result<Pair> {
    pair_with(
        Options::new().send_queue_depth(queue_depth),
        Options::new().receive_slots(4),
    )
    .await
}

/// Lets one stalled SEND through.
pub async fn release(pair: &Pair) -> Result<()> {
    Ok(pair.server.post_receive(pair.server.buffer(4096)?).await?)
}
