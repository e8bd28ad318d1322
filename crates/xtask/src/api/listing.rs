//! The listing of the library's public API.
//!
//! It is read from rustdoc's pages, because rustdoc's JSON needs a nightly toolchain.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// The parts of a page that come from our code.
const IMPL_SECTIONS: &[&str] = &[
    "implementations",
    "trait-implementations",
    "foreign-impls",
    "implementors",
];
const AUTO_SECTION: &str = "synthetic-implementations";
/// The stable ones. The others come and go with the compiler's version.
const AUTO_TRAITS: &[&str] = &["Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"];
/// Names that both we and `std` use. Those of `std` get their module.
const AMBIGUOUS: &[&str] = &["Error", "ErrorKind", "Result", "Mutex", "MutexGuard"];

/// The listing of the crate whose documentation is in `pages`.
pub fn read(pages: &Path) -> Result<String> {
    let read = |name: &str| {
        fs::read_to_string(pages.join(name)).with_context(|| format!("rustdoc made no {name}"))
    };
    let (index, mut blocks) = (read("all.html")?, BTreeSet::new());
    let mut modules = BTreeSet::new();
    let links = between(&index, r#"<ul class="all-items">"#, "</ul>");
    for link in links.flat_map(|list| between(list, r#"<a href=""#, "</a>")) {
        let (file, name) = link.split_once(r#"">"#).context("a link has no text")?;
        let lines = item(&read(file)?).with_context(|| format!("cannot read {file}"))?;
        blocks.insert(format!("{}\n    {}\n", text(name), lines.join("\n    ")));
        modules.insert(&file[..file.rfind('/').map_or(0, |slash| slash + 1)]);
    }
    ensure!(!blocks.is_empty(), "rustdoc's index lists no item");
    // What is re-exported without a page of its own is only on its module's.
    for module in modules {
        for path in between(
            &read(&format!("{module}index.html"))?,
            "<code>pub use ",
            "</code>",
        ) {
            blocks.insert(format!(
                "{}pub use {}\n",
                module.replace('/', "::"),
                text(path)
            ));
        }
    }
    let head = "# The public API of tokio-rdma, as `cargo xtask api` writes it.\n\n";
    Ok(head.to_owned() + &Vec::from_iter(blocks).join("\n"))
}

/// The declaration on an item's page, and then its impls, sorted.
fn item(page: &str) -> Result<Vec<String>> {
    let declaration = between(page, r#"<pre class="rust item-decl">"#, "</pre>").next();
    let declaration = declaration.context("there is no declaration: has rustdoc changed?")?;
    let mut lines: Vec<String> = text(declaration).lines().map(String::from).collect();
    if declaration.contains("pub fn ") || declaration.contains("pub async fn ") {
        lines = vec![one_line(declaration)];
    }

    let mut impls = BTreeSet::new();
    let mut auto_traits = 0;
    for section in page.split(r#"<h2 id=""#).skip(1) {
        let id = section.split('"').next().unwrap_or_default();
        if id != AUTO_SECTION && !IMPL_SECTIONS.contains(&id) {
            continue;
        }
        for block in section.split(r#"<h3 class="code-header">"#).skip(1) {
            let header = one_line(block.split("</h3>").next().unwrap_or_default());
            let members = between(block, r#"<h4 class="code-header">"#, "</h4>").map(one_line);
            let implemented = header.split_once(" for ").map(|(before, _)| before);
            match implemented.and_then(|before| before.rsplit([' ', '!']).next()) {
                None => impls.extend(members.map(|member| format!("{header} {{ {member} }}"))),
                Some(name) if id == AUTO_SECTION && !AUTO_TRAITS.contains(&name) => {}
                Some("StructuralPartialEq") => {}
                Some(_) => {
                    auto_traits += usize::from(id == AUTO_SECTION);
                    // A trait fixes the rest, and its provided methods differ between versions.
                    let types = members.filter(|member| member.starts_with("type "));
                    let types: String = types.map(|member| format!(" {{ {member} }}")).collect();
                    impls.insert(header + &types);
                }
            }
        }
    }
    let is_type = |line: &String| line.starts_with("pub struct") || line.starts_with("pub enum");
    ensure!(
        auto_traits > 0 || !lines.iter().any(is_type),
        "there are no auto traits: has rustdoc changed?"
    );
    lines.extend(impls);
    Ok(lines)
}

fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    let rests = text.split(start).skip(1);
    rests.filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// The Rust in a piece of HTML.
fn text(html: &str) -> String {
    let mut pieces = html.split('<');
    let mut out = pieces.next().unwrap_or_default().to_owned();
    let mut in_attribute = false;
    for (tag, content) in pieces.filter_map(|piece| piece.split_once('>')) {
        // These are the buttons "Show 14 variants" and "notable traits".
        if (tag == "span" && content.starts_with("Show ")) || tag.contains("tooltip") {
            continue;
        }
        match tag {
            r#"div class="code-attribute""# => in_attribute = true,
            r#"div class="where""# => out.push(' '),
            "/div" if std::mem::take(&mut in_attribute) => out.push('\n'),
            _ => {}
        }
        let path = between(tag, r#"title=""#, "\"").next().unwrap_or_default();
        let mut segments = path.rsplit(' ').next().unwrap_or_default().split("::");
        if let (Some("std" | "core" | "alloc"), Some(module)) = (segments.next(), segments.next())
            && AMBIGUOUS.contains(&content)
            && module != "result"
        {
            out += &format!("std::{module}::");
        }
        out += content;
    }
    let entities = [
        ("&lt;", "<"),
        ("&gt;", ">"),
        ("&quot;", "\""),
        ("&#39;", "'"),
        ("&amp;", "&"),
    ];
    entities
        .iter()
        .fold(out, |out, (from, to)| out.replace(from, to))
}

/// The same, however rustdoc has broken its lines.
fn one_line(html: &str) -> String {
    let line = text(html).split_whitespace().collect::<Vec<_>>().join(" ");
    let line = line.replace("( ", "(").replace(", )", ")");
    line.trim_end_matches(',').into()
}

/// The lines that only one of two listings has, each with the name of its item.
pub fn difference(old: &str, new: &str) -> String {
    let named = |listing: &str| {
        let mut name = "";
        let lines = listing.lines().map(|line| {
            name = if line.starts_with(' ') { name } else { line };
            format!("{name}: {}", line.trim())
        });
        lines.collect::<BTreeSet<_>>()
    };
    let (old, new) = (named(old), named(new));
    let removed = old.difference(&new).map(|line| format!("\n- {line}"));
    let added = new.difference(&old).map(|line| format!("\n+ {line}"));
    removed.chain(added).collect()
}

#[cfg(test)]
pub mod tests {
    use std::process::Command;

    use super::*;
    use crate::process;

    const SOURCE: &str = "
        #[derive(Clone)]
        pub struct Pair { pub open: u8, closed: u16 }
        impl Pair { pub async fn get(&self, at: usize) -> Option<std::fmt::Error> { None } }
        impl Iterator for Pair { type Item = i8; fn next(&mut self) -> Option<Self::Item> { None } }
        pub mod inner { #[non_exhaustive] pub enum Kind { One(u32), Two } }
        /// Words.
        pub fn free(flag: bool) {}";

    /// With the rustdoc that is installed, so that a change in its pages cannot go unnoticed.
    pub fn listing_of(source: &str) -> String {
        let scratch = tempfile::tempdir().unwrap();
        fs::write(scratch.path().join("sample.rs"), source).unwrap();
        let mut rustdoc = Command::new("rustdoc");
        rustdoc.args(["--edition=2024", "--cap-lints=allow", "sample.rs"]);
        process::run(rustdoc.current_dir(scratch.path())).unwrap();
        read(&scratch.path().join("doc/sample")).unwrap()
    }

    #[test]
    fn each_kind_of_change_shows_and_private_ones_do_not() {
        let before = listing_of(SOURCE);
        let private = SOURCE
            .replace("closed: u16", "shut: u64")
            .replace("Words", "Text");
        assert_eq!(listing_of(&private), before);

        let changes = [
            ("open: u8", "open: u128", "- Pair: pub open: u8,"),
            (
                "at: usize",
                "at: isize",
                "+ Pair: impl Pair { pub async fn get(&self, at: isize)",
            ),
            ("fmt::Error", "io::Error", "Option<std::io::Error> }"),
            ("#[derive(Clone)]", "", "- Pair: impl Clone for Pair"),
            (
                "Item = i8",
                "Item = i64",
                "+ Pair: impl Iterator for Pair { type Item = i64 }",
            ),
            (
                "closed: u16",
                "closed: *const u8",
                "+ Pair: impl !Send for Pair",
            ),
            ("Two", "Two, Three", "+ inner::Kind: Three,"),
            ("#[non_exhaustive]", "", "- inner::Kind: #[non_exhaustive]"),
            (
                "flag: bool",
                "flag: char",
                "+ free: pub fn free(flag: char)",
            ),
            (
                "/// Words.",
                "#[doc(no_inline)] pub use std::rc::Rc;",
                "pub use std::rc::Rc",
            ),
        ];
        let changed = changes
            .iter()
            .fold(SOURCE.to_owned(), |source, (from, to, _)| {
                source.replace(from, to)
            });
        let found = difference(&before, &listing_of(&changed));
        for (_, _, line) in changes {
            assert!(found.contains(line), "{line:?} is not in {found}");
        }
    }
}
