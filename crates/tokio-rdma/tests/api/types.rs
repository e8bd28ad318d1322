//! What the types promise to the compiler and to other error types.

use std::error::Error as _;
use std::fmt::Debug;
use std::io;

use tokio_rdma::*;

use crate::support::*;

/// That futures are `Send` is checked by every other test, whose whole body has to be.
#[test]
fn handles_cross_threads() {
    fn shared<T: Clone + Debug + Send + Sync + Unpin + 'static>() {}
    fn owned<T: Debug + Send + Sync + Unpin + 'static>() {}
    shared::<(
        Endpoint,
        Builder,
        Options,
        Connection,
        Device,
        Domain,
        Stats,
        Error,
    )>();
    shared::<(
        SharedRegion,
        RemoteRegion,
        RemoteAtomicU64,
        Descriptor,
        Access,
        Depths,
    )>();
    owned::<(
        Listener,
        Request,
        Accept,
        Buffer,
        BufferError,
        Message,
        Messages,
        Outputs,
    )>();
    owned::<(cm::EventChannel, cm::Id, cm::Event)>();
}

#[test]
fn an_error_converts_to_io_error_and_back_with_its_source() {
    run(async {
        let pair = pair().await?;
        let refused = pair
            .remote
            .read(4096, pair.client.buffer(1)?)
            .await
            .unwrap_err();
        assert_eq!(io::Error::from(refused).kind(), io::ErrorKind::InvalidInput);

        pair.server.close().await?;
        let cause = pair.client.closed().await;
        let error = pair.word().fetch_add(1).await.unwrap_err();
        assert_eq!(
            error.to_string(),
            format!("fetch_add failed (not applied): {cause}")
        );
        assert!(
            error.source().is_none(),
            "a report of the chain would say it twice"
        );
        let converted = io::Error::from(error.clone());
        assert_eq!(converted.kind(), io::ErrorKind::ConnectionReset);
        assert_eq!(converted.to_string(), error.to_string());
        assert_eq!(converted.downcast::<Error>().unwrap().kind(), Disconnected);
        Ok(())
    });
}

#[test]
fn a_program_can_make_errors_of_its_own() {
    let error = Error::new(NotFound, "no shard 7").context("cannot route");
    let (error, kept) = BufferError::new(error, [7]).into_parts();
    assert_eq!(error.to_string(), "cannot route: no shard 7");
    assert_eq!(
        (error.kind(), error.outcome(), kept),
        (NotFound, Outcome::NotApplied, [7])
    );
}
