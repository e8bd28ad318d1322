//! What a card enforces, on each carrier.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_rdma_device::*;
use tokio_rdma_soft::sim::Network;

use crate::harness::*;

macro_rules! on_each_carrier {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[tokio::test]
            async fn tcp() {
                super::$test(super::Setup::tcp()).await;
            }

            #[tokio::test(start_paused = true)]
            async fn sim() {
                for seed in 0..8 {
                    let network = super::Network::new(seed);
                    let hosts = [network.host(), network.host()];
                    super::$test(super::Setup::sim(&hosts[0], &hosts[1])).await;
                    for host in hosts {
                        assert_eq!(host.counters().live, Default::default());
                    }
                }
            }
        }
    )*};
}

on_each_carrier![
    the_handshake_swaps_depths_and_pads_private_data,
    rejections_give_their_reasons,
    a_depth_beyond_the_devices_limit_is_refused,
    pipelined_adds_see_every_prior_value,
    scattered_messages_arrive_whole,
    refusals_fail_both_ends_and_flush,
    local_mistakes_fail_in_their_turn,
    empty_transfers_need_no_key,
    send_slots_come_free_only_by_polling,
    an_overrun_ruins_the_completion_queue,
    a_send_waits_for_its_receive_and_blocks_nothing_else,
    rnr_retries_run_out,
    depths_hold_at_both_ends,
    a_disconnect_flushes_only_the_end_that_calls_it,
    a_silent_peer_times_out,
    deregistering_stops_a_transfer_in_flight,
];

fn padded(data: &[u8], len: usize) -> Vec<u8> {
    let mut data = data.to_vec();
    data.resize(len, 0);
    data
}

async fn the_handshake_swaps_depths_and_pads_private_data(mut setup: Setup) {
    setup.ask = ConnectParams {
        private_data: b"hello".into(),
        ..params(16, 4)
    };
    let (mut listener, addr) = setup.listen().await;
    let mut client = setup.dial(addr).await;
    let (id, greeting) = listener.request().await;
    assert_eq!(
        greeting,
        Greeting {
            depths: params(4, 16).depths,
            private_data: padded(b"hello", 56)
        }
    );
    let mut server = End::new(id, &setup).await;
    let reply = ConnectParams {
        private_data: b"there".into(),
        ..params(2, 64)
    };
    server.cm.id.accept(reply).await.unwrap();
    let greeting = Greeting {
        depths: params(64, 2).depths,
        private_data: padded(b"there", 196),
    };
    assert_eq!(client.cm.established().await, greeting);
    assert_eq!(server.cm.established().await, Greeting::default());
    assert_eq!(client.cm.id.local_addr(), server.cm.id.peer_addr());
    assert_eq!(server.cm.id.local_addr(), Some(addr));
}

async fn rejections_give_their_reasons(setup: Setup) {
    let rejected = |status, data| CmEvent::Rejected {
        status,
        private_data: padded(data, 148),
    };
    let (mut listener, addr) = setup.listen().await;
    let mut client = setup.dial(addr).await;
    let request = listener.request().await.0;
    assert_eq!(
        request.id.reject(vec![0; 149]).await.unwrap_err().kind,
        ErrorKind::InvalidInput
    );
    request.id.reject(b"no".into()).await.unwrap();
    client.cm.expect(rejected(28, b"no")).await;

    let mut client = setup.dial(addr).await;
    drop(listener.request().await);
    client.cm.expect(rejected(28, b"")).await;

    let mut client = setup.dial(addr).await;
    let server = End::new(listener.request().await.0, &setup).await;
    let oversized = ConnectParams {
        private_data: vec![0; 197],
        ..params(1, 1)
    };
    assert!(
        server
            .cm
            .id
            .accept(oversized)
            .await
            .unwrap_err()
            .message
            .contains("196")
    );
    client.cm.expect(rejected(28, b"")).await;

    let client = setup.dial(addr).await;
    let mut server = End::new(listener.request().await.0, &setup).await;
    drop(client);
    if server.cm.id.accept(params(1, 1)).await.is_ok() {
        server.cm.expect(rejected(4, b"")).await;
    }

    let rival = Id::create(&setup.server).await;
    assert_eq!(
        rival.id.bind(addr).await.unwrap_err().kind,
        ErrorKind::AddrInUse
    );
    drop(listener);
    rival.id.bind(addr).await.unwrap();
    drop(rival);
    setup.dial(addr).await.cm.expect(rejected(8, b"")).await;
}

