//! The client's end of one connection to a directory.
//!
//! A task sends the requests and reads the replies, so a caller that gives up or stops polling holds
//! up no other. One request is under way at a time, so a SEND always finds a receive and never holds
//! up the atomics behind it.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::binding::{Binding, Hold, Notices};
use super::kind::PartType;
use super::wire::{
    self, ConnectionId, Incarnation, MAX_IDS, MAX_REPLY_LEN, Reply, Request, malformed,
};
use super::{Entry, Kind};
use crate::api::connection::{Connection, Messages};
use crate::api::endpoint::Endpoint;
use crate::api::options::Options;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::mutex::Mutex;
use crate::memory::Descriptor;

/// What all sessions of one client are made with.
pub(super) struct SessionConfig {
    pub(super) endpoint: Endpoint,
    pub(super) options: Options,
    /// The number by which the owner knows a client that reconnects.
    pub(super) client: Option<[u8; 16]>,
    pub(super) timeout: Duration,
}

/// Dropping it closes the connection.
pub(super) struct Session {
    pub(super) connection: Connection,
    pub(super) incarnation: Incarnation,
    /// Higher than that of the client's earlier sessions.
    pub(super) generation: u64,
    commands: mpsc::UnboundedSender<Command>,
    /// When the latest request was sent.
    last_request: Arc<Mutex<Instant>>,
    timeout: Duration,
}

/// One hold on an object, which is given up when this is dropped.
pub(super) struct ClientHold {
    id: u64,
    commands: mpsc::UnboundedSender<Command>,
    owner_sends_notices: bool,
}

/// What the session's task is told to do.
enum Command {
    Ask(Question),
    /// Give up one hold on the object with this id.
    Close(u64),
    End,
}

struct Question {
    request: Request,
    asker: oneshot::Sender<Result<Answer>>,
}

enum Answer {
    Opened(Binding),
    Page(Vec<Entry>, bool),
    /// Whether the owner has agreed to send notices.
    Watching(bool),
}

impl Session {
    pub(super) async fn connect(
        config: &SessionConfig,
        addrs: &[SocketAddr],
        generation: u64,
    ) -> Result<Self> {
        let id = (config.client).map(|client| ConnectionId { client, generation });
        let options = (config.options.clone())
            .without_offer()
            .private_data(wire::hello(id))
            .receive_pool(2, MAX_REPLY_LEN);
        let connection =
            (config.endpoint.connect_with(addrs, &options).await).map_err(|error| {
                let versions = error.reject_data().map(wire::check_versions);
                let mismatch = versions.and_then(Result::err);
                (mismatch.filter(|mismatch| mismatch.kind() == ErrorKind::Unsupported))
                    .unwrap_or(error)
            })?;
        let welcome = wire::read_welcome(connection.private_data()).map_err(|error| {
            error.context(format_args!("cannot use {}", connection.peer_addr()))
        })?;
        connection.limit_bulk();
        let (commands, inbox) = mpsc::unbounded_channel();
        let last_request = Arc::new(Mutex::new(connection.runtime().now()));
        let task = SessionTask {
            messages: connection.messages(),
            connection: connection.clone(),
            owner_sends_notices: welcome.sends_notices,
            commands: commands.clone(),
            inbox,
            last_request: Arc::clone(&last_request),
            awaited: None,
            open: BTreeMap::new(),
            questions: VecDeque::new(),
            heard: Vec::new(),
            dropped: Vec::new(),
            barrier: None,
            closable: Vec::new(),
        };
        connection.runtime().spawn(task.run());
        Ok(Self {
            connection,
            incarnation: welcome.incarnation,
            generation,
            commands,
            last_request,
            timeout: config.timeout,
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
            _ => Err(out_of_turn()),
        }
    }

    /// Waits for as long as the owner keeps answering the requests that are ahead of this one.
    async fn ask(&self, request: Request) -> Result<Answer> {
        let runtime = self.connection.runtime();
        let (asker, mut answer) = oneshot::channel();
        let _ = (self.commands).send(Command::Ask(Question { request, asker }));
        let mut left = self.timeout;
        while !left.is_zero() {
            match runtime.timeout(left, &mut answer).await? {
                Some(Ok(answer)) => return answer,
                Some(Err(_)) => return Err(self.connection.closed().await),
                None => {
                    let silence = runtime.now() - *self.last_request.lock();
                    left = self.timeout.saturating_sub(silence);
                }
            }
        }
        let message = format!(
            "the owner at {} kept this end waiting {:?} (`ClientBuilder::timeout`) for an answer: \
             its program is stalled, or the link is down",
            self.connection.peer_addr(),
            self.timeout
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::End);
    }
}

impl ClientHold {
    /// See [`Binding::watch`].
    pub(super) fn watch(&self, arguments: &[u64]) -> Option<BoxFuture<'static, bool>> {
        self.owner_sends_notices.then(|| {
            let (id, arguments) = (self.id, arguments.to_vec());
            let (request, (asker, answer)) = (Request::Watch { id, arguments }, oneshot::channel());
            let _ = (self.commands).send(Command::Ask(Question { request, asker }));
            (answer.map(|answer| matches!(answer, Ok(Ok(Answer::Watching(true)))))).boxed()
        })
    }
}

