//! Telling a break of the released API from an addition to it, by comparing two listings.
//!
//! It errs on the strict side: a released signature has to stay as it is written.

use std::collections::BTreeMap;

/// An item of a listing. Its lines are without the listing's own indentation.
#[derive(Debug, Default)]
struct Item<'a> {
    declaration: Vec<&'a str>,
    impls: Vec<&'a str>,
}

/// Each change from `released` to `today` that can stop a program from compiling, or change it.
pub fn find(released: &str, today: &str) -> Vec<String> {
    let today = items(today);
    let mut breaks = Vec::new();
    for (name, old) in items(released) {
        let found = today
            .get(name)
            .map_or(vec!["is gone".into()], |new| old.breaks(new));
        breaks.extend(found.iter().map(|what| format!("{name} {what}")));
    }
    breaks
}

fn items(listing: &str) -> BTreeMap<&str, Item<'_>> {
    let mut items = BTreeMap::<_, Item<'_>>::new();
    let mut name = "";
    for line in listing
        .lines()
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
    {
        let body = line.strip_prefix("    ");
        name = if body.is_some() { name } else { line };
        let item = items.entry(name).or_default();
        match body {
            Some(line) if line.starts_with("impl") => item.impls.push(line),
            Some(line) => item.declaration.push(line),
            None => {}
        }
    }
    items
}

impl Item<'_> {
    fn breaks(&self, new: &Self) -> Vec<String> {
        let lost = self.lines().filter(|line| !is_kept(line, new));
        let mut breaks = Vec::from_iter(lost.map(|line| format!("has lost `{}`", line.trim())));
        let gained = new.declaration.iter();
        let gained = gained.filter(|line| !self.declaration.contains(line) && !self.may_gain(line));
        breaks.extend(gained.map(|line| format!("may not gain `{}`", line.trim())));
        if breaks.is_empty()
            && !new
                .castable_variants()
                .starts_with(&self.castable_variants())
        {
            breaks.push("renumbers its variants: add new ones at the end".into());
        }
        breaks
    }

    fn lines(&self) -> impl Iterator<Item = &str> {
        self.declaration.iter().chain(&self.impls).copied()
    }

    /// Whether no program can have relied on the declaration being without `line`.
    fn may_gain(&self, line: &str) -> bool {
        let is_member = line.starts_with("    ") && !line.starts_with("     ");
        let is_open = self.declaration.contains(&"#[non_exhaustive]")
            || self.declaration.contains(&"    /* private fields */");
        let is_provided_method = line.ends_with("{ ... }");
        let is_comment = line.trim().is_empty() || line.trim().starts_with("//");
        let is_now_const = self.declaration.contains(&&*without_const(line));
        // An attribute on a line of its own may be that of a variant which was released.
        let is_attribute = line.trim().starts_with("#[");
        (is_member && is_open && !is_attribute) || is_provided_method || is_comment || is_now_const
    }

    /// The variants of an enum that has no fields, whose places `as` turns into numbers.
    fn castable_variants(&self) -> Vec<&str> {
        let lines = self.declaration.iter().copied();
        let members = lines
            .skip_while(|line| !line.starts_with("pub enum"))
            .skip(1);
        let variants = Vec::from_iter(members.take_while(|&line| line != "}"));
        let has_fields = variants.iter().any(|variant| variant.contains(['(', '{']));
        if has_fields { Vec::new() } else { variants }
    }
}

fn is_kept(line: &str, new: &Item<'_>) -> bool {
    // To lack an auto trait, or to be open to more variants, promises nothing.
    let promises_nothing =
        line.contains(" !") && !line.contains('{') || line == "#[non_exhaustive]";
    promises_nothing
        || new
            .lines()
            .any(|new| new == line || without_const(new) == line)
}

fn without_const(line: &str) -> String {
    line.replace("pub const fn", "pub fn")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::listing::tests::listing_of;

    /// An item as it was released, what it becomes, and whether that is a break. `X` is its name.
    const CHANGES: &[(&str, &str, bool)] = &[
        ("", "pub struct X;", false),
        ("pub struct X;", "", true),
        ("pub fn X(a: u8) {}", "pub fn X(a: u16) {}", true),
        ("pub fn X() {}", "pub const fn X() {}", false),
        ("pub const fn X() {}", "pub fn X() {}", true),
        ("pub struct X;", "#[derive(Clone)] pub struct X;", false),
        ("#[derive(Clone)] pub struct X;", "pub struct X;", true),
        (
            "pub struct X;",
            "pub struct X; impl X { pub fn new() {} }",
            false,
        ),
        (
            "pub struct X; impl X { pub fn new() {} }",
            "pub struct X;",
            true,
        ),
        ("pub struct X(u8);", "pub struct X(*const u8);", true),
        ("pub struct X(*const u8);", "pub struct X(u8);", false),
        (
            "pub struct X { pub a: u8 }",
            "pub struct X { pub a: u8, pub b: u8 }",
            true,
        ),
        (
            "pub struct X { pub a: u8 }",
            "pub struct X { pub a: u8, b: u8 }",
            true,
        ),
        (
            "pub struct X { pub a: u8, z: u8 }",
            "pub struct X { pub a: u8, pub b: u8, z: u8 }",
            false,
        ),
        ("pub enum X { A }", "pub enum X { A, B }", true),
        (
            "pub enum X { A }",
            "#[non_exhaustive] pub enum X { A }",
            true,
        ),
        (
            "#[non_exhaustive] pub enum X { A }",
            "#[non_exhaustive] pub enum X { A, B }",
            false,
        ),
        (
            "#[non_exhaustive] pub enum X { A }",
            "#[non_exhaustive] pub enum X { B, A }",
            true,
        ),
        (
            "pub trait X { fn a(); }",
            "pub trait X { fn a(); fn b(); }",
            true,
        ),
        (
            "pub trait X { fn a(); }",
            "pub trait X { fn a(); fn b() {} }",
            false,
        ),
    ];

    #[test]
    fn breaks_are_found_and_additions_pass() {
        let name = |index| format!("Item{index:02}");
        let (mut released, mut today) = (String::new(), String::new());
        for (index, (before, after, _)) in CHANGES.iter().enumerate() {
            released += &before.replace('X', &name(index));
            today += &after.replace('X', &name(index));
        }
        let breaks = find(&listing_of(&released), &listing_of(&today));
        for (index, &(before, after, is_break)) in CHANGES.iter().enumerate() {
            let found = breaks.iter().any(|line| line.starts_with(&name(index)));
            assert_eq!(found, is_break, "from `{before}` to `{after}`: {breaks:#?}");
        }
    }
}
