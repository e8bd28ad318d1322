//! The task that keeps a reconnecting client connected.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::session::Session;
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Where a client stands.
#[derive(Debug)]
pub(super) struct Link {
    /// The latest, which may have ended.
    pub(super) session: Arc<Session>,
    /// Why the latest attempt to replace it failed.
    pub(super) failure: Option<Error>,
}

/// Runs until it is aborted.
pub(super) async fn keep_connected(
    link: watch::Sender<Link>,
    endpoint: Endpoint,
    options: Options,
) {
    let mut connection = link.borrow().session.connection.clone();
    let owner = connection.peer_addr();
    // It differs between clients, and repeats in a seeded run.
    let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one(connection.local_addr());
    let mut backoff = Backoff::new(seed);
    loop {
        let since = Instant::now();
        let cause = connection.closed().await;
        tracing::debug!(%owner, %cause, "reconnecting");
        // An owner that accepts and then hangs up is backed off from like one that is down.
        if since.elapsed() >= LONGEST_PAUSE {
            backoff.reset();
        }
        let session = loop {
            sleep(backoff.pause()).await;
            match Session::connect(&endpoint, owner, &options).await {
                Ok(session) => break Arc::new(session),
                Err(error) => link.send_modify(|link| link.failure = Some(error)),
            }
        };
        connection = session.connection.clone();
        link.send_replace(Link {
            session,
            failure: None,
        });
    }
}

/// Pauses that double, each cut by up to half at random, so that clients come back one by one.
struct Backoff {
    ceiling: Duration,
    random: fastrand::Rng,
}

impl Backoff {
    fn new(seed: u64) -> Self {
        Self {
            ceiling: FIRST_PAUSE,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    fn reset(&mut self) {
        self.ceiling = FIRST_PAUSE;
    }

    fn pause(&mut self) -> Duration {
        let pause = self.ceiling.mul_f64(1.0 - self.random.f64() / 2.0);
        self.ceiling = LONGEST_PAUSE.min(self.ceiling * 2);
        pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_bound_and_differ_between_clients() {
        let (mut one, mut other) = (Backoff::new(1), Backoff::new(2));
        for ceiling in [20, 40, 80, 160, 320, 640, 1280, 2000, 2000].map(Duration::from_millis) {
            let pause = one.pause();
            assert!((ceiling / 2..=ceiling).contains(&pause), "{pause:?}");
            assert_ne!(pause, other.pause());
        }
        one.reset();
        assert!(one.pause() <= FIRST_PAUSE);
    }
}
