//! The thread that owns the folder. Writes that wait together share one sync.

use std::path::PathBuf;
use std::sync::mpsc;
use std::{iter, thread};

use tokio::sync::oneshot;

use crate::files::{Files, Identity};
use crate::format::Records;

type Reply<T> = oneshot::Sender<Result<T, String>>;

#[derive(Debug)]
enum Request {
    Load(String, Reply<Option<Vec<u8>>>),
    Set(Change, Reply<bool>),
    Close(Reply<()>),
}

#[derive(Debug)]
struct Change {
    key: String,
    current: Option<Vec<u8>>,
    new: Vec<u8>,
}

/// The way to the thread, which ends when this is closed or dropped.
#[derive(Debug)]
pub struct Writer {
    requests: mpsc::Sender<Request>,
    /// Its receiver is dropped before the folder is unlocked.
    running: oneshot::Sender<()>,
}

const CLOSED: &str = "it has been closed";

impl Writer {
    /// Opens the folder on a new thread.
    pub async fn start(path: PathBuf) -> Result<(Self, Identity), String> {
        let (requests, inbox) = mpsc::channel();
        let (running, while_running) = oneshot::channel();
        let (reply, opened) = oneshot::channel();
        let run = move || match Files::open(&path) {
            Ok((files, records)) => {
                let _ = reply.send(Ok(files.identity.clone()));
                let closer = serve(&files, records, inbox);
                drop((while_running, files));
                let _ = closer.map(|reply| reply.send(Ok(())));
            }
            Err(cause) => drop(reply.send(Err(cause))),
        };
        let thread = thread::Builder::new().name("rdma-store".into()).spawn(run);
        thread.map_err(|error| format!("failed to start its thread: {error}"))?;
        let identity = opened.await.map_err(|_| CLOSED)??;
        Ok((Self { requests, running }, identity))
    }

    pub fn is_running(&self) -> bool {
        !self.running.is_closed()
    }

    pub async fn load(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        self.ask(|reply| Request::Load(key.into(), reply)).await
    }

    pub async fn compare_and_set(
        &self,
        key: &str,
        current: Option<&[u8]>,
        new: &[u8],
    ) -> Result<bool, String> {
        let (key, current, new) = (key.into(), current.map(Vec::from), new.into());
        self.ask(|reply| Request::Set(Change { key, current, new }, reply))
            .await
    }

    /// Returns once the folder is unlocked.
    pub async fn close(&self) -> Result<(), String> {
        self.ask(Request::Close).await
    }

    async fn ask<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, String> {
        let (reply, answer) = oneshot::channel();
        self.requests.send(request(reply)).map_err(|_| CLOSED)?;
        answer.await.map_err(|_| CLOSED)?
    }
}

/// Answers requests until the last. Gives the reply to the one that closed it, if any did.
fn serve(files: &Files, mut synced: Records, inbox: mpsc::Receiver<Request>) -> Option<Reply<()>> {
    let mut closer = None;
    while closer.is_none() {
        let mut changes = Vec::new();
        for request in iter::once(inbox.recv().ok()?).chain(inbox.try_iter()) {
            match request {
                Request::Load(key, reply) => drop(reply.send(Ok(synced.get(&key).cloned()))),
                Request::Set(change, reply) => changes.push((change, reply)),
                Request::Close(reply) => closer = Some(reply),
            }
        }
        if !changes.is_empty() {
            commit(files, &mut synced, changes);
        }
    }
    closer
}

/// Makes the changes in one write. `synced` gets them only if that succeeds.
fn commit(files: &Files, synced: &mut Records, changes: Vec<(Change, Reply<bool>)>) {
    let mut records = synced.clone();
    let mut answers = Vec::new();
    for (Change { key, current, new }, reply) in changes {
        let matches = records.get(&key) == current.as_ref();
        if matches {
            records.insert(key, new);
        }
        answers.push((reply, matches));
    }
    let written = files.write(&records).map(|()| *synced = records);
    for (reply, matched) in answers {
        let _ = reply.send(written.clone().map(|()| matched));
    }
}
