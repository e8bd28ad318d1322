//! A configuration cache that follows its table, so that looking a setting up costs no round trip.

use std::collections::BTreeMap;
use std::error::Error;

use futures::TryStreamExt;
use tokio::sync::watch;
use tokio_rdma::names::{Client, Directory, Value};
use tokio_rdma::{Access, Endpoint, ErrorKind, Fabric};

const COLOUR: usize = 0;
const GREETING: usize = 1;

type Settings = BTreeMap<usize, Value>;

/// Keeps `cache` up to date. While there is no owner, it keeps the values that it has.
async fn follow(client: Client, cache: watch::Sender<Settings>) -> tokio_rdma::Result<()> {
    let mut changes = client.open_table("settings").await?.watch();
    loop {
        match changes.try_next().await {
            Ok(Some(value)) => cache.send_modify(|all| drop(all.insert(value.index(), value))),
            Ok(None) => return Ok(()),
            Err(error) if error.is_retryable() => eprintln!("the settings may be old: {error}"),
            // The table went with the owner's memory, and its successor starts afresh.
            Err(error) if error.kind() == ErrorKind::OwnerRestarted => {
                changes = client.open_table("settings").await?.watch();
                cache.send_replace(Settings::new());
            }
            Err(error) => return Err(error),
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let endpoint = Endpoint::builder().fabric(Fabric::Auto).build()?;
    eprintln!("fabric: {}", endpoint.fabric());

    // The owner.
    let directory = Directory::new(&endpoint)?;
    let table = directory
        .publish_table("settings", 16, 256, Access::READ)
        .await?;
    table.write(GREETING, b"hello")?;
    let listener = endpoint.listen((endpoint.local_ip()?, 0)).await?;
    let owner = listener.local_addr();
    tokio::spawn(directory.serve(listener));

    // Any other host.
    let client = Client::builder(&endpoint)
        .reconnect(true)
        .connect(owner)
        .await?;
    let (sender, mut cache) = watch::channel(Settings::new());
    tokio::spawn(async {
        if let Err(error) = follow(client, sender).await {
            eprintln!("{error}");
        }
    });

    for colour in ["blue", "green", "red"] {
        let version = table.write(COLOUR, colour.as_bytes())?;
        let is_new = |all: &Settings| all.get(&COLOUR).is_some_and(|it| it.version() == version);
        let settings = cache.wait_for(is_new).await?;
        let text = |index| String::from_utf8_lossy(&settings[&index]);
        println!("{} in {}", text(GREETING), text(COLOUR));
    }
    Ok(())
}
