//! The in-memory fabric's profiles, and its faults on command.

use std::sync::Arc;
use std::time::Duration;

use test_support::device::*;
use tokio::time::{Instant, sleep};
use tokio_rdma_device::*;
use tokio_rdma_soft::sim::{Host, Ids, Network, Profile};

use crate::carriers::*;

/// A client that can add to a word of a server.
struct Scene {
    network: Network,
    near: Host,
    far: Host,
    client: End,
    server: End,
    cell: Buffer,
    word: Buffer,
}

impl Scene {
    async fn new() -> Self {
        Self::with(Profile::default(), |_| {}).await
    }

    async fn with(profile: Profile, prepare: impl FnOnce(&Host)) -> Self {
        let network = Network::new(1);
        let (near, far) = (
            network.host_with(profile.clone()),
            network.host_with(profile),
        );
        prepare(&far);
        let (client, server) = in_memory(&near, &far).connect().await;
        let (cell, word) = (client.private(&[0; 8]).await, server.shared(&[0; 8]).await);
        Self {
            network,
            near,
            far,
            client,
            server,
            cell,
            word,
        }
    }

    fn try_adds(&mut self, count: usize) -> Result<(), PostError> {
        let add = Work::add(self.word.remote(0), 1, self.cell.whole());
        self.client.try_post(vec![add; count])
    }

