//! The store against a real etcd. `cargo xtask test --etcd` installs one, and runs these.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use test_support::{Etcd, PATIENCE};
use tokio::time::timeout;
use tokio_rdma::ErrorKind;
use tokio_rdma::names::Store;
use tokio_rdma_etcd::{Candidate, Cluster, ClusterBuilder};

/// Long enough for several rounds of a standby.
const A_WHILE: Duration = Duration::from_secs(1);

/// Its leases outlast a test.
fn ids(url: String) -> ClusterBuilder {
    Cluster::builder([url], "ids").validity(PATIENCE)
}

async fn lead(cluster: &Cluster) -> tokio_rdma::Result<Candidate> {
    let candidate = cluster.candidate();
    let elected = timeout(PATIENCE, candidate.lead()).await;
    elected.expect("it still stands by").map(|()| candidate)
}

async fn refusal(cluster: ClusterBuilder) -> String {
    let error = lead(&cluster.build().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StoreFailed);
    error.to_string()
}

async fn set(store: &Candidate, current: Option<&str>, new: &str) -> tokio_rdma::Result<bool> {
    let current = current.map(str::as_bytes);
    store
        .compare_and_set("a/\0é", current, new.as_bytes())
        .await
}

async fn get(store: &Candidate) -> Option<String> {
    let value = store.load("a/\0é").await.unwrap();
    value.map(|value| String::from_utf8(value).unwrap())
}

/// Confirms until etcd answers. The first try may meet a connection that has just been closed.
async fn still_leads(store: &Candidate) -> bool {
    let confirming = async {
        loop {
            match store.confirm().await {
                Ok(leads) => return leads,
                Err(error) => println!("{error}"),
            }
        }
    };
    timeout(PATIENCE, confirming).await.unwrap()
}

