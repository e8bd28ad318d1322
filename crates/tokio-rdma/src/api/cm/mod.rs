//! The connection manager, for those who drive it themselves.
//!
//! [`Endpoint::connect`](crate::Endpoint::connect) and [`Endpoint::listen`](crate::Endpoint::listen)
//! are built on this module, and are all that most programs need. Here each step is a call on an
//! [`Id`], whose result arrives on an [`EventChannel`], as in rdma_cm(7).
//!
//! ```
//! use futures::StreamExt;
//! use tokio_rdma::cm::{EventChannel, EventKind};
//! # use tokio_rdma::{Endpoint, Fabric};
//! # #[tokio::main] async fn main() -> tokio_rdma::Result<()> {
//! # let endpoint = Endpoint::builder().fabric(Fabric::Soft).build()?;
//! # let mut listener = endpoint.listen("127.0.0.1:0").await?;
//! # let server = listener.local_addr();
//! # tokio::spawn(async move { listener.next().await.unwrap()?.accept().await?.closed().await; tokio_rdma::Result::<()>::Ok(()) });
//!
//! let options = endpoint.options();
//! let mut events = EventChannel::new(&endpoint);
//! let mut id = events.create_id().await?;
//! id.resolve_addr(server, &options).await?;
//! while let Some(event) = events.next().await {
//!     match event.into_kind() {
//!         EventKind::AddrResolved => id.resolve_route(&options).await?,
//!         EventKind::RouteResolved => id.connect(&options).await?,
//!         EventKind::Established => break,
//!         other => other.error().cloned().map_or(Ok(()), Err)?,
//!     }
//! }
//! let connection = id.established().await?;
//! assert_eq!(connection.peer_addr(), server);
//! # Ok(()) }
//! ```

mod channel;
mod connect;
mod event;
mod id;
mod resolve;
mod router;

pub use channel::EventChannel;
pub(crate) use connect::connect;
pub use event::{Event, EventKind, IdKey};
pub use id::Id;
pub(crate) use resolve::{look_up, resolve};
