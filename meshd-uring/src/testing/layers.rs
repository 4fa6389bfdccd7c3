//! Holds the imports between this crate's folders to the layers in docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const SERVICES: [&str; 3] = ["jobs", "programs", "queue"];

type Graph = BTreeMap<String, BTreeSet<String>>;

/// The first segment of each path that starts at the crate's root, in a module `depth` below that.
fn named_from_root(source: &str, depth: usize) -> BTreeSet<String> {
    let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code: String = code.collect::<Vec<_>>().join(" ");
    let first_word = |text: &str| {
        text.trim_start().chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect()
    };
    let mut names = BTreeSet::new();
    for root in ["crate::".into(), "super::".repeat(depth)] {
        for path in code.split(&root).skip(1) {
            names.insert(first_word(path));
            let mut nesting = 0;
            for (at, letter) in path.char_indices() {
                nesting += i32::from(letter == '{') - i32::from(letter == '}');
                match letter {
                    _ if nesting == 0 => break,
                    '{' | ',' if nesting == 1 => _ = names.insert(first_word(&path[at + 1..])),
                    _ => {}
                }
            }
        }
    }
    names
}

fn imports() -> Graph {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut graph = Graph::new();
    for file in ignore::Walk::new(&root).map(|entry| entry.unwrap().into_path()) {
        let module = file.strip_prefix(&root).unwrap().with_extension("");
        let module: Vec<_> = module
            .iter()
            .map(|name| name.to_str().unwrap())
            .filter(|&name| name != "mod")
            .collect();
        if file.extension().is_some_and(|ending| ending == "rs") && module != ["testing", "layers"]
        {
            let names = named_from_root(&fs::read_to_string(&file).unwrap(), module.len());
            graph.entry(module[0].into()).or_default().extend(names);
        }
    }
    let folders: BTreeSet<_> = graph.keys().cloned().collect();
    for (folder, names) in &mut graph {
        names.retain(|name| name != folder && folders.contains(name));
    }
    graph
}

/// All that `start` leads to. That includes itself only if it lies on a cycle.
fn reached<'a>(graph: &'a Graph, start: &str) -> BTreeSet<&'a str> {
    let (mut seen, mut next) = (BTreeSet::new(), Vec::from_iter(&graph[start]));
    while let Some(name) = next.pop() {
        if seen.insert(name.as_str()) {
            next.extend(&graph[name]);
        }
    }
    seen
}

#[test]
fn every_way_of_writing_an_import_is_seen() {
    let source = "use crate::{a::{b, c},\n d};\n// crate::e\nuse super::f; super::super::g::h()";
    let names = named_from_root(source, 2);
    assert_eq!(Vec::from_iter(names.iter().filter(|name| !name.is_empty())), ["a", "d", "g"]);
}

#[test]
fn the_folders_have_no_cycle() {
    let graph = imports();
    assert!(reached(&graph, "cli").contains("supervise"));
    for folder in graph.keys() {
        assert!(
            !reached(&graph, folder).contains(&**folder),
            "{folder} imports itself: {graph:#?}"
        );
    }
}

#[test]
fn neither_a_service_nor_the_daemon_imports_a_service() {
    let graph = imports();
    for folder in SERVICES.into_iter().chain(["daemon"]) {
        let reached = reached(&graph, folder);
        assert!(SERVICES.iter().all(|it| !reached.contains(it)), "{folder} reaches {reached:?}");
    }
}

#[test]
fn the_c_and_python_libraries_link_no_ring_and_no_cipher() {
    let lock: toml::Table = include_str!("../../../Cargo.lock").parse().unwrap();
    let name = |value: &toml::Value| value.as_str().unwrap().split(' ').next().unwrap().to_owned();
    let mut graph = Graph::new();
    for package in lock["package"].as_array().unwrap() {
        let dependencies = package.get("dependencies").and_then(|list| list.as_array());
        let names = dependencies.into_iter().flatten().map(name);
        graph.entry(name(&package["name"])).or_default().extend(names);
    }
    for library in ["meshd-c", "meshd-python"] {
        let reached = reached(&graph, library);
        assert!(reached.contains("meshd-client"));
        for unwanted in ["meshd-node", "io-uring", "snow", "ring"] {
            assert!(
                graph.contains_key(unwanted) && !reached.contains(unwanted),
                "{library}: {unwanted}"
            );
        }
    }
}