impl Drop for ClientHold {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Close(self.id));
    }
}

struct SessionTask {
    connection: Connection,
    messages: Messages,
    owner_sends_notices: bool,
    /// The sending end of `inbox`, for the holds that it makes.
    commands: mpsc::UnboundedSender<Command>,
    inbox: mpsc::UnboundedReceiver<Command>,
    last_request: Arc<Mutex<Instant>>,
    awaited: Option<Awaited>,
    /// The notices of each open object, and how many bindings share them.
    open: BTreeMap<u64, (Arc<Notices>, usize)>,
    /// Questions that are yet to be sent.
    questions: VecDeque<Question>,
    /// The ids of withdrawals that are yet to be acknowledged.
    heard: Vec<u64>,
    /// The ids of bindings that have been dropped. A dropped future may have left an operation on one
    /// in flight, which a SEND can overtake, so they wait for a barrier before they are closed.
    dropped: Vec<u64>,
    /// The barrier that is under way, which gives the ids that have waited for it.
    barrier: Option<BoxFuture<'static, Result<Vec<u64>>>>,
    closable: Vec<u64>,
}

/// What the next reply is for.
enum Awaited {
    Question(Question),
    Done,
}

enum SessionEvent {
    Reply(Result<Reply>),
    Command(Command),
    /// No request is under way, and this one is next.
    Due(Request, Awaited),
}

impl SessionTask {
    async fn run(mut self) {
        let ended = self.exchange_messages().await;
        let _ = self.connection.close().await;
        if let (Err(error), Some(Awaited::Question(question))) = (ended, self.awaited.take()) {
            let _ = question.asker.send(Err(error));
        }
    }

