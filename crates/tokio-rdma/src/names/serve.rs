//! The owner's end of each client's connection.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::TryStreamExt;
use futures::future::{Either, select};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::object::{Notice, Object};
use super::wire::{self, MAX_REQUEST_LEN, Reply, Request};
use super::words::Word;
use super::{Directory, Kind, Refusal};
use crate::api::connection::Connection;
use crate::api::listener::Listener;
use crate::base::error::{Error, ErrorKind, Result};

/// How many withdrawn objects one client may keep from being reused, and still open others.
const MAX_WITHDRAWN_HOLDS: usize = 65_536;

impl Directory {
    /// Serves every client of `listener`, each in a task of its own. The future borrows nothing.
    ///
    /// No client can make it fail: it ends only if the listener's device is removed.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future stops listening and disconnects its clients. The objects stay as they are.
    pub fn serve(&self, mut listener: Listener) -> impl Future<Output = Result<()>> + Send + use<> {
        let directory = self.clone();
        async move {
            let mut clients = JoinSet::new();
            while let Some(request) = listener.try_next().await? {
                while clients.try_join_next().is_some() {}
                let peer = request.peer_addr();
                let serving = directory.serve_one(request);
                clients.spawn(async move {
                    if let Err(error) = serving.await {
                        tracing::debug!(%peer, %error, "a client of the directory failed");
                    }
                });
            }
            Ok(())
        }
    }

    /// Accepts one request, and serves that client until it leaves. For owners that pick their peers.
    ///
    /// The future borrows nothing: spawn it. It fails if the peer is not a client of named objects,
    /// breaks their format, or is lost.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future rejects the request, or disconnects the client.
    pub fn serve_one(
        &self,
        request: crate::api::listener::Request,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let directory = self.clone();
        async move {
            if let Err(error) = wire::check_versions(request.private_data()) {
                request.reject(&wire::farewell()).await?;
                return Err(error);
            }
            let options = (directory.0.endpoint.options())
                .without_offer()
                .domain(&directory.0.domain)
                .private_data(wire::welcome(directory.0.incarnation))
                .receive_pool(2, MAX_REQUEST_LEN);
            let connection = request.accept_with(&options).await?;
            // In a task that outlives this future, because holds have to outlive the connection.
            let (_wanted, dismissed) = oneshot::channel();
            let served = tokio::spawn(Visit::new(directory, connection).run(dismissed)).await;
            served.map_err(|error| Error::new(ErrorKind::Closed, error.to_string()))?
        }
    }
}

/// One client's stay.
struct Visit {
    directory: Directory,
    connection: Connection,
    number: u64,
    holds: BTreeMap<u64, Held>,
    /// How many of them the client has been told are withdrawn.
    withdrawn: usize,
    inbox: mpsc::UnboundedSender<Notice>,
    notices: mpsc::UnboundedReceiver<Notice>,
}

struct Held {
    object: Arc<Object>,
    count: u64,
    told: bool,
    unheard: Option<Notice>,
}

impl Visit {
    fn new(directory: Directory, connection: Connection) -> Self {
        let (inbox, notices) = mpsc::unbounded_channel();
        Self {
            number: directory.0.clients_seen.fetch_add(1, Ordering::Relaxed),
            directory,
            connection,
            holds: BTreeMap::new(),
            withdrawn: 0,
            inbox,
            notices,
        }
    }

    async fn run(mut self, dismissed: oneshot::Receiver<()>) -> Result<()> {
        let ended = match select(dismissed, pin!(self.converse())).await {
            Either::Left(_) => Ok(()),
            Either::Right((ended, _)) => ended,
        };
        let _ = self.connection.close().await;
        // Only now can no operation of the client arrive any more.
        while let Some((_, held)) = self.holds.pop_first() {
            held.object.holders.lock().remove(&self.number);
        }
        match ended {
            Err(error) if error.kind() == ErrorKind::Disconnected => Ok(()),
            ended => ended,
        }
    }

    async fn converse(&mut self) -> Result<()> {
        loop {
            let next = match select(pin!(self.notices.recv()), pin!(self.connection.recv())).await {
                Either::Left((notice, _)) => Either::Left(notice),
                Either::Right((message, _)) => Either::Right(Request::decode(&message?)?),
            };
            let reply = match next {
                Either::Left(notice) => notice.and_then(|notice| self.announce(notice)),
                Either::Right(request) => Some(self.answer(request).await),
            };
            if let Some(reply) = reply {
                self.connection.send_slice(&reply.encode()).await?;
            }
        }
    }

    fn announce(&mut self, notice: Notice) -> Option<Reply> {
        let id = notice.id;
        let held = self.holds.get_mut(&id)?;
        (held.told, held.unheard) = (true, Some(notice));
        self.withdrawn += 1;
        Some(Reply::WithdrawalNotice(id))
    }

    async fn answer(&mut self, request: Request) -> Reply {
        match request {
            Request::Open { kind, id, name } => {
                let opened = self.open(&name, kind, id).await;
                opened.unwrap_or_else(Reply::Refused)
            }
            Request::List { after } => Reply::page(self.directory.0.table.lock().after(&after)),
            Request::Close(ids) => {
                ids.into_iter().for_each(|id| self.let_go(id));
                Reply::Done
            }
            Request::Heard(ids) => {
                for id in ids {
                    self.holds.entry(id).and_modify(|held| held.unheard = None);
                }
                Reply::Done
            }
            Request::Unknown => Reply::Refused(Refusal::Failed("unknown request".into())),
        }
    }

    async fn open(&mut self, name: &str, kind: Kind, id: Option<u64>) -> Result<Reply, Refusal> {
        if self.withdrawn >= MAX_WITHDRAWN_HOLDS {
            return Err(Refusal::Failed(format!(
                "this client has handles to {MAX_WITHDRAWN_HOLDS} withdrawn objects: drop them first"
            )));
        }
        let object = {
            // Under the table's lock, so that a withdrawal either comes first or finds the holder.
            let table = self.directory.0.table.lock();
            let object = table.find(name, kind, id)?;
            let inbox = self.inbox.clone();
            object.holders.lock().insert(self.number, inbox);
            object
        };
        let id = object.id;
        let held = self.holds.entry(id).or_insert_with(|| Held {
            object: Arc::clone(&object),
            count: 0,
            told: false,
            unheard: None,
        });
        held.count += 1;
        match object.body.share(&self.connection).await {
            Ok(parts) => Ok(Reply::Opened { id, parts }),
            Err(error) => {
                self.let_go(id);
                Err(Refusal::Failed(error.to_string()))
            }
        }
    }

    fn let_go(&mut self, id: u64) {
        let Some(held) = self.holds.get_mut(&id) else {
            return;
        };
        held.count -= 1;
        if held.count == 0 {
            held.object.holders.lock().remove(&self.number);
            self.withdrawn -= usize::from(held.told);
            self.holds.remove(&id);
        }
    }
}

/// Holds are left only if the runtime shut down, and then the client may not be cut off yet.
impl Drop for Visit {
    fn drop(&mut self) {
        for held in self.holds.values() {
            held.object.body.words().iter().for_each(Word::retire);
        }
    }
}