async fn a_depth_beyond_the_devices_limit_is_refused(setup: Setup) {
    let (mut listener, addr) = setup.listen().await;
    let _client = setup.dial(addr).await;
    let server = End::new(listener.request().await.0, &setup).await;
    let error = server.cm.id.accept(params(1, 200)).await.unwrap_err();
    assert!(
        error.message.contains("responder_resources is 200"),
        "{error}"
    );
}

async fn pipelined_adds_see_every_prior_value(setup: Setup) {
    let (mut client, server) = setup.connect().await;
    let (word, cells) = (server.shared(8).await, client.private(8 * 64).await);
    let segments: Vec<_> = (0..64).map(|cell| [cells.part(8 * cell, 8)]).collect();
    let mut chain: Vec<Op<'_>> = segments
        .iter()
        .map(|cell| (add(word.at(0), 1), QUIET, &cell[..]))
        .collect();
    chain[63].1 = SIGNALED;
    let mut priors = Vec::new();
    for _ in 0..10 {
        client.post(&chain);
        assert_eq!(
            client.completion().await,
            Completion {
                id: 63,
                ..Completion::default()
            }
        );
        priors.extend((0..64).map(|cell| cells.word(8 * cell)));
    }
    priors.sort_unstable();
    assert_eq!(priors, (0..640).collect::<Vec<_>>());

    for (expected, after) in [(1, 640), (640, 0x0102)] {
        let swap = Opcode::CompareSwap {
            remote: word.at(0),
            expected,
            new: 0x0102,
        };
        assert_eq!(client.run(swap, &segments[0]).await, Status::SUCCESS);
        assert_eq!((cells.word(0), word.word(0)), (640, after));
    }
}

async fn scattered_messages_arrive_whole(setup: Setup) {
    const LEN: u32 = 300_007;
    let (mut client, mut server) = setup.connect().await;
    let (source, back) = (
        client.private(LEN as usize).await,
        client.private(LEN as usize).await,
    );
    let (target, inbox) = (
        server.shared(LEN as usize).await,
        server.private(LEN as usize).await,
    );
    let data: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
    source.memory.write(0, &data).unwrap();
    let split = |region: &Region| {
        [
            region.part(0, 3),
            region.part(3, 70_000),
            region.part(70_003, LEN - 70_003),
        ]
    };

    server.receive(1, inbox.all()[0]);
    server.receive(2, inbox.all()[0]);
    client.post(&[
        (
            Opcode::Write {
                remote: target.at(0),
                immediate: Some(7),
            },
            QUIET,
            &split(&source),
        ),
        (SEND, QUIET, &split(&source)),
        (read(target.at(0)), SIGNALED, &split(&back)),
    ]);
    let received = Completion {
        len: LEN,
        ..Completion::default()
    };
    assert_eq!(
        server.completion().await,
        Completion {
            id: 1,
            immediate: Some(7),
            written: true,
            ..received
        }
    );
    assert_eq!(server.completion().await, Completion { id: 2, ..received });
    assert_eq!(client.status().await, Status::SUCCESS);
    assert!(back.bytes() == data && inbox.bytes() == data);

    let mut unregistered = *b"inline!!";
    let segment = Segment {
        addr: unregistered.as_ptr().expose_provenance() as u64,
        len: 8,
        lkey: 0,
    };
    client.post(&[(
        write(target.at(0)),
        SIGNALED | SendFlags::INLINE,
        &[segment],
    )]);
    unregistered.fill(0);
    assert_eq!(client.status().await, Status::SUCCESS);
    assert_eq!(&target.word(0).to_ne_bytes(), b"inline!!");
}

