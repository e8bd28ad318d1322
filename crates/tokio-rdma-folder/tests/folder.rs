//! The store on a real file system.

use std::fs;
use std::path::Path;

use futures::future::try_join_all;
use tempfile::tempdir;
use tokio_rdma::ErrorKind;
use tokio_rdma::names::Store;
use tokio_rdma_folder::Folder;

async fn open(path: &Path) -> Folder {
    let folder = Folder::new(path);
    folder.lead().await.unwrap();
    folder
}

/// Asserts that the store is refused with its path and `phrase`, and is left as it was.
async fn assert_refused(path: &Path, phrase: &str) {
    let before = fs::read(path.join("records")).ok();
    let error = Folder::new(path).lead().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::StoreFailed);
    let said = error.to_string();
    assert!(said.contains(path.to_str().unwrap()), "{said}");
    assert!(said.contains(phrase), "{said}");
    assert_eq!(fs::read(path.join("records")).ok(), before);
}

async fn set(folder: &Folder, current: Option<u8>, new: u8) -> tokio_rdma::Result<bool> {
    let current = current.as_ref().map(std::slice::from_ref);
    folder.compare_and_set("a", current, &[new]).await
}

async fn get(folder: &Folder) -> Option<u8> {
    folder.load("a").await.unwrap().map(|value| value[0])
}

#[tokio::test]
async fn a_write_needs_the_current_value_and_outlives_its_writer() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("not/yet/there");
    let folder = open(&path).await;
    assert!(!set(&folder, Some(0), 1).await.unwrap());
    assert!(set(&folder, None, 1).await.unwrap());
    assert!(!set(&folder, None, 2).await.unwrap());
    assert!(set(&folder, Some(1), 3).await.unwrap());
    drop(folder);
    assert_eq!(get(&open(&path).await).await, Some(3));
}

#[tokio::test]
async fn of_writes_that_wait_together_one_wins() {
    let dir = tempdir().unwrap();
    let folder = open(dir.path()).await;
    let wins = try_join_all((0..100).map(|new| set(&folder, None, new))).await;
    let winners = (0..).zip(wins.unwrap()).filter(|&(_, won)| won);
    let winners = Vec::from_iter(winners.map(|(new, _)| Some(new)));
    assert_eq!(winners, [get(&folder).await]);
}

#[tokio::test]
async fn a_second_owner_is_refused_until_the_first_resigns() {
    let dir = tempdir().unwrap();
    let first = open(dir.path()).await;
    assert_refused(dir.path(), "in use by another owner").await;
    assert!(first.confirm().await.unwrap());
    first.resign().await.unwrap();
    let second = open(dir.path()).await;
    assert!(!first.confirm().await.unwrap());
    assert!(set(&first, None, 1).await.is_err());
    assert_eq!(get(&second).await, None);
}

#[tokio::test]
async fn a_folder_that_is_replaced_under_its_owner_deposes_it() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("state");
    let old = open(&path).await;
    fs::rename(&path, dir.path().join("moved")).unwrap();
    assert!(!old.confirm().await.unwrap());
    let new = open(&path).await;
    assert!(!old.confirm().await.unwrap());
    assert!(set(&old, None, 1).await.is_err());
    new.resign().await.unwrap();
    assert_eq!(get(&open(&path).await).await, None);
}

#[tokio::test]
async fn damage_is_refused_and_never_taken_for_an_empty_store() {
    let dir = tempdir().unwrap();
    let (path, records) = (dir.path(), dir.path().join("records"));
    let folder = open(path).await;
    set(&folder, None, 1).await.unwrap();
    folder.resign().await.unwrap();
    let whole = fs::read_to_string(&records).unwrap();
    for (text, phrase) in [
        ("", "it is empty"),
        (&whole[..whole.len() - 1], "cut short"),
        (&whole.replace("AQ==", "AA=="), "checksum"),
        (&whole.replace('\n', "\r\n"), "checksum"),
        (&"\0".repeat(whole.len()), "damaged"),
        (&whole.replace("store 1", "store 2"), "version 2"),
    ] {
        fs::write(&records, text).unwrap();
        assert_refused(path, phrase).await;
    }
    fs::remove_file(&records).unwrap();
    assert_refused(path, "`records` is missing").await;
    fs::write(&records, whole).unwrap();
    assert_eq!(get(&open(path).await).await, Some(1));
    assert_refused(&records, "failed to make the folder").await;
}

#[tokio::test]
async fn what_a_crash_leaves_behind_is_cleared_and_other_files_stay() {
    let dir = tempdir().unwrap();
    let path = |name| dir.path().join(name);
    // During the very first write.
    fs::write(path(".unfinished-records-x7Kp2Q"), "tokio-rdma st").unwrap();
    fs::write(path(".records.swp"), "").unwrap();
    let folder = open(dir.path()).await;
    set(&folder, None, 1).await.unwrap();
    folder.resign().await.unwrap();
    // Before the marker was made.
    fs::remove_file(path("in-use")).unwrap();
    assert_eq!(get(&open(dir.path()).await).await, Some(1));
    let entries = fs::read_dir(dir.path()).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
    names.sort();
    assert_eq!(names, [".records.swp", "in-use", "records"]);
}

#[tokio::test]
async fn a_write_that_fails_is_not_shown_and_can_be_made_again() {
    let dir = tempdir().unwrap();
    let (folder, records) = (open(dir.path()).await, dir.path().join("records"));
    fs::remove_file(&records).unwrap();
    fs::create_dir(&records).unwrap();
    let error = set(&folder, None, 1).await.unwrap_err().to_string();
    assert!(error.contains(dir.path().to_str().unwrap()), "{error}");
    assert_eq!(get(&folder).await, None);
    fs::remove_dir(&records).unwrap();
    assert!(set(&folder, None, 1).await.unwrap());
}
