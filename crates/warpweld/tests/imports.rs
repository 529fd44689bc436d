//! Reads the sources of three crates, and fails if an import runs against the order of their layers,
//! or if files import each other in a circle. Test code is exempt.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// A module's path from its crate's root, or a path as the source spells it.
type Names = Vec<String>;
/// Every file of a crate, with each path that it mentions and the name that a `use` gives that path.
type Files = BTreeMap<Names, Vec<(Names, Option<String>)>>;

/// Splits code into words, `::` and single characters. It leaves out comments, the contents of
/// strings, and a module of tests at the end.
fn tokens(source: &str) -> Vec<String> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap_or_default();
    // A visibility is no import. Without `crate::` its path counts as another crate's.
    let code = code.replace("pub(in crate::", "pub(in other::");
    let (mut rest, mut tokens) = (code.as_str(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let until = |end: &str| rest[1..].find(end).map_or(rest.len(), |at| 1 + at + end.len());
        let len = match first {
            '/' if rest.starts_with("//") => until("\n"),
            '\'' if rest.starts_with("'\"'") => 3,
            '"' => 2 + rest[1..].replace("\\\\", "  ").replace("\\\"", "  ").find('"').unwrap(),
            ':' if rest.starts_with("::") => 2,
            _ => rest.find(|c| !is_word(c)).unwrap_or(rest.len()).max(first.len_utf8()),
        };
        if !first.is_whitespace() && !rest.starts_with("//") {
            tokens.push(rest[..len].to_owned());
        }
        rest = &rest[len..];
    }
    tokens
}

fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// Lists the paths in some code, with the braces of `use` trees multiplied out.
fn paths(tokens: &[String]) -> Vec<(Names, Option<String>)> {
    let (mut found, mut path, mut prefixes) = (Vec::new(), Names::new(), Vec::<Names>::new());
    let mut in_use = false;
    for window in tokens.windows(3) {
        let [before, token, after] = [0, 1, 2].map(|index| window[index].as_str());
        in_use = before == "use" && token != "<" || in_use && token != ";";
        match token {
            "{" if in_use => prefixes.push(if before == "::" { path.clone() } else { Vec::new() }),
            "}" if in_use => drop(prefixes.pop()),
            "as" => {}
            _ if before == "as" && in_use => found.push((path.clone(), Some(token.into()))),
            _ if token.starts_with(is_word) || token == "*" => {
                if before != "::" {
                    path = prefixes.last().cloned().unwrap_or_default();
                }
                path.extend((token != "self").then(|| token.into()));
                if after != "::" && !(in_use && after == "as") && (in_use || path.len() > 1) {
                    found.push((path.clone(), path.last().cloned().filter(|_| in_use)));
                }
            }
            _ => {}
        }
    }
    found
}

fn read_crate(path: &Path, module: &[String], files: &mut Files) {
    for path in fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()) {
        let stem = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let is_root = ["mod", "lib", "main"].contains(&&*stem);
        let module = Vec::from_iter(module.iter().cloned().chain((!is_root).then(|| stem.clone())));
        if path.is_dir() {
            read_crate(&path, &module, files);
        } else if path.extension().is_some_and(|it| it == "rs") && !stem.ends_with("tests") {
            let source = format!("; {} ;", fs::read_to_string(path).unwrap());
            files.insert(module, paths(&tokens(&source)));
        }
    }
}

/// Follows a path from the file `from` to the file that it leads to, or returns `None` for a path
/// outside the crate. With `follow` it goes on through named re-exports.
fn resolve(files: &Files, from: &[String], path: &[String], follow: bool) -> Option<Names> {
    let mut module = from.to_vec();
    for (index, name) in path.iter().enumerate() {
        let child = [&module[..], std::slice::from_ref(name)].concat();
        match &**name {
            "crate" => module.clear(),
            "super" => drop(module.pop()),
            _ if files.contains_key(&child) => module = child,
            _ if index == 0 => return None,
            _ => {
                let is_it = |(_, bound): &&(_, Option<String>)| bound.as_ref() == Some(name);
                let Some((origin, _)) = files[&module].iter().find(is_it).filter(|_| follow) else {
                    break;
                };
                return resolve(files, &module, &[origin, &path[index + 1..]].concat(), true);
            }
        }
    }
    Some(module)
}

