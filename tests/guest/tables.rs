//! A table across a link on which Soft-RoCE cuts READs short.

use std::time::Duration;

use tokio_rdma::Access;
use tokio_rdma::names::{Client, Directory};

use crate::guest::*;

/// Soft-RoCE answers a repeated SEND with a bare acknowledgement of the latest request. If that is a
/// READ whose reply was lost, it succeeds without its last packet, which may be its only one.
#[test]
fn no_read_is_wrong_on_a_link_that_cuts_them_short() {
    alone(async {
        let endpoint = endpoint();
        let directory = Directory::new(&endpoint).unwrap();
        let listener = endpoint.listen((SERVER, 0)).await.unwrap();
        let options = across().ack_timeout(Duration::from_millis(60));
        let builder = Client::builder(&endpoint).options(options).reconnect(true);
        let addr = listener.local_addr();
        tokio::spawn(directory.serve(listener));
        let client = builder.connect(addr).await.unwrap();
        let mut tables = Vec::new();
        for len in [64, 1500] {
            let name = len.to_string();
            let owned = directory.publish_table(&name, 1, len, Access::READ).await;
            tables.push((owned.unwrap(), client.open_table(&name).await.unwrap()));
        }
        let _impaired = [
            Change::netem("veth1", "delay 1ms 1ms duplicate 50%"),
            Change::netem("veth0", "loss 10%"),
        ];
        for (owned, table) in tables {
            let (len, mut repeated) = (table.max_value_len(), 0);
            // Nothing writes during a read, so only a READ that was cut short is repeated.
            for round in 0..2000 {
                let value = vec![round as u8; len];
                let version = owned.write(0, &value).unwrap();
                let connection = client.connection();
                let before = connection.stats().bytes_read;
                let (_, read) = tokio::join!(biased; client.list(), async {
                    tokio::task::yield_now().await;
                    table.read(0).await
                });
                match read {
                    Ok(read) => assert_eq!((read.version(), &read[..]), (version, &value[..])),
                    Err(error) => assert!(error.is_retryable(), "{error}"),
                }
                repeated += u32::from(connection.stats().bytes_read - before > 2 * len as u64);
                if repeated == 2 {
                    println!("of {round} reads of {len} bytes, 2 were cut short");
                    break;
                }
            }
            assert_eq!(repeated, 2, "the link cuts no READ short");
        }
    });
}
