//! The end of a relay that applies the peer's atomics.
//!
//! A word has one arbiter. If that is the CPU, the atomics are applied here. If it is the card, they
//! go to it through a connection to itself in the peer's domain, and the card checks them as it would
//! the peer's own. That connection is this peer's alone, so a bad key harms no other.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::oneshot;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::timeout;
use tokio_rdma_device::{Opcode, Status};

use super::Relay;
use crate::api::connection::Connection;
use crate::api::listener::Request;
use crate::api::loopback::connect_to_self;
use crate::api::shared_region::SharedRegion;
use crate::base::error::{Error, ErrorKind, Result, explain};
use crate::base::random::random_bytes;
use crate::link::Companion;
use crate::link::relay::wire::{self, Entry, WINDOW};
use crate::memory::{Access, Arbiter, DevicePd, Domain};
use crate::queue::{Finished, Reader, Sink};

/// How long a peer that has been refused has to read why, before its connection is ended.
const LAST_WORD: Duration = Duration::from_secs(1);

/// Serves the relay of `request`. Once this returns, none of its operations can change a word.
pub(super) async fn run(
    relay: &Relay,
    request: Request,
    evicted: oneshot::Receiver<()>,
    companion: &Companion,
) {
    let Some(pd) = relay.companions.pd() else {
        return;
    };
    let mut server = Server {
        relay,
        pd,
        token_place: None,
        peer: None,
        card: None,
        priors: Vec::new(),
        for_card: Vec::new(),
    };
    let cause = tokio::select! {
        biased;
        cause = companion.ending() => cause,
        Err(cause) = server.serve(request, evicted) => cause,
    };
    tracing::debug!(%cause, "a relay has ended");
    let card = server.card.into_iter().flat_map(<[Connection; 2]>::from);
    let connections: Vec<_> = card.chain(server.peer).collect();
    join_all(connections.iter().map(|it| it.abort(explain::closed()))).await;
}

struct Server<'a> {
    relay: &'a Relay,
    pd: Arc<DevicePd>,
    /// It stays, because on iWARP the peer reads it to learn that its WRITEs have arrived.
    token_place: Option<SharedRegion>,
    peer: Option<Connection>,
    /// The requester and the responder of the card's connection to itself.
    card: Option<(Connection, Connection)>,
    /// The results of the present request so far, and the atomics after them that wait for the card.
    priors: Vec<u64>,
    for_card: Vec<Opcode>,
}