async fn refusals_fail_both_ends_and_flush(setup: Setup) {
    let denied = (Status::REM_ACCESS_ERR, AsyncEvent::QP_ACCESS_ERR);
    let invalid = (Status::REM_INV_REQ_ERR, AsyncEvent::QP_REQ_ERR);
    let (_, other_domain) = setup.connect().await;
    let foreign = other_domain.shared(16).await;
    for case in 0..8 {
        let (mut client, mut server) = setup.connect().await;
        let (cell, region) = (client.private(8).await, server.shared(16).await);
        let readable = server.region(16, Access::REMOTE_READ).await;
        let (opcode, (status, event)) = [
            (add(region.at(4), 1), invalid),
            (add(region.at(16), 1), denied),
            (write(region.at(9)), denied),
            (
                read(Remote {
                    addr: u64::MAX - 3,
                    ..region.at(0)
                }),
                denied,
            ),
            (
                read(Remote {
                    rkey: region.registration.lkey(),
                    ..region.at(0)
                }),
                denied,
            ),
            (write(readable.at(0)), denied),
            (add(readable.at(0), 1), denied),
            (write(foreign.at(0)), denied),
        ][case];
        cell.set(0, u64::MAX);
        server.receive(9, region.part(0, 8));
        client.post(&[
            (write(region.at(0)), QUIET, &[]),
            (opcode, QUIET, &cell.all()),
            (write(region.at(0)), QUIET, &cell.all()),
        ]);
        assert_eq!(
            client.completion().await,
            Completion {
                id: 1,
                status,
                ..Completion::default()
            }
        );
        assert_eq!(client.status().await, Status::WR_FLUSH_ERR);
        assert_eq!(client.run(SEND, &[]).await, Status::WR_FLUSH_ERR);
        server.cm.expect(CmEvent::Async(event)).await;
        assert_eq!(server.status().await, Status::WR_FLUSH_ERR);
        assert_eq!(
            [region.bytes(), readable.bytes(), foreign.bytes()],
            [[0; 16]; 3]
        );
    }

    let (mut client, mut server) = setup.connect().await;
    let (message, inbox) = (client.private(9).await, server.private(8).await);
    server.receive(0, inbox.all()[0]);
    assert_eq!(
        client.run(SEND, &message.all()).await,
        Status::REM_INV_REQ_ERR
    );
    assert_eq!(server.status().await, Status::LOC_LEN_ERR);
}

async fn local_mistakes_fail_in_their_turn(setup: Setup) {
    for case in 0..4 {
        let (mut client, server) = setup.connect().await;
        let (cell, word) = (client.private(8).await, server.shared(8).await);
        let unwritable = client.region(8, Access::empty()).await;
        let (opcode, segment, status, after) = [
            (write(word.at(0)), cell.part(1, 8), Status::LOC_PROT_ERR, 1),
            (
                read(word.at(0)),
                unwritable.part(0, 8),
                Status::LOC_PROT_ERR,
                1,
            ),
            (add(word.at(0), 1), cell.part(0, 4), Status::LOC_LEN_ERR, 1),
            // The key is looked at only when the reply comes.
            (
                add(word.at(0), 1),
                Segment {
                    lkey: 0,
                    ..cell.part(0, 8)
                },
                Status::LOC_PROT_ERR,
                2,
            ),
        ][case];
        client.post(&[
            (add(word.at(0), 1), SIGNALED, &cell.all()),
            (opcode, QUIET, &[segment]),
        ]);
        assert_eq!(
            (client.status().await, client.status().await),
            (Status::SUCCESS, status)
        );
        assert_eq!(word.word(0), after);
    }
}

