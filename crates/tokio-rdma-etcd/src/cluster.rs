//! The settings that the owners of one cluster have in common.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fmt, process};

use tokio_rdma::{Error, ErrorKind, Result};

use crate::Candidate;
use crate::gateway::Gateway;
use crate::kv::Kv;
use crate::member::{Login, Member};
use crate::tls::Tls;

/// A name in etcd that several owners share. Clones share their connections.
#[derive(Clone, Debug)]
pub struct Cluster(Arc<Settings>);

#[derive(Debug)]
pub(crate) struct Settings {
    pub kv: Kv,
    pub name: String,
    pub label: String,
    pub validity: Duration,
    /// Whether etcd has been seen to have the record of an owner, which is never deleted.
    pub has_had_owner: AtomicBool,
}

impl Cluster {
    /// Starts to describe the cluster `name`, which is 1 to 255 bytes and has no `/`.
    ///
    /// `urls` are the client URLs of the members of one etcd, such as `https://etcd-a:2379`. Without
    /// a port it is 2379, and `USER:PASSWORD@` before a host is like [`ClusterBuilder::password`].
    pub fn builder(
        urls: impl IntoIterator<Item: Into<String>>,
        name: impl Into<String>,
    ) -> ClusterBuilder {
        ClusterBuilder {
            urls: urls.into_iter().map(Into::into).collect(),
            name: name.into(),
            label: format!("process {}", process::id()),
            validity: Duration::from_secs(3),
            login: None,
            tls: Tls::default(),
        }
    }

    /// The store for one life of an owner.
    ///
    /// Take each life's from the same `Cluster`. It remembers what etcd has shown, and once that is
    /// lost or deleted every life fails as [`InvalidData`](ErrorKind::InvalidData). Do not start
    /// again after that: a new process cannot tell, and would repeat ids.
    pub fn candidate(&self) -> Candidate {
        Candidate::new(self.0.clone())
    }
}

/// The settings of a [`Cluster`].
#[must_use]
pub struct ClusterBuilder {
    urls: Vec<String>,
    name: String,
    label: String,
    validity: Duration,
    login: Option<Login>,
    tls: Tls,
}

impl ClusterBuilder {
    /// The user to sign in as when etcd asks. It must be able to read and write `/tokio-rdma/NAME/`.
    pub fn password(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        let (user, password) = (user.into(), password.into());
        self.login = Some(Login { user, password });
        self
    }

    /// The certificate authorities to trust for `https`, in PEM, in place of the system's.
    pub fn authorities(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls.authorities = Some(pem.into());
        self
    }

    /// The certificate chain to present to etcd, and its private key, both in PEM.
    pub fn identity(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.tls.identity = Some((chain.into(), key.into()));
        self
    }

    /// What the key `/tokio-rdma/NAME/leader` tells people while this owner leads. The default is
    /// the id of the process.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// Sets the [validity](tokio_rdma::names::Store::validity). The default is 3 s.
    ///
    /// The lease in etcd lasts 2 s longer, and a takeover waits for first the lease and then the
    /// validity to end.
    pub fn validity(mut self, validity: Duration) -> Self {
        self.validity = validity;
        self
    }

    /// Checks the settings, and fails as [`InvalidInput`](ErrorKind::InvalidInput) if one is wrong.
    ///
    /// It does not contact etcd. For `https` without [`authorities`](Self::authorities) it reads the
    /// system's certificates from the disk.
    pub fn build(self) -> Result<Cluster> {
        let settings = self.settings().map_err(|cause| {
            Error::new(ErrorKind::InvalidInput, format!("cannot use etcd: {cause}"))
        })?;
        Ok(Cluster(Arc::new(settings)))
    }

    fn settings(self) -> Result<Settings, String> {
        let name = self.name;
        if !(1..=255).contains(&name.len()) || name.contains('/') {
            return Err(format!(
                "the cluster's name must be 1 to 255 bytes with no `/`, and is {name:?}"
            ));
        }
        let (mut members, mut login) = (Vec::new(), self.login);
        for url in &self.urls {
            let (member, in_url) = Member::parse(url)?;
            members.push(member);
            login = login.or(in_url);
        }
        let secure = members.first().ok_or("no URL was given")?.is_secure();
        if members.iter().any(|member| member.is_secure() != secure) {
            return Err("its URLs mix http and https: use one or the other".into());
        }
        let gateway = Gateway::new(members, self.tls.config(secure)?, login);
        Ok(Settings {
            kv: Kv::new(gateway),
            name,
            label: self.label,
            validity: self.validity,
            has_had_owner: AtomicBool::new(false),
        })
    }
}

/// It leaves out the URLs and the keys, which can hold secrets.
impl fmt::Debug for ClusterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterBuilder")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
