//! Keeps the list of operators in the manual in step with the tables.

use std::collections::BTreeSet;
use std::path::Path;

use super::{FAMILIES, MICROSOFT};

const HEADING: &str = "## List\n";

fn list() -> String {
    let row = |title: &str, names: Vec<&str>, others: Vec<&str>| {
        format!("| {title} | {} | {} |\n", names.join(", "), others.join(", "))
    };
    let mut text = format!("{HEADING}\n| Family | Standard | com.microsoft |\n| --- | --- | --- |\n");
    for (title, table) in FAMILIES {
        let names = |domain: &str| table.iter().filter(|line| line.0 == domain).map(|line| line.1).collect::<Vec<_>>();
        if !names("").is_empty() || !names(MICROSOFT).is_empty() {
            text += &row(title, names(""), names(MICROSOFT));
        }
    }
    text + &row("Constants and control flow", crate::BUILT_IN.to_vec(), Vec::new())
}

#[test]
fn the_manual_lists_every_operator() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/operators.md");
    let page = std::fs::read_to_string(&path).unwrap();
    let current = format!("{}{}", page.split(HEADING).next().unwrap(), list());
    if std::env::var_os("UPDATE_MANUAL").is_some() {
        std::fs::write(&path, current).unwrap();
    } else {
        assert!(page == current, "docs/operators.md is out of date: run this test with UPDATE_MANUAL=1");
    }
}

#[test]
fn no_operator_is_listed_twice() {
    let mut seen = BTreeSet::new();
    for line in FAMILIES.iter().flat_map(|family| family.1) {
        assert!(seen.insert((line.0, line.1)), "{} is listed twice", line.1);
    }
}