impl Server<'_> {
    async fn serve(
        &mut self,
        request: Request,
        evicted: oneshot::Receiver<()>,
    ) -> Result<std::convert::Infallible> {
        let too_many = || refused(ErrorKind::NotAdmitted, "through too many relays");
        let peer = &tokio::select! {
            biased;
            peer = self.accept(request) => peer?,
            _ = evicted => return Err(too_many()),
        };
        let admissions = Arc::clone(&self.relay.admissions);
        let _admission = admissions.try_acquire_owned().map_err(|_| too_many())?;
        let mut reader = Reader::prompt(&*peer.0.link.queue);
        let mut sending = FuturesUnordered::new();
        let refusal = loop {
            // A peer that takes no replies is not read any further.
            let request = tokio::select! {
                biased;
                Some(sent) = sending.next() => {
                    sent?;
                    continue;
                }
                request = poll_fn(|cx| reader.poll_message(cx)), if sending.len() < 2 * WINDOW as usize => request?,
            };
            let entries = wire::decode_request(&request);
            drop(request);
            self.priors.clear();
            let applied = match entries {
                Some(entries) => self.apply(&entries).await,
                None => Err(refused(ErrorKind::InvalidRequest, "that is malformed")),
            };
            let status = match applied.as_ref().map_err(Error::kind) {
                Ok(()) => Status::SUCCESS,
                Err(ErrorKind::RemoteAccess) => Status::REM_ACCESS_ERR,
                Err(ErrorKind::InvalidRequest) => Status::REM_INV_REQ_ERR,
                Err(_) => Status::REM_OP_ERR,
            };
            let reply = wire::encode_reply(status, &self.priors);
            sending.push(async move { peer.send_slice(&reply).await });
            if let Err(refusal) = applied {
                break refusal;
            }
        };
        tracing::warn!(peer = %peer.peer_addr(), %refusal, "refusing an atomic by message");
        let told = async { (sending.count().await, peer.closed().await) };
        drop(timeout(LAST_WORD, told).await);
        self.relay.companions.fail_link(refusal.clone());
        Err(refusal)
    }

    /// Accepts, with the place of a token that only the connection's domain can read, and waits to
    /// be shown it. Another process on the peer's host could give the right address and ports.
    async fn accept(&mut self, request: Request) -> Result<Connection> {
        let token = random_bytes()?;
        let place = self
            .relay
            .relays
            .serving
            .share(wire::TOKEN_LEN, Access::READ)?;
        let place = self.token_place.insert(place);
        place.write_slice(0, &token)?;
        let descriptor = place.exposure().expose(&self.pd, Arbiter::CardOnly).await?;
        let options = (self.relay.options.clone())
            .receive_pool(WINDOW + 1, wire::LONGEST_REQUEST)
            .send_queue_depth(2 * WINDOW)
            .private_data(descriptor.to_bytes());
        let peer = self.peer.insert(request.accept_with(&options).await?);

        // The peer's READ of the token can wait behind a SEND for as long as this.
        let first = timeout(options.link.send_timeout, peer.recv()).await.ok();
        let first = first.transpose()?.and_then(|it| wire::decode_request(&it));
        let shown = [Entry {
            atomic: Some(wire::showing(token)),
            is_fenced: false,
        }];
        if first.is_none_or(|first| first != shown) {
            return Err(refused(ErrorKind::NotAdmitted, "without the token"));
        }
        let reply = wire::encode_reply(Status::SUCCESS, &[0]);
        peer.send_slice(&reply).await?;
        Ok(peer.clone())
    }

    /// Applies `entries` up to the first that fails.
    async fn apply(&mut self, entries: &[Entry]) -> Result<()> {
        let mut region = None;
        for entry in entries {
            let atomic = entry.atomic.as_ref();
            let by_cpu = atomic.and_then(|it| self.pd.cpu_words().find(it, &mut region));
            let is_for_card = atomic.is_some() && by_cpu.is_none();
            if (entry.is_fenced || !is_for_card) && !self.for_card.is_empty() {
                self.run_on_card().await?;
            }
            match (atomic, by_cpu) {
                (None, _) => self.priors.push(0),
                (Some(atomic), Some(region)) => {
                    self.priors
                        .push(region.apply(atomic).ok_or_else(no_such_word)?);
                }
                (Some(atomic), None) if self.relay.card_refusal.is_none() => {
                    self.for_card.push(*atomic)
                }
                (Some(_), None) => return Err(no_such_word()),
            }
        }
        match self.for_card.is_empty() {
            true => Ok(()),
            false => self.run_on_card().await,
        }
    }

    async fn run_on_card(&mut self) -> Result<()> {
        let (requester, _) = match &mut self.card {
            Some(card) => card,
            card => {
                let (relay, domain) = (self.relay, Domain::of(&self.pd));
                let ip = relay.local_addr().ok_or_else(explain::closed)?.ip();
                let serving = &*relay.relays.serving;
                let granting = serving.options().domain(&domain);
                let connecting = connect_to_self(serving, ip.to_canonical(), granting);
                card.insert(Box::pin(connecting).await?)
            }
        };
        let queue = &requester.0.link.queue;
        let mut results = UntilFailure(&mut self.priors, false);
        queue
            .execute_each(&self.for_card, &mut [], &mut results)
            .await;
        self.for_card.clear();
        match results {
            UntilFailure(_, true) if queue.cause().kind() == ErrorKind::RemoteAccess => {
                Err(no_such_word())
            }
            UntilFailure(_, true) => Err(queue.cause().context("cannot reach the own card")),
            _ => Ok(()),
        }
    }
}

/// The prior values up to the first failure, and whether there was one.
struct UntilFailure<'a>(&'a mut Vec<u64>, bool);

impl Sink for UntilFailure<'_> {
    fn prior(&mut self, _: &Opcode, prior: u64) {
        self.0.extend(Some(prior).filter(|_| !self.1));
    }

    fn other(&mut self, _: Finished) {
        self.1 = true;
    }
}

fn refused(kind: ErrorKind, what: &str) -> Error {
    Error::new(kind, format!("the peer sent an atomic by message {what}"))
}

fn no_such_word() -> Error {
    let what = "for a word that is revoked, of another domain, or in no region with atomic rights";
    refused(ErrorKind::RemoteAccess, what)
}
