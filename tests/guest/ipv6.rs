//! IPv6 on both fabrics. The guest always has it, and its host may not.

use tokio_rdma::{Access, Endpoint, Fabric};

use crate::guest::*;

#[test]
fn both_fabrics_listen_connect_and_add_over_ipv6() {
    beside_others(async {
        for (fabric, addr) in [
            (Fabric::Soft, "[::1]:0"),
            (Fabric::Verbs, "[2001:db8::1]:0"),
        ] {
            let endpoint = Endpoint::builder().fabric(fabric).build().unwrap();
            let region = endpoint.share(8, Access::ATOMIC).unwrap();
            let mut listener = endpoint.listen(addr).await.unwrap();
            let connecting = endpoint.connect(listener.local_addr().to_string());
            let (client, _server) =
                tokio::try_join!(connecting, accept(&mut listener, &region)).unwrap();
            assert!(client.peer_addr().is_ipv6());
            assert_eq!(first_word(&client).fetch_add(5).await.unwrap(), 0);
            assert_eq!(region.load_u64(0).unwrap(), 5);
        }
    });
}