async fn empty_transfers_need_no_key(setup: Setup) {
    let (mut client, _server) = setup.connect().await;
    assert_eq!(
        client.run(write(Remote::default()), &[]).await,
        Status::SUCCESS
    );
    assert_eq!(
        client.run(read(Remote::default()), &[]).await,
        Status::SUCCESS
    );
}

async fn send_slots_come_free_only_by_polling(setup: Setup) {
    let (mut client, mut server) = Setup { queue: 3, ..setup }.connect().await;
    let inbox = server.private(8).await;
    server.receive(0, inbox.all()[0]);
    let nothing: Op<'_> = (write(Remote::default()), QUIET, &[]);
    client.post(&[nothing, (SEND, SIGNALED, &[]), nothing]);
    server.completion().await;
    sleep(Duration::from_millis(20)).await;
    let full = client.try_post(&[nothing]).unwrap_err();
    assert_eq!(
        (full.posted, full.error.raw_os_error()),
        (0, Some(libc::ENOMEM))
    );
    client.completion().await;
    assert_eq!(client.try_post(&[nothing; 3]).unwrap_err().posted, 2);
}

async fn an_overrun_ruins_the_completion_queue(setup: Setup) {
    let (mut client, _server) = Setup {
        completions: 2,
        ..setup
    }
    .connect()
    .await;
    client.post(&[(write(Remote::default()), SIGNALED, &[][..]); 3]);
    client.cm.expect(CmEvent::Async(AsyncEvent::CQ_ERR)).await;
    assert!(client.poll().is_some() && client.poll().is_some());
    assert!(client.cq.poll(&mut [Completion::default()]).is_err());
}

async fn a_send_waits_for_its_receive_and_blocks_nothing_else(setup: Setup) {
    let (mut client, mut server) = setup.connect().await;
    let (message, inbox) = (client.shared(200_000).await, server.private(200_000).await);
    let (word, cell) = (server.shared(8).await, client.private(8).await);
    message.set(199_992, 5);
    client.post(&[
        (SEND, SIGNALED, &message.all()),
        (add(word.at(0), 1), SIGNALED, &cell.all()),
    ]);
    sleep(Duration::from_millis(30)).await;
    assert_eq!(
        server.run(read(message.at(0)), &inbox.all()).await,
        Status::SUCCESS
    );
    assert_eq!((client.poll(), word.word(0)), (None, 0));

    inbox.set(199_992, 0);
    server.receive(0, inbox.all()[0]);
    assert_eq!(
        (client.status().await, client.status().await),
        (Status::SUCCESS, Status::SUCCESS)
    );
    assert_eq!(
        (
            server.completion().await.len,
            inbox.word(199_992),
            word.word(0)
        ),
        (200_000, 5, 1)
    );

    client.post(&[(SEND, SIGNALED, &message.all())]);
    drop(server);
    client.cm.expect(CmEvent::Disconnected { status: 0 }).await;
}

async fn rnr_retries_run_out(mut setup: Setup) {
    // Two pauses of 10.24 ms. The client's own count governs only the server's SENDs.
    setup.grant = ConnectParams {
        rnr_retry_count: 2,
        rnr_timer: 20,
        ..setup.grant
    };
    let (mut client, _server) = setup.connect().await;
    let start = Instant::now();
    assert_eq!(client.run(SEND, &[]).await, Status::RNR_RETRY_EXC_ERR);
    assert!(start.elapsed() >= Duration::from_micros(20_480));
}

