//! TLS over RDMA, which by itself neither authenticates nor encrypts.
//!
//! TLS covers the bytes of the stream. It does not cover atomics or READs on its connection.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Parser, Subcommand};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rdma::stream::{RdmaListener, RdmaStream};
use tokio_rdma::{Endpoint, Fabric};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// An encrypted echo, over RDMA.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Role,
    /// auto, verbs or soft
    #[arg(long, global = true, default_value = "auto")]
    fabric: Fabric,
}

#[derive(Subcommand)]
enum Role {
    /// Echoes for every client
    Server {
        #[arg(long, value_name = "ADDR")]
        listen: String,
        /// Its chain of certificates, as PEM
        #[arg(long, value_name = "FILE")]
        cert: PathBuf,
        /// Its private key, as PEM
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Sends a text, and prints the answer
    Client {
        addr: String,
        text: String,
        /// The certificates to trust, as PEM
        #[arg(long, value_name = "FILE")]
        ca: PathBuf,
        /// The name that the server's certificate must have
        #[arg(long)]
        name: String,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let endpoint = Endpoint::builder().fabric(args.fabric).build()?;
    #[allow(
        deprecated,
        reason = "post-quantum key exchange needs a large C library"
    )]
    let provider = Arc::new(ring::default_provider());
    match args.role {
        Role::Server { listen, cert, key } => {
            let config = ServerConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(certificates(&cert)?, PrivateKeyDer::from_pem_file(key)?)?;
            let listener = RdmaListener::bind(&endpoint, listen).await?;
            println!("listening on {}", listener.local_addr());
            serve(listener, Arc::new(config).into()).await
        }
        Role::Client {
            addr,
            text,
            ca,
            name,
        } => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates(&ca)?);
            let config = ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots);
            let connector = TlsConnector::from(Arc::new(config.with_no_client_auth()));

            let stream = RdmaStream::connect(&endpoint, addr).await?;
            let mut stream = connector.connect(name.try_into()?, stream).await?;
            stream.write_all(text.as_bytes()).await?;
            stream.shutdown().await?;
            let mut answer = String::new();
            stream.read_to_string(&mut answer).await?;
            println!("{answer}");
            Ok(())
        }
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    Ok(certificates.map_err(|error| format!("cannot read {}: {error}", file.display()))?)
}

async fn serve(listener: RdmaListener, acceptor: TlsAcceptor) -> Result<()> {
    loop {
        let (stream, peer) = listener.accept().await?;
        let accepting = acceptor.accept(stream);
        let echo = async {
            let (mut reader, mut writer) = tokio::io::split(accepting.await?);
            tokio::io::copy(&mut reader, &mut writer).await?;
            writer.shutdown().await?;
            io::Result::Ok(())
        };
        tokio::spawn(async move {
            if let Err(error) = echo.await {
                eprintln!("{peer}: {error}");
            }
        });
    }
}
