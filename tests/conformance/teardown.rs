//! The error state, disconnection and release.

use std::sync::Arc;

use test_support::device::{End, Rig, Work};
use tokio::sync::oneshot;
use tokio_rdma_device::{Access, Memory, Status};

cases!(
    the_first_failure_flushes_the_rest_in_order,
    a_failed_responder_flushes_its_receives,
    disconnected_flushes_nothing_until_it_is_answered,
    dropping_an_end_disconnects_it,
    destroying_a_queue_pair_flushes_nothing,
    memory_comes_back_once_deregistered,
);

const FLUSHED: Status = Status::WR_FLUSH_ERR;

async fn the_first_failure_flushes_the_rest_in_order(rig: Rig) {
    let (mut client, server) = rig.connect().await;
    let (region, ones) = (server.shared(&[0; 3]).await, client.private(&[1]).await);
    let write = |offset, id| Work::write(region.remote(offset), &[ones.whole()]).id(id);
    // Failures complete whether or not they were signalled.
    client.post([
        write(0, 1),
        write(3, 2).unsignalled(),
        write(1, 3).unsignalled(),
        write(2, 4),
    ]);
    let outcomes = [
        (1, Status::SUCCESS),
        (2, Status::REM_ACCESS_ERR),
        (3, FLUSHED),
        (4, FLUSHED),
    ];
    assert_eq!(client.outcomes(4).await, outcomes);
    client.post([write(1, 5), write(2, 6)]);
    assert_eq!(client.outcomes(2).await, [(5, FLUSHED), (6, FLUSHED)]);
    assert_eq!(region.bytes(), [1, 0, 0]);
}

async fn a_failed_responder_flushes_its_receives(rig: Rig) {
    let (mut client, mut server) = rig.connect().await;
    let (inbox, source) = (server.private(&[0; 2]).await, client.private(&[1]).await);
    server.receive(1, inbox.part(0, 1));
    server.receive(2, inbox.part(1, 1));
    let forbidden = Work::write(inbox.remote(0), &[source.whole()]);
    assert_eq!(client.run(forbidden).await, Status::REM_ACCESS_ERR);
    assert_eq!(server.outcomes(2).await, [(1, FLUSHED), (2, FLUSHED)]);
    assert_eq!(inbox.bytes(), [0, 0]);
}

async fn disconnected_flushes_nothing_until_it_is_answered(rig: Rig) {
    for reverse in [false, true] {
        let (client, server) = rig.connect().await;
        let (mut leaver, mut stayer) = if reverse {
            (server, client)
        } else {
            (client, server)
        };
        leaver.try_receive(1, None).unwrap();
        stayer.try_receive(2, None).unwrap();

        leaver.id.cm.disconnect().await.unwrap();
        assert_eq!(leaver.outcomes(1).await, [(1, FLUSHED)]);
        stayer.id.disconnected().await;
        stayer.assert_no_completion().await;

        stayer.id.cm.disconnect().await.unwrap();
        assert_eq!(stayer.outcomes(1).await, [(2, FLUSHED)]);
        leaver.id.disconnected().await;
    }
}

async fn dropping_an_end_disconnects_it(rig: Rig) {
    let (client, mut server) = rig.connect().await;
    drop(client);
    server.id.disconnected().await;
    let (mut client, server) = rig.connect().await;
    drop(server);
    client.id.disconnected().await;
}

async fn destroying_a_queue_pair_flushes_nothing(rig: Rig) {
    let (mut client, _server) = rig.connect().await;
    client.try_receive(1, None).unwrap();
    client.post([Work::send(&[]).id(2)]);
    let End {
        id: _id,
        queue,
        queue_pair,
        ..
    } = client;
    let (sender, destroyed) = oneshot::channel();
    queue_pair.destroy(Box::new(|result| drop(sender.send(result))));
    destroyed.await.unwrap().unwrap();
    assert_eq!(queue.poll(&mut [Default::default(); 2]).unwrap(), 0);
}

async fn memory_comes_back_once_deregistered(rig: Rig) {
    let domain = rig.device.create_domain().await.unwrap();
    for explicitly in [true, false] {
        let memory = Arc::new(Memory::from_owner(vec![1u8, 2, 3]));
        let registration = domain
            .register(Arc::clone(&memory), Access::all())
            .await
            .unwrap();
        assert!(
            Arc::strong_count(&memory) > 1,
            "the device holds what is registered"
        );
        let reclaimed = memory.reclaim();
        if explicitly {
            registration.deregister().await.unwrap();
        } else {
            drop(registration);
        }
        assert_eq!(
            reclaimed.await.unwrap().downcast_ref(),
            Some(&vec![1u8, 2, 3])
        );
    }
}
