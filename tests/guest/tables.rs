//! A table across a link on which Soft-RoCE cuts READs short.

use std::time::Duration;

use tokio_rdma::Access;
use tokio_rdma::names::{Client, Directory};

use crate::guest::*;

/// With two long READs and a SEND in flight, about one round in twenty has a READ that succeeds
/// without its last packets. That also fails the connection, so there are spare clients.
#[test]
fn no_read_is_wrong_on_a_link_that_cuts_them_short() {
    const LEN: usize = 8000;
    alone(async {
        let (endpoint, access) = (endpoint(), Access::READ | Access::WRITE);
        let directory = Directory::new(&endpoint).unwrap();
        let owned = directory.publish_table("t", 2, LEN, access).await.unwrap();
        let listener = endpoint.listen((SERVER, 0)).await.unwrap();
        let (addr, mut clients) = (listener.local_addr(), Vec::new());
        tokio::spawn(directory.serve(listener));
        for _ in 0..6 {
            let options = across().ack_timeout(Duration::from_millis(60));
            let client = Client::builder(&endpoint).options(options).connect(addr);
            let client = client.await.unwrap();
            clients.push((client.open_table("t").await.unwrap(), client.connection()));
        }
        let _impaired = [
            Change::netem("veth1", "delay 1ms duplicate 50%"),
            Change::netem("veth0", "delay 2ms 2ms"),
        ];
        for (table, connection) in clients {
            let mut right = 0;
            for round in (0..=u8::MAX).take_while(|_| !connection.is_closed()) {
                let version = owned.write(0, &[round; LEN]).unwrap();
                let ended = tokio::join!(biased; table.read(0), table.read(0), table.write(1, b""));
                for read in [ended.0, ended.1].into_iter().flatten() {
                    assert_eq!(read.version(), version, "it is stale");
                    assert!(read[..] == [round; LEN], "it is not whole");
                    right += 1;
                }
            }
            // Nothing writes that value during a read, so any other READ was cut short.
            if connection.stats().bytes_read / (24 + LEN as u64) > right {
                return println!("a READ was cut short after {right} right ones");
            }
        }
        panic!("the link cuts no READ short");
    });
}