async fn depths_hold_at_both_ends(setup: Setup) {
    let (mut client, server) = Setup {
        grant: params(0, 0),
        ack_timeout: 8,
        ..setup.clone()
    }
    .connect()
    .await;
    let (cell, word) = (client.private(8).await, server.shared(8).await);
    client.post(&[(add(word.at(0), 1), SIGNALED, &cell.all())]);
    sleep(Duration::from_millis(50)).await;
    assert_eq!((client.poll(), word.word(0)), (None, 0));

    // The reply grants a depth, but the queue pair got its rights from the request.
    let (mut client, server) = Setup {
        ask: params(0, 0),
        ..setup
    }
    .connect()
    .await;
    let (cell, word) = (client.private(8).await, server.shared(8).await);
    assert_eq!(
        client.run(write(word.at(0)), &cell.all()).await,
        Status::SUCCESS
    );
    assert_eq!(
        client.run(read(word.at(0)), &cell.all()).await,
        Status::REM_INV_REQ_ERR
    );
}

async fn a_disconnect_flushes_only_the_end_that_calls_it(setup: Setup) {
    let (mut client, mut server) = setup.connect().await;
    let inboxes = [client.private(8).await, server.private(8).await];
    client.receive(0, inboxes[0].all()[0]);
    server.receive(0, inboxes[1].all()[0]);
    client.cm.id.disconnect().await.unwrap();
    assert_eq!(client.status().await, Status::WR_FLUSH_ERR);
    server.cm.expect(CmEvent::Disconnected { status: 0 }).await;
    assert!(server.poll().is_none() && client.cm.events.is_empty());
    server.cm.id.disconnect().await.unwrap();
    assert_eq!(server.status().await, Status::WR_FLUSH_ERR);
    client.cm.expect(CmEvent::Disconnected { status: 0 }).await;
}

async fn a_silent_peer_times_out(setup: Setup) {
    let (mut client, server) = Setup {
        ack_timeout: 12,
        ..setup
    }
    .connect()
    .await;
    server
        .qp
        .into_inner()
        .unwrap()
        .destroy(Box::new(Result::unwrap));
    let start = Instant::now();
    assert_eq!(
        client.run(write(Remote::default()), &[]).await,
        Status::RETRY_EXC_ERR
    );
    assert!(start.elapsed() >= 7 * Duration::from_nanos(4096 << 12));
}

async fn deregistering_stops_a_transfer_in_flight(setup: Setup) {
    const LEN: usize = 8 << 20;
    let (mut client, server) = setup.connect().await;
    let (source, target) = (client.private(LEN).await, server.shared(LEN).await);
    source.memory.write(0, &vec![1; LEN]).unwrap();
    let (chain, segments) = (write(target.at(0)), source.all());
    client.post(&[(chain, SIGNALED, &segments[..]); 64]);
    while target.word(0) == 0 {
        tokio::task::yield_now().await;
    }
    target.registration.deregister().await.unwrap();
    assert_eq!(std::sync::Arc::strong_count(&target.memory), 1);
    let status = loop {
        match client.status().await {
            Status::SUCCESS => {}
            status => break status,
        }
    };
    assert_eq!(status, Status::REM_ACCESS_ERR);
}

#[tokio::test]
async fn sixty_four_mebibytes_cross_in_both_directions_at_once() {
    const LEN: usize = 64 << 20;
    let (mut client, mut server) = Setup::tcp().connect().await;
    let (near, far) = (client.shared(LEN).await, server.shared(LEN).await);
    let (copy, back) = (server.private(LEN).await, client.private(LEN).await);
    let data: Vec<_> = (0..LEN as u64 / 8).flat_map(u64::to_be_bytes).collect();
    near.memory.write(0, &data).unwrap();
    server.post(&[(read(near.at(0)), SIGNALED, &copy.all())]);
    client.post(&[
        (write(far.at(0)), QUIET, &near.all()),
        (read(far.at(0)), SIGNALED, &back.all()),
    ]);
    assert_eq!(
        (client.status().await, server.status().await),
        (Status::SUCCESS, Status::SUCCESS)
    );
    assert!(copy.bytes() == data && back.bytes() == data);
}
