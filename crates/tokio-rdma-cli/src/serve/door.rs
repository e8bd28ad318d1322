//! Where each request to connect goes: to the objects, to a benchmark's word, or away.

use tokio_rdma::names::{Applicant, Directory, Gate, Secret};
use tokio_rdma::{Endpoint, Error, ErrorKind, Request};

use crate::bench::scratch;
use crate::{output, secret};

const SECRET_NEEDED: &[u8] = b"this owner asks for a secret";

#[derive(Clone)]
pub enum Door {
    Open(Endpoint, Directory),
    Gated(Gate),
}

impl Door {
    pub fn new(endpoint: &Endpoint, directory: &Directory) -> Self {
        let (ours, directory) = (endpoint.clone(), directory.clone());
        let Some(secret) = secret::get() else {
            return Self::Open(ours, directory);
        };
        Self::Gated(Gate::new(endpoint, move |applicant| {
            admit(applicant, secret.clone(), ours.clone(), directory.clone())
        }))
    }

    /// It says nothing of peers that are turned away. The library does, too seldom to flood the log.
    pub async fn attend(self, request: Request) {
        let peer = request.peer_addr();
        let served = match (self, scratch::is_asked_for(&request)) {
            (Self::Open(_, directory), false) => directory.serve_one(request).await,
            (Self::Open(endpoint, _), true) => scratch::serve(&endpoint, request).await,
            (Self::Gated(gate), false) => return drop(gate.serve_one(request).await),
            (Self::Gated(_), true) => return drop(request.reject(SECRET_NEEDED).await),
        };
        if let Err(error) = served
            && !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::Rejected)
        {
            output::note(format_args!("client {peer}: {error}"));
        }
    }
}

async fn admit(
    applicant: Applicant,
    secret: Secret,
    endpoint: Endpoint,
    directory: Directory,
) -> tokio_rdma::Result<Directory> {
    if !applicant.knows(&secret) {
        Err(Error::new(ErrorKind::NotAdmitted, "the secret is wrong"))
    } else if scratch::is_applied_for(&applicant) {
        scratch::directory(&endpoint).await
    } else {
        Ok(directory)
    }
}
