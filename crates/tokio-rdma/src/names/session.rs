//! The client's end of one connection to a directory.
//!
//! A task owns the conversation, so a caller that gives up leaves it in step. One request is under
//! way at a time, so a SEND always finds a receive and never holds up the atomics behind it.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::{FutureExt, StreamExt};
use tokio::net::ToSocketAddrs;
use tokio::sync::{SetOnce, mpsc, oneshot};

use super::handle::{Binding, Fate, Hold};
use super::wire::{self, Incarnation, MAX_IDS, MAX_REPLY_LEN, Reply, Request, malformed};
use super::{Entry, Kind};
use crate::api::connection::{Connection, Messages};
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::{Error, ErrorKind, Result};
use crate::memory::Descriptor;

/// Dropping it closes the connection.
#[derive(Debug)]
pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) incarnation: Incarnation,
    questions: mpsc::Sender<Question>,
    _wanted: oneshot::Sender<()>,
}

#[derive(Debug)]
struct Question {
    request: Request,
    asker: oneshot::Sender<Result<Answer>>,
}

#[derive(Debug)]
enum Answer {
    Opened(Binding),
    Page(Vec<Entry>, bool),
}

impl Session {
    pub(super) async fn connect(
        endpoint: &Endpoint,
        addr: impl ToSocketAddrs,
        options: &Options,
    ) -> Result<Self> {
        let options = (options.clone())
            .without_offer()
            .private_data(wire::hello())
            .receive_pool(2, MAX_REPLY_LEN);
        let connection = (endpoint.connect_with(addr, &options).await).map_err(|error| {
            let versions = error.reject_data().map(wire::check_versions);
            let mismatch = versions.and_then(Result::err);
            (mismatch.filter(|mismatch| mismatch.kind() == ErrorKind::Unsupported)).unwrap_or(error)
        })?;
        let incarnation = wire::read_welcome(connection.private_data()).map_err(|error| {
            error.context(format_args!("cannot use {}", connection.peer_addr()))
        })?;
        let (questions, asked) = mpsc::channel(1);
        let (_wanted, dismissed) = oneshot::channel();
        let (closer, closed) = mpsc::unbounded_channel();
        let conversation = Conversation {
            messages: connection.messages(),
            connection: connection.clone(),
            asked,
            dismissed,
            closer,
            closed,
            awaited: None,
            open: BTreeMap::new(),
            heard: Vec::new(),
        };
        tokio::spawn(conversation.run());
        Ok(Self {
            connection,
            incarnation,
            questions,
            _wanted,
        })
    }

    pub(super) async fn open(&self, name: &str, kind: Kind, id: Option<u64>) -> Result<Binding> {
        let name = name.into();
        match self.ask(Request::Open { kind, id, name }).await? {
            Answer::Opened(binding) if id.is_none_or(|id| id == binding.id) => Ok(binding),
            _ => Err(malformed("it opens another object than was asked for")),
        }
    }

    /// The next entries, and whether there are more.
    pub(super) async fn page(&self, after: &str) -> Result<(Vec<Entry>, bool)> {
        let after = after.into();
        match self.ask(Request::List { after }).await? {
            Answer::Page(entries, more) => Ok((entries, more)),
            Answer::Opened(_) => Err(out_of_turn()),
        }
    }

    async fn ask(&self, request: Request) -> Result<Answer> {
        let (asker, answer) = oneshot::channel();
        let _ = self.questions.send(Question { request, asker }).await;
        match answer.await {
            Ok(answer) => answer,
            Err(_) => Err(self.connection.closed().await),
        }
    }
}

struct Conversation {
    connection: Connection,
    messages: Messages,
    asked: mpsc::Receiver<Question>,
    dismissed: oneshot::Receiver<()>,
    closer: mpsc::UnboundedSender<u64>,
    /// The ids of bindings that have been dropped.
    closed: mpsc::UnboundedReceiver<u64>,
    awaited: Option<Awaited>,
    /// The fate of each open object, and how many bindings share it.
    open: BTreeMap<u64, (Arc<SetOnce<Fate>>, usize)>,
    /// Withdrawals that are yet to be acknowledged.
    heard: Vec<u64>,
}

/// What the next reply is for.
enum Awaited {
    Question(Question),
    /// An empty `Close`, after which these can be closed.
    Barrier(Vec<u64>),
    Done,
}

enum Event {
    Reply(Result<Reply>),
    Asked(Question),
    Heard(Vec<u64>),
    Closed(Vec<u64>),
    Ended,
}

impl Conversation {
    async fn run(mut self) {
        let ended = self.converse().await;
        let _ = self.connection.close().await;
        if let (Err(error), Some(Awaited::Question(question))) = (ended, self.awaited.take()) {
            let _ = question.asker.send(Err(error));
        }
        for (fate, _) in self.open.values() {
            let _ = fate.set(Fate::Disconnected);
        }
    }