/// `layers` lists the top-level modules from the lowest layer up. The root's layer is named `crate`.
fn violations(files: &Files, layers: &[&str]) -> BTreeSet<String> {
    let layer = |module: &Names| {
        let top = module.first().map_or("crate", String::as_str);
        let found = layers.iter().position(|layer| layer.split(' ').any(|name| name == top));
        found.unwrap_or_else(|| panic!("give the module `{top}` a layer in {}", file!()))
    };
    let (mut found, mut imports) = (BTreeSet::new(), BTreeMap::<_, BTreeSet<_>>::new());
    for (file, paths) in files {
        for (path, _) in paths {
            if resolve(files, file, path, false).is_some_and(|to| layer(&to) > layer(file)) {
                found.insert(format!("{} imports {} from above", file.join("/"), path.join("::")));
            }
            let defining = resolve(files, file, path, true).filter(|to| to != file);
            imports.entry(file.clone()).or_default().extend(defining);
        }
    }
    // Strip the files that import nothing, or that nothing imports, until only circles are left.
    loop {
        let before = imports.clone();
        imports.values_mut().for_each(|to| to.retain(|to| before.contains_key(to)));
        imports.retain(|file, to| !to.is_empty() && before.values().any(|to| to.contains(file)));
        if imports == before {
            break;
        }
    }
    let show = |to: BTreeSet<Names>| Vec::from_iter(to.iter().map(|it| it.join("/"))).join(", ");
    let circles = imports.into_iter();
    found.extend(circles.map(|(file, to)| format!("circle: {} -> {}", file.join("/"), show(to))));
    found
}

#[track_caller]
fn check(name: &str, layers: &[&str]) {
    let mut files = Files::new();
    read_crate(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../{name}/src")),
        &[],
        &mut files,
    );
    let found = violations(&files, layers);
    assert!(found.is_empty(), "{name}:\n{}", Vec::from_iter(found).join("\n"));
}

#[test]
fn the_library_imports_one_way() {
    let lower = ["arch dtype error sync", "backend", "ordering", "tensor", "device"];
    check("warpweld", &[&lower[..], &["comm", "ops", "group", "api", "crate internals"]].concat());
}

#[test]
fn the_simulator_imports_one_way() {
    let lowest = "access fault injector launch traffic util";
    let layers = [lowest, "memory", "race", "queue", "exec", "thread", "worker", "host", "crate"];
    check("warpweld-sim", &layers);
}

#[test]
fn the_command_imports_one_way() {
    check("warpweld-cli", &["allocator", "files", "devices", "commands", "crate"]);
}

#[test]
fn planted_violations_are_found() {
    let sources = [
        ("", "pub use high::Top;"),
        ("low", "// use crate::high::A;\n fn f() { \"crate::high::B\"; crate::Top::new(); }"),
        ("high", "pub use a::{self as first, Top};"),
        ("high/a", "use super::{b::{Other as O}};"),
        ("high/b", "use std::fmt; use crate::high::Top;"),
    ];
    let file = |(name, source): (&str, &str)| {
        let module = name.split_terminator('/').map(String::from).collect();
        (module, paths(&tokens(&format!("; {source} ;"))))
    };
    let found = violations(&sources.map(file).into(), &["low", "high", "crate"]);
    let expected = [
        "circle: high/a -> high/b",
        "circle: high/b -> high/a",
        "low imports crate::Top::new from above",
    ];
    assert_eq!(Vec::from_iter(found), expected);
}
