//! The transactions and leases of etcd's API, in the gateway's JSON.
//!
//! There, bytes are in base64, 64-bit numbers are strings, and a zero or empty field is left out.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::gateway::{Fault, Gateway};

/// The id of a lease.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease(u64);

/// A key as it was read.
#[derive(Debug)]
pub struct Entry {
    pub value: Vec<u8>,
    pub lease: Lease,
    create_revision: u64,
}

impl Entry {
    /// Whether both are of one key that has not been deleted in between.
    pub fn is_same_key(&self, other: &Self) -> bool {
        (self.lease, self.create_revision) == (other.lease, other.create_revision)
    }
}

#[derive(Debug)]
pub struct Kv {
    gateway: Gateway,
    /// That of the first answer.
    cluster_id: OnceLock<u64>,
    /// The highest in any answer to a transaction.
    revision: AtomicU64,
    /// The first sign that data was lost. Every later transaction fails with it.
    loss: OnceLock<String>,
}

/// Whether a transaction may go to several members at once.
enum Repeat {
    Harmless,
    Never,
}

impl Kv {
    pub fn new(gateway: Gateway) -> Self {
        Self {
            gateway,
            cluster_id: OnceLock::new(),
            revision: AtomicU64::new(0),
            loss: OnceLock::new(),
        }
    }

    /// A linearizable read.
    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Fault> {
        let txn = json!({ "success": [range(key)] });
        entry(&self.transact(txn, Repeat::Harmless).await?)
    }

    /// Creates `key` under `lease` unless it exists, and gives it as it is then.
    pub async fn create(&self, key: &str, value: &str, lease: Lease) -> Result<Entry, Fault> {
        let put = json!({ "request_put": {
            "key": encode(key), "value": encode(value), "lease": lease.0.to_string(),
        }});
        let txn = json!({
            "compare": [created_at(key, 0)], "success": [put, range(key)], "failure": [range(key)],
        });
        entry(&self.transact(txn, Repeat::Harmless).await?)?.ok_or_else(malformed)
    }

    /// Compares and sets `key`, if the key `fence` is still `as_read`. Gives `None` if it is not.
    pub async fn compare_and_set(
        &self,
        (fence, as_read): (&str, &Entry),
        key: &str,
        current: Option<&[u8]>,
        new: &[u8],
    ) -> Result<Option<bool>, Fault> {
        let is_current = match current {
            Some(value) => json!({ "key": encode(key), "target": "VALUE", "value": encode(value) }),
            None => created_at(key, 0),
        };
        let lease = as_read.lease.0.to_string();
        let txn = json!({
            "compare": [
                created_at(fence, as_read.create_revision),
                { "key": encode(fence), "target": "LEASE", "lease": lease },
                is_current,
            ],
            "success": [{ "request_put": { "key": encode(key), "value": encode(new) } }],
            "failure": [range(fence)],
        });
        let answer = self.transact(txn, Repeat::Never).await?;
        if answer["succeeded"] == true {
            return Ok(Some(true));
        }
        let fence_holds = entry(&answer)?.is_some_and(|now| now.is_same_key(as_read));
        Ok(fence_holds.then_some(false))
    }

    /// A new lease. Any spare one that a second member grants just expires.
    pub async fn grant(&self, seconds: u64) -> Result<Lease, Fault> {
        let request = json!({ "TTL": seconds.to_string() });
        let answer = self.gateway.call_any("lease/grant", &request).await?;
        match number(&answer["ID"])? {
            0 => Err(malformed()),
            id => Ok(Lease(id)),
        }
    }

    pub async fn renew(&self, lease: Lease) -> Result<(), Fault> {
        let request = json!({ "ID": lease.0.to_string() });
        let answer = self.gateway.call_any("lease/keepalive", &request).await?;
        match number(&answer["TTL"])? {
            0 => Err(Fault::NoLease),
            _ => Ok(()),
        }
    }

    /// Ends a lease, which deletes its keys.
    pub async fn revoke(&self, lease: Lease) -> Result<(), Fault> {
        let request = json!({ "ID": lease.0.to_string() });
        match self.gateway.call_any("lease/revoke", &request).await {
            Ok(_) | Err(Fault::NoLease) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    /// Refuses this etcd from now on, because of `sign`.
    pub fn lose(&self, sign: &str) -> Fault {
        let cause = self.loss.get_or_init(|| {
            format!(
                "{sign}. Going on could repeat ids and tokens: stop every owner, and start them \
                 above any that were given out"
            )
        });
        Fault::Lost(cause.clone())
    }

    /// Runs a transaction, and refuses the answer unless it continues the history of the others.
    async fn transact(&self, txn: Value, repeat: Repeat) -> Result<Value, Fault> {
        if let Some(cause) = self.loss.get() {
            return Err(Fault::Lost(cause.clone()));
        }
        let before = self.revision.load(Relaxed);
        let answer = match repeat {
            Repeat::Harmless => self.gateway.call_any("kv/txn", &txn).await?,
            Repeat::Never => self.gateway.call_one("kv/txn", &txn).await?,
        };
        let cluster_id = number(&answer["header"]["cluster_id"])?;
        let first_id = *self.cluster_id.get_or_init(|| cluster_id);
        if cluster_id != first_id {
            return Err(self.lose(&format!(
                "the answers come from two different etcds, {first_id:x} and {cluster_id:x}, so \
                 either it was replaced or the URLs are not all of one"
            )));
        }
        let revision = number(&answer["header"]["revision"])?;
        if revision < before {
            return Err(self.lose(&format!(
                "etcd has lost data: its revision has gone back from {before} to {revision}"
            )));
        }
        self.revision.fetch_max(revision, Relaxed);
        Ok(answer)
    }
}

fn encode(bytes: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(bytes)
}

fn range(key: &str) -> Value {
    json!({ "request_range": { "key": encode(key) } })
}

/// A key that does not exist was created at revision 0.
fn created_at(key: &str, revision: u64) -> Value {
    json!({ "key": encode(key), "target": "CREATE", "create_revision": revision.to_string() })
}

/// What the last step of a transaction has read. Only a well-formed answer means "no such key".
fn entry(answer: &Value) -> Result<Option<Entry>, Fault> {
    let last = answer["responses"].as_array().and_then(|all| all.last());
    let range = last.and_then(|last| last.get("response_range"));
    let Some(found) = range.ok_or_else(malformed)?["kvs"].get(0) else {
        return Ok(None);
    };
    let value = BASE64_STANDARD.decode(found["value"].as_str().unwrap_or_default());
    Ok(Some(Entry {
        value: value.map_err(|_| malformed())?,
        lease: Lease(number(&found["lease"])?),
        create_revision: number(&found["create_revision"])?,
    }))
}

fn number(field: &Value) -> Result<u64, Fault> {
    match field {
        Value::Null => Ok(0),
        Value::String(digits) => digits.parse().map_err(|_| malformed()),
        _ => Err(malformed()),
    }
}

fn malformed() -> Fault {
    Fault::Unavailable("an answer is not in etcd's format".into())
}
