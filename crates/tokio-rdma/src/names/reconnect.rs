//! The task that keeps a reconnecting client connected.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::session::{Session, SessionConfig};
use super::wire::Incarnation;
use crate::base::error::Error;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// How a client is connected.
pub(super) struct ClientStatus {
    /// The latest, which may have ended.
    pub(super) session: Arc<Session>,
    /// The owner that this session is with.
    pub(super) owner: Arc<KnownOwner>,
    /// Why the latest attempt to replace it failed.
    pub(super) failure: Option<Error>,
    /// Whether a new session is to follow this one.
    pub(super) reconnects: bool,
}

/// A directory that a client has been connected to, with no other in between.
pub(super) struct KnownOwner {
    pub(super) incarnation: Incarnation,
    has_restarted: AtomicBool,
}

impl KnownOwner {
    pub(super) fn of(session: &Session) -> Arc<Self> {
        Arc::new(Self {
            incarnation: session.incarnation,
            has_restarted: AtomicBool::new(false),
        })
    }

    /// Whether the client has met another directory since.
    #[inline]
    pub(super) fn has_restarted(&self) -> bool {
        self.has_restarted.load(Ordering::Relaxed)
    }
}

impl ClientStatus {
    fn replace_session(&mut self, session: Session) {
        if session.incarnation != self.owner.incarnation {
            self.owner.has_restarted.store(true, Ordering::Relaxed);
            self.owner = KnownOwner::of(&session);
        }
        (self.session, self.failure) = (Arc::new(session), None);
    }
}

/// Replaces each session that ends with one to any of `addrs`. It runs until it is aborted.
pub(super) async fn keep_connected(
    status: watch::Sender<ClientStatus>,
    config: SessionConfig,
    mut addrs: Vec<SocketAddr>,
) {
    let latest = || status.borrow().session.connection.clone();
    // It differs between clients, and repeats in a seeded run.
    let seed = BuildHasherDefault::<DefaultHasher>::new().hash_one(latest().local_addr());
    let mut backoff = ReconnectPauses::new(seed);
    let mut generation = 0;
    while status.borrow().reconnects {
        let (since, owner) = (Instant::now(), latest().peer_addr());
        let cause = latest().closed().await;
        tracing::debug!(%owner, %cause, "reconnecting");
        // An owner that accepts and then hangs up is backed off from like one that is down.
        if since.elapsed() >= LONGEST_PAUSE {
            backoff.reset();
        }
        // The address that worked last is tried first.
        addrs.sort_by_key(|&addr| addr != owner);
        let session = loop {
            sleep(backoff.pause()).await;
            generation += 1;
            match Session::connect(&config, &addrs, generation).await {
                Ok(session) => break session,
                Err(error) => status.send_modify(|status| status.failure = Some(error)),
            }
        };
        status.send_modify(|status| {
            // An abort comes too late for a task that is running.
            if status.reconnects {
                status.replace_session(session);
            }
        });
    }
}

/// Pauses that double, each cut by up to half at random, so that clients come back one by one.
struct ReconnectPauses {
    ceiling: Duration,
    random: fastrand::Rng,
}

impl ReconnectPauses {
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
        let (mut one, mut other) = (ReconnectPauses::new(1), ReconnectPauses::new(2));
        for ceiling in [20, 40, 80, 160, 320, 640, 1280, 2000, 2000].map(Duration::from_millis) {
            let pause = one.pause();
            assert!((ceiling / 2..=ceiling).contains(&pause), "{pause:?}");
            assert_ne!(pause, other.pause());
        }
        one.reset();
        assert!(one.pause() <= FIRST_PAUSE);
    }
}