#[track_caller]
fn assert_says(said: impl ToString, phrase: &str) {
    let said = said.to_string();
    assert!(said.contains(phrase), "{phrase:?} is not in: {said}");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn one_leads_and_the_next_has_its_records_once_it_resigns() {
    let etcd = Etcd::start();
    let cluster = ids(etcd.url()).build().unwrap();
    let first = lead(&cluster).await.unwrap();
    assert_eq!(get(&first).await, None);
    assert!(!set(&first, Some(""), "0").await.unwrap());
    assert!(set(&first, None, "").await.unwrap());
    assert!(!set(&first, None, "0").await.unwrap());
    assert!(set(&first, Some(""), "1").await.unwrap());
    assert!(!set(&first, Some("0"), "2").await.unwrap());
    assert!(timeout(A_WHILE, lead(&cluster)).await.is_err());
    assert!(first.confirm().await.unwrap());

    let neighbour = Cluster::builder([etcd.url()], "id").build().unwrap();
    assert_eq!(get(&lead(&neighbour).await.unwrap()).await, None);

    let (second, resigned) = tokio::join!(lead(&cluster), first.resign());
    resigned.unwrap();
    assert!(!first.confirm().await.unwrap());
    assert_eq!(get(&second.unwrap()).await.as_deref(), Some("1"));
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_leader_that_falls_silent_is_replaced_and_can_write_no_more() {
    let etcd = Etcd::start();
    let brief = ids(etcd.url()).validity(Duration::from_millis(100));
    let old = lead(&brief.build().unwrap()).await.unwrap();
    let new = lead(&ids(etcd.url()).build().unwrap()).await.unwrap();
    assert_says(set(&old, None, "old").await.unwrap_err(), "no longer leads");
    assert!(!old.confirm().await.unwrap());
    old.resign().await.unwrap();
    assert!(new.confirm().await.unwrap());
    assert_eq!(get(&new).await, None);
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn deleting_the_leaders_key_deposes_it_though_its_lease_runs() {
    let etcd = Etcd::start();
    let cluster = ids(etcd.url()).build().unwrap();
    let old = lead(&cluster).await.unwrap();
    // `/tokio-rdma/ids/leader`
    let key = r#"{"key":"L3Rva2lvLXJkbWEvaWRzL2xlYWRlcg=="}"#;
    assert_says(etcd.call("kv/deleterange", key), r#""deleted":"1""#);
    assert!(!old.confirm().await.unwrap());
    let _new = lead(&cluster).await.unwrap();
    assert!(!old.confirm().await.unwrap());
    assert_says(set(&old, None, "old").await.unwrap_err(), "no longer leads");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn of_candidates_that_start_together_only_one_leads() {
    let etcd = Etcd::start();
    let cluster = ids(etcd.url()).build().unwrap();
    let race = (0..8).map(|_| Box::pin(lead(&cluster)));
    let (winner, _, others) = futures::future::select_all(race).await;
    let second = timeout(A_WHILE, futures::future::select_all(others)).await;
    assert!(second.is_err());
    assert!(winner.unwrap().confirm().await.unwrap());
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn members_that_hang_or_are_down_are_passed_over() {
    let etcd = Etcd::start();
    let hanging = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut down = Etcd::start();
    down.kill();
    let urls = [
        hanging.local_addr().unwrap().to_string(),
        down.url(),
        etcd.url(),
    ];
    let cluster = Cluster::builder(urls, "ids").validity(PATIENCE);
    let store = lead(&cluster.build().unwrap()).await.unwrap();
    assert!(set(&store, None, "1").await.unwrap());
    assert!(store.confirm().await.unwrap());
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn an_outage_is_ridden_out_and_a_loss_of_data_is_refused() {
    let mut etcd = Etcd::start();
    let cluster = ids(etcd.url()).build().unwrap();
    etcd.kill();
    let mut electing = Box::pin(lead(&cluster));
    assert!(timeout(A_WHILE, &mut electing).await.is_err());
    etcd.restart();
    let store = electing.await.unwrap();
    assert!(set(&store, None, "1").await.unwrap());

    etcd.kill();
    assert_says(store.confirm().await.unwrap_err(), &etcd.url());
    etcd.restart();
    assert!(still_leads(&store).await);
    assert_eq!(get(&store).await.as_deref(), Some("1"));

    etcd.wipe();
    assert!(!still_leads(&store).await);
    assert_says(lead(&cluster).await.unwrap_err(), "lost data");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn records_that_were_deleted_are_not_taken_for_a_new_cluster() {
    let etcd = Etcd::start();
    let [writer, reader] = [(); 2].map(|()| ids(etcd.url()).build().unwrap());
    let leader = lead(&writer).await.unwrap();
    assert!(leader.compare_and_set("owner", None, b"1").await.unwrap());
    assert!(reader.candidate().load("owner").await.unwrap().is_some());
    etcd.delete_every_key();
    assert!(!leader.confirm().await.unwrap());
    for cluster in [writer, reader] {
        let error = lead(&cluster).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert_says(error, "have been deleted");
    }
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_list_that_spans_two_etcds_is_refused() {
    let (mut one, other) = (Etcd::start(), Etcd::start());
    let cluster = Cluster::builder([one.url(), other.url()], "ids");
    let cluster = cluster.build().unwrap();
    // Either may answer first, so each is then asked alone.
    let first = cluster.candidate().load("a").await;
    assert_eq!(first.unwrap(), None);
    one.kill();
    let without_one = cluster.candidate().load("a").await;
    one.restart();
    drop(other);
    let without_other = cluster.candidate().load("a").await;
    let error = without_one.and(without_other).unwrap_err();
    assert_says(error, "two different etcds");
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn a_password_works_and_is_given_again_when_etcd_forgets_the_token() {
    let mut etcd = Etcd::start();
    etcd.require_password("a,b");
    let signed = |password| ids(etcd.url()).password("owner", password);
    assert_says(refusal(ids(etcd.url())).await, "give a user and a password");
    assert_says(refusal(signed("b")).await, "invalid user ID or password");
    let elsewhere = Cluster::builder([etcd.url()], "other").password("owner", "a,b");
    assert_says(refusal(elsewhere).await, "permission denied");

    let in_url = ids(etcd.url().replace("//", "//owner:a%2Cb@"));
    let first = lead(&in_url.build().unwrap()).await.unwrap();
    first.resign().await.unwrap();
    let store = lead(&signed("a,b").build().unwrap()).await.unwrap();
    assert!(!format!("{store:?}").contains("a,b"));
    etcd.restart();
    assert!(still_leads(&store).await);
    assert!(set(&store, None, "1").await.unwrap());
}

#[tokio::test]
#[ignore = "needs etcd"]
async fn tls_works_with_a_password_and_each_side_checks_the_other() {
    let etcd = Etcd::start_with_tls();
    etcd.require_password("p");
    let [ca, cert, key] = ["ca.pem", "cert.pem", "key.pem"].map(|name| etcd.file(name));
    let [ca, cert, key] = [ca, cert, key].map(|path| fs::read(path).unwrap());
    let secure = || ids(etcd.secure_url()).password("owner", "p");

    let distrustful = secure().identity(&*cert, &*key);
    assert_says(refusal(distrustful).await, "is not trusted");
    let anonymous = secure().authorities(&*ca);
    assert_says(refusal(anonymous).await, "client certificate");

    let whole = secure().authorities(ca).identity(cert, key);
    let store = lead(&whole.build().unwrap()).await.unwrap();
    assert!(set(&store, None, "1").await.unwrap());
    assert!(store.confirm().await.unwrap());
}

#[test]
fn wrong_settings_are_named_without_any_etcd() {
    let secure = || ids("https://etcd".into());
    for (builder, says) in [
        (Cluster::builder([""; 0], "ids"), "no URL"),
        (Cluster::builder(["etcd"], ""), "1 to 255"),
        (Cluster::builder(["etcd"], "a/b"), "no `/`"),
        (Cluster::builder(["a", "https://b"], "ids"), "mix"),
        (ids("http://etcd".into()).authorities("x"), "not https"),
        (secure().authorities("x"), "CA certificate is not in PEM"),
        (secure().identity("x", "y"), "client certificate is not"),
    ] {
        let error = builder.build().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_says(error, says);
    }
}
