//! The README shows the quickstart as it is.

const README: &str = include_str!("../../README.md");
const QUICKSTART: &str = include_str!("../quickstart.rs");

/// The text of the first block in `language`.
fn first_block(language: &str) -> &'static str {
    let (_, rest) = README.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

#[test]
fn its_first_command_runs_the_quickstart() {
    assert!(first_block("sh").starts_with("cargo run --example quickstart"));
}

#[test]
fn its_first_rust_block_is_the_whole_quickstart() {
    assert_eq!(first_block("rust"), QUICKSTART);
    assert!(QUICKSTART.lines().count() <= 25);
}