    /// How an add ends, and the word after it.
    async fn add(&mut self) -> (Status, u64) {
        self.try_adds(1).unwrap();
        (self.client.status().await, self.word.word(0))
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_request_and_a_lost_reply_look_the_same_to_the_requester() {
    let mut scene = Scene::new().await;
    scene.near.lose_next_request();
    assert_eq!(scene.add().await, (Status::RETRY_EXC_ERR, 0));
    let mut scene = Scene::new().await;
    scene.near.lose_next_reply();
    assert_eq!(scene.add().await, (Status::RETRY_EXC_ERR, 1));
}

#[tokio::test(start_paused = true)]
async fn delays_add_up() {
    let mut scene = Scene::new().await;
    scene.near.set_delay(Duration::from_millis(30));
    scene.far.set_delay(Duration::from_millis(12));
    let start = Instant::now();
    assert_eq!(scene.add().await, (Status::SUCCESS, 1));
    assert_eq!(start.elapsed(), Duration::from_millis(42));
}

#[tokio::test(start_paused = true)]
async fn a_partition_is_survived_only_if_it_heals_in_time() {
    let mut scene = Scene::new().await;
    scene.network.partition(&scene.near, &scene.far);
    scene.try_adds(1).unwrap();
    sleep(Duration::from_secs(2)).await;
    assert_eq!(scene.word.word(0), 0);
    scene.network.heal(&scene.far, &scene.near);
    assert_eq!(scene.client.status().await, Status::SUCCESS);

    scene.network.partition(&scene.near, &scene.far);
    assert_eq!(scene.add().await, (Status::RETRY_EXC_ERR, 1));
    let rig = in_memory(&scene.near, &scene.far);
    let (mut listener, addr) = rig.listen().await;
    rig.dial(addr, params(4, 4))
        .await
        .id
        .expect(CmEvent::Unreachable {
            status: -libc::ETIMEDOUT,
        })
        .await;
    scene.network.heal(&scene.near, &scene.far);
    rig.connect_to(&mut listener, addr).await;
    assert_eq!(scene.word.word(0), 1);
}

#[tokio::test(start_paused = true)]
async fn a_crash_is_silent_and_the_address_comes_back() {
    let mut scene = Scene::new().await;
    let (_old_listener, addr) = in_memory(&scene.near, &scene.far).listen().await;
    scene.far.crash();
    assert_eq!(scene.add().await, (Status::RETRY_EXC_ERR, 0));
    drop(scene.server);

    let rig = in_memory(&scene.near, &scene.far.restart());
    let mut listener = Id::new(&*rig.server).await;
    listener.cm.bind(addr).await.unwrap();
    listener.cm.listen().await.unwrap();
    rig.connect_to(&mut listener, addr).await;
    assert!(scene.client.id.events.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_removed_device_fails_every_call() {
    let mut scene = Scene::new().await;
    let device = scene.far.provider().devices().remove(0);
    scene.far.remove_device(0);
    scene
        .server
        .id
        .expect(CmEvent::Async(AsyncEvent::DEVICE_FATAL))
        .await;
    scene.server.id.expect(CmEvent::DeviceRemoval).await;
    assert!(
        scene.server.queue.arm().is_err()
            && scene
                .server
                .try_post([Work::send(&[]).unsignalled()])
                .is_err()
    );
    assert!(scene.far.provider().devices().is_empty());
    let error = device.create_domain().await.unwrap_err();
    assert_eq!(error.kind, ErrorKind::DeviceRemoved);
    assert_eq!(scene.add().await, (Status::RETRY_EXC_ERR, 0));
}

#[tokio::test(start_paused = true)]
async fn ports_and_completion_queues_fail_with_their_events() {
    let mut scene = Scene::new().await;
    scene.near.set_port_up(false);
    scene
        .client
        .id
        .expect(CmEvent::Async(AsyncEvent::PORT_ERR))
        .await;
    assert_eq!(scene.add().await, (Status::RETRY_EXC_ERR, 0));
    scene.near.set_port_up(true);
    scene
        .client
        .id
        .expect(CmEvent::Async(AsyncEvent::PORT_ACTIVE))
        .await;
    scene.far.fail_completion_queues();
    scene
        .server
        .id
        .expect(CmEvent::Async(AsyncEvent::CQ_ERR))
        .await;
    assert!(
        scene
            .server
            .queue
            .poll(&mut [Completion::default()])
            .is_err()
    );
}

#[tokio::test(start_paused = true)]
async fn a_post_fails_half_way_once() {
    let mut scene = Scene::new().await;
    scene.near.fail_next_post();
    assert_eq!(scene.try_adds(5).unwrap_err().posted, 2);
    scene.near.fail_post_after(1);
    assert_eq!(scene.try_adds(5).unwrap_err().posted, 1);
    scene.try_adds(1).unwrap();
    sleep(Duration::from_millis(1)).await;
    assert_eq!(
        (
            scene.word.word(0),
            scene.near.counters().most_fetches_outstanding
        ),
        (4, 4)
    );
}

#[tokio::test(start_paused = true)]
async fn statuses_and_events_can_be_injected() {
    let mut scene = Scene::new().await;
    scene.near.inject_status(1, Status(99));
    assert_eq!(scene.add().await, (Status::SUCCESS, 1));
    assert_eq!(scene.add().await, (Status(99), 1));
    scene
        .near
        .inject_event(Ids::Listeners, || CmEvent::TimewaitExit);
    scene
        .near
        .inject_event(Ids::Connections, || CmEvent::AddrChange);
    scene.client.id.expect(CmEvent::AddrChange).await;
}

#[tokio::test(start_paused = true)]
async fn careless_peers_show() {
    let mut scene = Scene::with(Profile::default(), |far| {
        far.withhold_rights(Access::REMOTE_ATOMIC)
    })
    .await;
    assert_eq!(scene.add().await, (Status::REM_INV_REQ_ERR, 0));

    let rig = in_memory(&scene.near, &scene.far);
    let (mut listener, addr) = rig.listen().await;
    scene.far.grant_depths(params(1, 64).depths);
    let (mut client, _server) = (
        rig.dial(addr, params(4, 4)).await,
        rig.accept(&mut listener, params(4, 4)).await.0,
    );
    assert_eq!(client.id.established().await.depths, params(64, 1).depths);
    scene.far.grant_depths(params(1, 200).depths);
    let (mut client, _server) = (
        rig.dial(addr, params(4, 4)).await,
        rig.accept(&mut listener, params(4, 4)).await.0,
    );
    client
        .id
        .expect(CmEvent::ConnectError {
            status: -libc::EINVAL,
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn small_devices_enforce_their_limits() {
    let profile = Profile {
        atomic_cap: AtomicCap::None,
        max_message: 8,
        ..Profile::default()
    };
    let mut scene = Scene::with(profile, |_| {}).await;
    assert_eq!(
        scene.try_adds(1).unwrap_err().error.raw_os_error(),
        Some(libc::EINVAL)
    );
    let twice = [scene.cell.whole(); 2];
    assert_eq!(
        scene
            .client
            .run(Work::read(scene.word.remote(0), &twice[..1]))
            .await,
        Status::SUCCESS
    );
    assert_eq!(
        scene.client.run(Work::send(&twice)).await,
        Status::LOC_LEN_ERR
    );
}

#[tokio::test(start_paused = true)]
async fn iwarp_has_rules_of_its_own() {
    let mut scene = Scene::with(Profile::iwarp(), |_| {}).await;
    assert!(scene.try_adds(1).is_err());
    assert_eq!(
        scene
            .client
            .run(Work::read(scene.word.remote(0), &[scene.cell.whole()]))
            .await,
        Status::LOC_PROT_ERR
    );

    let mut scene = Scene::with(Profile::iwarp(), |_| {}).await;
    let target = scene.client.shared(&[0; 8]).await;
    assert_eq!(
        scene
            .client
            .run(Work::read(scene.word.remote(0), &[target.whole()]))
            .await,
        Status::SUCCESS
    );
    scene
        .client
        .post([Work::read(scene.word.remote(0), &[target.whole()])
            .with(SendFlags::FENCE)
            .unsignalled()]);
    assert_eq!(scene.client.status().await, Status::LOC_QP_OP_ERR);

    let rig = in_memory(&scene.near, &scene.far);
    let (mut listener, addr) = rig.listen().await;
    let mut client = rig.dial(addr, params(4, 4)).await;
    listener
        .request()
        .await
        .0
        .cm
        .reject(b"no".into())
        .await
        .unwrap();
    client
        .id
        .expect(CmEvent::Rejected {
            status: -libc::ECONNRESET,
            private_data: b"no".into(),
        })
        .await;
    drop(listener);
    let refused = CmEvent::Rejected {
        status: -libc::ECONNREFUSED,
        private_data: Vec::new(),
    };
    rig.dial(addr, params(4, 4)).await.id.expect(refused).await;
}

#[tokio::test(start_paused = true)]
async fn loopback_is_a_wildcard_to_listen_on_and_cannot_be_dialled() {
    let network = Network::new(0);
    let host = network.host();
    let rig = Rig {
        ip: [127, 0, 0, 1].into(),
        ..in_memory(&network.host(), &host)
    };
    let (mut listener, addr) = rig.listen().await;
    rig.connect_to(&mut listener, (host.ip(), addr.port()).into())
        .await;
    let mut id = Id::new(&*host.provider()).await;
    id.cm
        .resolve_addr(None, addr, Duration::ZERO)
        .await
        .unwrap();
    id.expect(CmEvent::AddrError {
        status: -libc::ENODEV,
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_connections_count_together() {
    let network = Network::new(0);
    let rig = in_memory(&network.host(), &network.host());
    let (mut listener, addr) = rig.listen().await;
    let memory = Arc::new(Memory::zeroed(8).unwrap());
    let mut all = Vec::new();
    for _ in 0..10_000 {
        let (client, server) = rig.connect_to(&mut listener, addr).await;
        let cell = Arc::new(Memory::from_owner([0; 8]));
        let cell = client.register(cell, Access::LOCAL_WRITE).await;
        all.push((
            client,
            cell,
            server.register(memory.clone(), Access::all()).await,
            server,
        ));
    }
    for (client, cell, word, _) in &mut all {
        client.post([Work::add(word.remote(0), 1, cell.whole())]);
    }
    for (client, ..) in &all {
        assert_eq!(client.status().await, Status::SUCCESS);
    }
    assert_eq!(all[0].2.word(0), 10_000);
}

#[test]
fn everything_is_released_after_the_runtime_has_gone() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let mut scene = runtime.block_on(Scene::new());
    scene.try_adds(8).unwrap();
    drop(runtime);
    let (hosts, device) = (
        [scene.near.clone(), scene.far.clone()],
        scene.client.id.cm.device().unwrap(),
    );
    drop(scene);
    assert_eq!(
        hosts.map(|host| host.counters().live),
        [Default::default(); 2]
    );
    assert_eq!(Arc::strong_count(&device), 1);
}