    /// Fails if the owner breaks the format. The connection knows of any other end.
    async fn converse(&mut self) -> Result<()> {
        loop {
            let (request, awaited) = match poll_fn(|cx| self.poll_event(cx)).await {
                Event::Ended => return Ok(()),
                Event::Reply(reply) => match self.take(reply?)? {
                    Some(ids) => (Request::Close(ids), Awaited::Done),
                    None => continue,
                },
                Event::Asked(question) if question.asker.is_closed() => continue,
                Event::Asked(question) => (question.request.clone(), Awaited::Question(question)),
                Event::Heard(ids) => (Request::Heard(ids), Awaited::Done),
                // A dropped future may have left an operation in flight, which a SEND can overtake.
                // But requests complete in order, so it has run once an earlier SEND has completed.
                Event::Closed(ids) => (Request::Close(Vec::new()), Awaited::Barrier(ids)),
            };
            self.awaited = Some(awaited);
            if self.connection.send_slice(&request.encode()).await.is_err() {
                return Ok(());
            }
        }
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        if self.dismissed.poll_unpin(cx).is_ready() {
            return Poll::Ready(Event::Ended);
        }
        match self.messages.poll_next_unpin(cx) {
            Poll::Ready(Some(Ok(message))) => {
                return Poll::Ready(Event::Reply(Reply::decode(&message)));
            }
            Poll::Ready(_) => return Poll::Ready(Event::Ended),
            Poll::Pending if self.awaited.is_some() => return Poll::Pending,
            Poll::Pending => {}
        }
        if !self.heard.is_empty() {
            let rest = self.heard.len().saturating_sub(MAX_IDS);
            return Poll::Ready(Event::Heard(self.heard.split_off(rest)));
        }
        let mut ids = Vec::new();
        if self.closed.poll_recv_many(cx, &mut ids, MAX_IDS).is_ready() {
            return Poll::Ready(Event::Closed(ids));
        }
        Poll::Ready(ready!(self.asked.poll_recv(cx)).map_or(Event::Ended, Event::Asked))
    }

    /// Acts on a message of the owner, and gives the ids that can be closed now.
    fn take(&mut self, reply: Reply) -> Result<Option<Vec<u64>>> {
        let asked = match &self.awaited {
            Some(Awaited::Question(question)) => Some(&question.request),
            _ => None,
        };
        let answer = match (reply, asked) {
            (Reply::UnknownNotice, _) => return Ok(None),
            (Reply::WithdrawalNotice(id), _) => {
                let fate = self.open.get(&id).map(|(fate, _)| fate);
                if fate.is_some_and(|fate| fate.set(Fate::Withdrawn).is_ok()) {
                    self.heard.push(id);
                }
                return Ok(None);
            }
            (Reply::Done, None) => {
                let Awaited::Barrier(ids) = self.awaited.take().ok_or_else(out_of_turn)? else {
                    return Ok(None);
                };
                ids.iter().for_each(|&id| self.forget(id));
                return Ok(Some(ids));
            }
            (Reply::Opened { id, parts }, Some(&Request::Open { kind, .. })) => {
                Ok(Answer::Opened(self.bind(id, kind, parts)?))
            }
            (Reply::Refused(refusal), Some(Request::Open { kind, name, .. })) => {
                Err(refusal.into_error(name, *kind))
            }
            (Reply::Page { more, entries }, Some(Request::List { .. })) => {
                Ok(Answer::Page(entries, more))
            }
            _ => return Err(out_of_turn()),
        };
        if let Some(Awaited::Question(question)) = self.awaited.take() {
            let _ = question.asker.send(answer);
        }
        Ok(None)
    }

    fn bind(&mut self, id: u64, kind: Kind, parts: Vec<Descriptor>) -> Result<Binding> {
        let due = if kind == Kind::Lock { 2 } else { 1 };
        if id == 0 || parts.len() != due {
            let why = format!("it gives a {kind} the id {id} and {} parts", parts.len());
            return Err(malformed(&why));
        }
        let check = |descriptor| {
            let part = self.connection.remote_region(descriptor)?;
            if kind != Kind::Region {
                part.atomic_u64(0)?;
            }
            Ok(part)
        };
        let parts = parts.into_iter().map(check).collect::<Result<_>>();
        let parts = parts.map_err(|error| malformed(&error.to_string()))?;
        let (fate, count) = self.open.entry(id).or_default();
        *count += 1;
        Ok(Binding {
            id,
            parts,
            fate: Arc::clone(fate),
            _hold: Hold::Client(id, self.closer.clone()),
        })
    }

    fn forget(&mut self, id: u64) {
        match self.open.get_mut(&id) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(self.open.remove(&id)),
        }
    }
}

fn out_of_turn() -> Error {
    malformed("it answers no request that was made")
}
