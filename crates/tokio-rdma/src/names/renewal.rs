//! Keeps a client's knowledge of its owner's validity up to date.

use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::validity::Validity;
use crate::base::error::{Error, ErrorKind};

/// Calls `ask` for the time that is left, after each third of it. `period` is the most that can be.
///
/// If it `gives_up`, it ends once the validity has run out and the owner has had time to renew it. A
/// paused owner's device keeps the connection alive, so nothing else would send the client on.
pub(super) async fn keep_valid<F: Future<Output = Duration>>(
    validity: &Validity,
    period: Duration,
    gives_up: bool,
    ask: impl Fn() -> F,
) {
    let shortest_pause = period / 16;
    let renew = || async {
        loop {
            let asked_at = Instant::now();
            validity.extend(asked_at, ask().await);
            if validity.holds() {
                break;
            }
            sleep(shortest_pause).await;
        }
    };
    loop {
        if validity.holds() {
            sleep(shortest_pause.max(validity.time_left() / 3)).await;
        }
        // After a pause of this process, the owner gets a third of the period to answer.
        let deadline = validity.until().max(Instant::now() + period / 3);
        if !gives_up {
            renew().await;
        } else if timeout_at(deadline, renew()).await.is_err() {
            return;
        }
    }
}

/// The cause of a connection that a client has given up on.
pub(super) fn lapsed(owner: SocketAddr) -> Error {
    let message = format!(
        "the owner at {owner} no longer shows that it leads: its program is stalled, or cannot \
         reach its store"
    );
    Error::new(ErrorKind::PeerLost, message)
}
