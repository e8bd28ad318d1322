//! Rustdoc has every page of the manual, and compiles every Rust example in it.

use std::fs;

const MODULE: &str = include_str!("../../crates/tokio-rdma/src/manual.rs");

#[test]
fn every_page_is_in_rustdoc_and_no_example_is_ignored() {
    let files = fs::read_dir("../docs")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = Vec::from_iter(files.filter(|file| file.extension() == Some("md".as_ref())));
    assert!(!pages.is_empty());
    for page in pages {
        let name = page.file_stem().unwrap().to_str().unwrap();
        let entry = format!("{}: \"{name}.md\",", name.replace('-', "_"));
        assert!(MODULE.contains(&entry), "add `{entry}` to manual.rs");
        let text = fs::read_to_string(&page).unwrap();
        let ignored = text
            .lines()
            .find(|line| line.starts_with("```") && line.contains("ignore"));
        assert_eq!(ignored, None, "in {name}.md");
    }
}