    /// Fails if the owner breaks the format. The connection knows the cause of any other end.
    async fn exchange_messages(&mut self) -> Result<()> {
        while let Some(event) = poll_fn(|cx| self.poll_event(cx)).await {
            match event {
                SessionEvent::Reply(reply) => self.take(reply?)?,
                SessionEvent::Command(Command::Ask(question)) => self.queue(question),
                SessionEvent::Command(Command::Close(id)) => self.dropped.push(id),
                SessionEvent::Command(Command::End) => break,
                SessionEvent::Due(request, awaited) => {
                    self.awaited = Some(awaited);
                    *self.last_request.lock() = Instant::now();
                    if self
                        .connection
                        .send_urgent(&request.encode())
                        .await
                        .is_err()
                    {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// The next event, or `None` once the connection has ended.
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Option<SessionEvent>> {
        if let Poll::Ready(message) = self.messages.poll_next_unpin(cx) {
            let reply = message
                .and_then(Result::ok)
                .map(|bytes| Reply::decode(&bytes));
            return Poll::Ready(reply.map(SessionEvent::Reply));
        }
        if let Poll::Ready(command) = self.inbox.poll_recv(cx) {
            return Poll::Ready(command.map(SessionEvent::Command));
        }
        while let Poll::Ready(passed) = self.poll_barrier(cx) {
            let Ok(ids) = passed else {
                return Poll::Ready(None);
            };
            self.closable.extend(ids);
        }
        match self.next_request() {
            Some((request, awaited)) => Poll::Ready(Some(SessionEvent::Due(request, awaited))),
            None => Poll::Pending,
        }
    }

    /// Starts a barrier if dropped bindings wait for one, and gives their ids once it has completed.
    fn poll_barrier(&mut self, cx: &mut Context<'_>) -> Poll<Result<Vec<u64>>> {
        if self.barrier.is_none() && self.dropped.is_empty() {
            return Poll::Pending;
        }
        let barrier = self.barrier.get_or_insert_with(|| {
            let (connection, ids) = (self.connection.clone(), mem::take(&mut self.dropped));
            async move { connection.barrier().await.map(|()| ids) }.boxed()
        });
        let passed = ready!(barrier.poll_unpin(cx));
        self.barrier = None;
        Poll::Ready(passed)
    }

    fn queue(&mut self, question: Question) {
        // Callers that have given up on a stalled owner must not fill the memory.
        if self.questions.len() == self.questions.capacity() {
            self.questions.retain(|queued| !queued.asker.is_closed());
            self.questions.reserve(self.questions.len());
        }
        match question.request {
            // Until the owner has this one, a waiter that leaves costs the others its lease.
            Request::Watch { .. } => self.questions.push_front(question),
            _ => self.questions.push_back(question),
        }
    }

    fn next_request(&mut self) -> Option<(Request, Awaited)> {
        let some_of = |ids: &mut Vec<u64>| ids.split_off(ids.len().saturating_sub(MAX_IDS));
        if self.awaited.is_some() {
            return None;
        }
        if !self.heard.is_empty() {
            return Some((Request::Heard(some_of(&mut self.heard)), Awaited::Done));
        }
        if !self.closable.is_empty() {
            let ids = some_of(&mut self.closable);
            ids.iter().for_each(|&id| self.forget(id));
            return Some((Request::Close(ids), Awaited::Done));
        }
        let mut questions = std::iter::from_fn(|| self.questions.pop_front());
        let question = questions.find(|question| !question.asker.is_closed())?;
        Some((question.request.clone(), Awaited::Question(question)))
    }

    /// Acts on a message of the owner.
    fn take(&mut self, reply: Reply) -> Result<()> {
        let asked = match &self.awaited {
            Some(Awaited::Question(question)) => Some(&question.request),
            _ => None,
        };
        let answer = match (reply, asked) {
            (Reply::UnknownNotice, _) => return Ok(()),
            (Reply::WithdrawalNotice(id), _) => {
                let notices = self.open.get(&id).map(|(notices, _)| notices);
                if notices.is_some_and(|notices| notices.withdrawn.set(()).is_ok()) {
                    self.heard.push(id);
                }
                return Ok(());
            }
            (Reply::ChangeNotice { id, value }, _) => {
                if let Some((notices, _)) = self.open.get(&id) {
                    notices.changed.send_replace(value);
                }
                return Ok(());
            }
            (Reply::Done, None) => return self.awaited.take().map(drop).ok_or_else(out_of_turn),
            (Reply::Opened { id, parts }, Some(&Request::Open { kind, .. })) => {
                Ok(Answer::Opened(self.bind(id, kind, parts)?))
            }
            (Reply::Refused(refusal), Some(Request::Open { kind, name, .. })) => {
                Err(refusal.into_error(name, *kind))
            }
            (Reply::Page { more, entries }, Some(Request::List { .. })) => {
                Ok(Answer::Page(entries, more))
            }
            (Reply::Done, Some(Request::Watch { .. })) => Ok(Answer::Watching(true)),
            (Reply::Refused(_), Some(Request::Watch { .. })) => Ok(Answer::Watching(false)),
            _ => return Err(out_of_turn()),
        };
        if let Some(Awaited::Question(question)) = self.awaited.take() {
            let _ = question.asker.send(answer);
        }
        Ok(())
    }

    fn bind(&mut self, id: u64, kind: Kind, parts: Vec<Descriptor>) -> Result<Binding> {
        if id == 0 || parts.len() != kind.parts().len() {
            let why = format!("it gives a {kind} the id {id} and {} parts", parts.len());
            return Err(malformed(&why));
        }
        let check = |(descriptor, part_type): (Descriptor, &PartType)| {
            let part = self.connection.remote_region(descriptor)?;
            if *part_type == PartType::Word {
                part.atomic_u64(0)?;
            }
            Ok(part)
        };
        let parts = parts.into_iter().zip(kind.parts()).map(check);
        let parts =
            (parts.collect::<Result<_>>()).map_err(|error| malformed(&error.to_string()))?;
        let (notices, count) = self.open.entry(id).or_default();
        *count += 1;
        let hold = Hold::Client(ClientHold {
            id,
            commands: self.commands.clone(),
            owner_sends_notices: self.owner_sends_notices,
        });
        Ok(Binding::new(id, parts, Arc::clone(notices), hold))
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
