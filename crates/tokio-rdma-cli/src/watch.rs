//! `watch`: a counter's value at each change, through restarts and failovers.

use futures::TryStreamExt;
use serde_json::json;
use tokio_rdma::{ErrorKind, Fabric, Options};

use crate::counters::Target;
use crate::exit::{Failure, Status};
use crate::{fabric, output};

/// It ends only by a failure or a signal.
pub async fn run(fabric: Fabric, target: Target) -> Result<Status, Failure> {
    // Whatever became of a load, it changed nothing.
    let printed = print_values(fabric, target).await;
    printed.map_err(|failure| failure.with_status(Status::FAILED))
}

async fn print_values(fabric: Fabric, target: Target) -> Result<Status, Failure> {
    let Target { addr, name, format } = target;
    let endpoint = fabric::open(fabric, Options::new())?;
    output::note_warnings();
    let builder = fabric::client_builder(&endpoint).reconnect(true);
    let builder = builder.timeout(fabric::OUTAGE);
    let client = builder.connect_any(addr.of_peers(&endpoint)?).await?;
    let mut printed = None;
    loop {
        let mut values = client.open_counter(&name).await?.watch();
        loop {
            match values.try_next().await {
                Ok(Some(value)) if printed.replace(value) != Some(value) => {
                    let object = json!({ "name": name, "value": value });
                    output::data(format.json, &object, value)?;
                }
                Ok(Some(_)) => {}
                Err(error) if error.kind() != ErrorKind::OwnerRestarted => return Err(error.into()),
                _ => break,
            }
        }
        output::note(format_args!(
            "the owner has restarted, so {name:?} is a new counter"
        ));
    }
}
