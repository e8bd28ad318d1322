//! The election, and the records that only its winner can change.
//!
//! Whoever creates the key `leader` leads, until the key goes with its lease. Each write checks that
//! key in the same transaction, so an owner that has been replaced changes nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_rdma::names::Store;
use tokio_rdma::{Error, ErrorKind, Result};

use crate::cluster::Settings;
use crate::gateway::Fault;
use crate::kv::{Entry, Lease};

/// The record that every life reads and writes first.
const OWNER_RECORD: &str = "owner";
/// How often a standby looks for the leader's key.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How much longer the lease is than the validity, so that a short outage of etcd ends no life.
const LEASE_MARGIN: Duration = Duration::from_secs(2);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// A [`Store`] in etcd, for one life of one owner. [`Cluster::candidate`](crate::Cluster::candidate)
/// makes it.
///
/// It stands by for as long as another owner leads or etcd cannot be reached, and logs why. A
/// password or a certificate that every member refuses ends the wait. If it is dropped while it
/// leads, the others wait for its lease to end.
#[derive(Debug)]
pub struct Candidate {
    cluster: Arc<Settings>,
    leader_key: String,
    /// The leader's key as this candidate created it.
    won: OnceLock<Entry>,
}

impl Candidate {
    pub(crate) fn new(cluster: Arc<Settings>) -> Self {
        Self {
            leader_key: format!("/tokio-rdma/{}/leader", cluster.name),
            cluster,
            won: OnceLock::new(),
        }
    }

    fn record_key(&self, key: &str) -> String {
        format!("/tokio-rdma/{}/records/{key}", self.cluster.name)
    }

    /// Reads a record. Deleting keys raises etcd's revision, so only the owner's absence shows that.
    async fn read(&self, key: &str) -> Result<Option<Vec<u8>>, Fault> {
        let (kv, has_had_owner) = (&self.cluster.kv, &self.cluster.has_had_owner);
        let must_exist = has_had_owner.load(Relaxed);
        let entry = kv.get(&self.record_key(key)).await?;
        if key == OWNER_RECORD {
            if entry.is_none() && must_exist {
                return Err(kv.lose("its records have been deleted"));
            }
            has_had_owner.fetch_or(entry.is_some(), Relaxed);
        }
        Ok(entry.map(|entry| entry.value))
    }

    /// Gives the leader's key, after trying to create it if there is none.
    ///
    /// `lease` outlasts a failure, so that the next round knows a key that was created all the same.
    async fn campaign(&self, lease: &mut Option<Lease>) -> Result<Entry, Fault> {
        let Settings { kv, label, .. } = &*self.cluster;
        self.read(OWNER_RECORD).await?;
        if let Some(leader) = kv.get(&self.leader_key).await? {
            return Ok(leader);
        }
        let lasts = self.cluster.validity.saturating_add(LEASE_MARGIN);
        let granted = kv.grant(lasts.as_secs_f64().ceil() as u64).await?;
        kv.create(&self.leader_key, label, *lease.insert(granted))
            .await
    }

    fn won(&self) -> Result<&Entry> {
        let won = self.won.get();
        won.ok_or_else(|| self.error(Fault::Refused("this owner has not been elected".into())))
    }

    fn error(&self, fault: Fault) -> Error {
        let name = &self.cluster.name;
        let message = format!("cannot use the cluster {name:?} in etcd: {fault}");
        match fault {
            Fault::Lost(_) => Error::new(ErrorKind::InvalidData, message),
            _ => Error::new(ErrorKind::StoreFailed, message),
        }
    }
}

impl Store for Candidate {
    async fn lead(&self) -> Result<()> {
        let name = &self.cluster.name;
        let (mut lease, mut rival, mut next_warning) = (None, None, Instant::now());
        loop {
            match self.campaign(&mut lease).await {
                Ok(leader) if Some(leader.lease) == lease => {
                    tracing::info!("elected to lead the cluster {name:?}");
                    self.won.get_or_init(|| leader);
                    return Ok(());
                }
                Ok(leader) => {
                    if rival.replace(leader.lease) != Some(leader.lease) {
                        let label = String::from_utf8_lossy(&leader.value);
                        tracing::info!("standing by: {label:?} leads the cluster {name:?}");
                    }
                }
                Err(fault @ (Fault::Refused(_) | Fault::Lost(_))) => return Err(self.error(fault)),
                Err(fault) if Instant::now() >= next_warning => {
                    tracing::warn!("{}; still trying", self.error(fault));
                    next_warning = Instant::now() + WARNING_INTERVAL;
                }
                Err(_) => {}
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn confirm(&self) -> Result<bool> {
        let (kv, won) = (&self.cluster.kv, self.won()?);
        // A renewal proves nothing: a member that is cut off from the rest can still grant it.
        let leader = async {
            kv.renew(won.lease).await?;
            kv.get(&self.leader_key).await
        };
        match leader.await {
            Ok(leader) => Ok(leader.is_some_and(|leader| leader.is_same_key(won))),
            Err(Fault::NoLease | Fault::Lost(_)) => Ok(false),
            Err(fault) => Err(self.error(fault)),
        }
    }

    async fn load(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.read(key).await.map_err(|fault| self.error(fault))
    }

    async fn compare_and_set(&self, key: &str, current: Option<&[u8]>, new: &[u8]) -> Result<bool> {
        let (Settings { kv, name, .. }, record) = (&*self.cluster, self.record_key(key));
        let fence = (&*self.leader_key, self.won()?);
        let deposed = || Fault::Refused("this owner no longer leads".into());
        let written = kv.compare_and_set(fence, &record, current, new).await;
        let written = written.and_then(|written| written.ok_or_else(deposed));
        let written = written.map_err(|fault| self.error(fault))?;
        if written && key == OWNER_RECORD && current.is_none() {
            self.cluster.has_had_owner.store(true, Relaxed);
            tracing::info!("made a new cluster {name:?} in etcd");
        }
        Ok(written)
    }

    async fn resign(&self) -> Result<()> {
        let revoked = self.cluster.kv.revoke(self.won()?.lease).await;
        revoked.map_err(|fault| self.error(fault))
    }

    fn validity(&self) -> Duration {
        self.cluster.validity
    }
}
