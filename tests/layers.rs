//! The layers of docs/architecture.md, held against every path in the source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use syn::visit::{self, Visit};

/// What each layer may import, beside itself.
const LAYERS: [(&str, &[&str]); 6] = [
    ("protocol", &[]),
    ("io", &["protocol::wire"]),
    ("client", &["protocol", "io"]),
    ("server", &["protocol", "io"]),
    ("shards", &["protocol", "io", "client", "server"]),
    ("tools", &["protocol", "io", "client", "server", "shards"]),
];
/// What would give the protocol I/O, a clock or threads.
const NOT_FOR_THE_PROTOCOL: [&str; 13] = [
    "std::io",
    "std::fs",
    "std::env",
    "std::thread",
    "std::process",
    "std::time::Instant",
    "std::time::SystemTime",
    "std::net::UdpSocket",
    "tokio",
    "tonic",
    "libc",
    "rustix",
    "socket2",
];

/// The paths that a module's code names, outside its tests.
#[derive(Default)]
struct Paths(Vec<Vec<String>>);

impl Paths {
    fn flatten(&mut self, mut prefix: Vec<String>, tree: &syn::UseTree) {
        match tree {
            syn::UseTree::Path(syn::UsePath { ident, tree, .. }) => {
                prefix.push(ident.to_string());
                self.flatten(prefix, tree);
            }
            syn::UseTree::Name(syn::UseName { ident })
            | syn::UseTree::Rename(syn::UseRename { ident, .. }) => {
                prefix.extend(Some(ident.to_string()).filter(|name| name != "self"));
                self.0.push(prefix);
            }
            syn::UseTree::Glob(_) => self.0.push(prefix),
            syn::UseTree::Group(group) => {
                (group.items.iter()).for_each(|tree| self.flatten(prefix.clone(), tree));
            }
        }
    }
}

impl Visit<'_> for Paths {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.flatten(Vec::new(), &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.0.push(
                path.segments
                    .iter()
                    .map(|segment| segment.ident.to_string())
                    .collect(),
            );
        }
        visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &syn::ItemMod) {
        if item.ident != "tests" {
            visit::visit_item_mod(self, item);
        }
    }
}

/// The source of each module below `folder`, by its path in the crate.
fn read(folder: &Path, module: &str, sources: &mut BTreeMap<String, String>) {
    for path in folder
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let inner = format!("{module}::{name}");
        let inner = inner.trim_start_matches("::").trim_end_matches("::mod");
        if path.is_dir() {
            read(&path, inner, sources);
        } else if path.extension().unwrap() == "rs" && !["lib", "main", "tests"].contains(&name) {
            sources.insert(inner.into(), std::fs::read_to_string(&path).unwrap());
        }
    }
}

fn is_within(path: &str, module: &str) -> bool {
    path.strip_prefix(module)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

/// Every import that points the wrong way, and the modules that lie on a cycle or lead to one.
fn faults(sources: &BTreeMap<String, String>) -> Vec<String> {
    // A layer's own file, or one of the modules directly in it.
    let unit = |path: &str| {
        let inner = Vec::from_iter(path.split("::").take(2)).join("::");
        let layer = path.split("::").next().unwrap();
        if sources.contains_key(&inner) {
            inner
        } else {
            layer.into()
        }
    };
    let (mut faults, mut imports) = (Vec::new(), BTreeSet::new());
    for (module, source) in sources {
        let (layer, allowed) = LAYERS
            .iter()
            .find(|(layer, _)| is_within(module, layer))
            .unwrap();
        let mut paths = Paths::default();
        paths.visit_file(&syn::parse_file(source).unwrap());
        for path in paths.0 {
            let mut full = Vec::from_iter(module.split("::"));
            let is_ours = ["crate", "self", "super"].contains(&&*path[0]);
            for segment in &path {
                match &**segment {
                    "crate" => full.clear(),
                    "super" => _ = full.pop(),
                    "self" => {}
                    name => full.push(name),
                }
            }
            let target = if is_ours {
                full.join("::")
            } else {
                path.join("::")
            };
            let is_wrong = match is_ours {
                true => !allowed
                    .iter()
                    .chain([layer])
                    .any(|ok| is_within(&target, ok)),
                false => {
                    *layer == "protocol"
                        && NOT_FOR_THE_PROTOCOL.iter().any(|no| is_within(&target, no))
                }
            };
            if is_wrong {
                faults.push(format!("{module} imports {target}"));
            } else if is_ours && unit(module) != unit(&target) {
                imports.insert((unit(module), unit(&target)));
            }
        }
    }
    // Take away what imports nothing, until only cycles can be left.
    while let Some(leaf) = (imports.iter().map(|(_, to)| to.clone()))
        .find(|to| imports.iter().all(|(from, _)| from != to))
    {
        imports.retain(|(_, to)| *to != leaf);
    }
    faults.extend(
        imports
            .iter()
            .map(|(from, to)| format!("cycle: {from} imports {to}")),
    );
    faults
}

#[test]
fn imports_point_down_and_make_no_cycle() {
    let mut sources = BTreeMap::new();
    read(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        "",
        &mut sources,
    );
    assert!(sources.contains_key("protocol::rdma_sender"));
    let faults = faults(&sources);
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_wrong_import_and_a_cycle_would_be_found() {
    let sources = [
        ("protocol::wire", "fn now() { std::time::Instant::now(); }"),
        ("io::udp", "use crate::protocol::{wire::Mac, worker};"),
        ("client::a", "use super::b::B;"),
        (
            "client::b",
            "struct B(crate::client::a::A, crate::server::Server);",
        ),
    ];
    let found = faults(
        &sources
            .map(|(module, source)| (module.into(), source.into()))
            .into(),
    );
    let expected = [
        "client::b imports server::Server",
        "io::udp imports protocol::worker",
        "protocol::wire imports std::time::Instant::now",
        "cycle: client::a imports client::b",
        "cycle: client::b imports client::a",
    ];
    assert_eq!(found, expected);
}
