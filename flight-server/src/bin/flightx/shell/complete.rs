//! What Tab offers: keywords, functions, tables, columns, settings, paths and dot commands. The
//! server is asked for its tables only when Tab is pressed, and once per prompt at most.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use arrow::util::display::array_value_to_string;
use datafusion::execution::SessionStateDefaults;
use flightx::Client;
use futures::StreamExt;
use parking_lot::Mutex;
use reedline::{CompletionResult, Span, Suggestion};
use tokio::runtime::Handle;

use super::words;
use crate::commands::{self, COMMANDS};
use crate::failure::Outcome;
use crate::output::Format;
use crate::script::lexer::{self, Kind};
use crate::text;

/// The keyboard is dead while the server is asked.
const CATALOG_TIMEOUT: Duration = Duration::from_secs(3);
const CATALOG_QUERY: &str = "SELECT table_name, column_name FROM information_schema.columns \
                             WHERE table_schema <> 'information_schema'";

/// The columns of each table.
pub(super) type Catalog = BTreeMap<String, Vec<String>>;
/// `None` until the server has been asked.
pub(super) type SharedCatalog = Arc<Mutex<Option<Catalog>>>;

static FUNCTIONS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut names = Vec::new();
    macro_rules! add {
        ($($list:ident),*) => {$(
            names.extend(SessionStateDefaults::$list().iter().map(|f| f.name().to_owned()));
        )*};
    }
    add!(default_aggregate_functions, default_window_functions, default_scalar_functions);
    names.sort();
    names
});

pub(super) struct Completer {
    client: Client,
    runtime: Handle,
    catalog: SharedCatalog,
}

impl Completer {
    pub(super) fn new(client: Client, catalog: SharedCatalog) -> Self {
        Self { client, runtime: Handle::current(), catalog }
    }
}

impl reedline::Completer for Completer {
    fn complete(&mut self, input: &str, cursor: usize) -> CompletionResult {
        let mut catalog = self.catalog.lock();
        let catalog = catalog.get_or_insert_with(|| {
            let fetch = async { tokio::time::timeout(CATALOG_TIMEOUT, fetch(&self.client)).await };
            // Without an answer, the words that need no server are still offered.
            (self.runtime.block_on(fetch).ok().and_then(Result::ok)).unwrap_or_default()
        });
        let cursor = input.floor_char_boundary(cursor);
        let (start, values) = candidates(input, cursor, catalog);
        let mut seen = HashSet::new();
        let suggestions = values
            .into_iter()
            // The editor would send a name's control characters to the terminal as they are.
            .filter(|value| !value.contains(text::is_control) && seen.insert(value.clone()))
            .map(|value| Suggestion {
                value,
                span: Span::new(start, cursor),
                ..Suggestion::default()
            });
        CompletionResult::fresh(suggestions.collect::<Vec<_>>())
    }
}

async fn fetch(client: &Client) -> Outcome<Catalog> {
    let mut catalog = Catalog::new();
    let mut rows = client.execute(CATALOG_QUERY).await?;
    while let Some(batch) = rows.next().await.transpose()? {
        let [tables, columns] = batch.columns() else {
            continue;
        };
        for row in 0..batch.num_rows() {
            let table = catalog.entry(array_value_to_string(tables, row)?);
            table.or_default().push(array_value_to_string(columns, row)?);
        }
    }
    Ok(catalog)
}

/// Where the text to replace starts, and what could stand from there to the cursor.
fn candidates(input: &str, cursor: usize, catalog: &Catalog) -> (usize, Vec<String>) {
    let before = &input[..cursor];
    let mut tokens: Vec<_> = lexer::tokens(before).collect();
    let start = match tokens.last().map(|token| (token.kind, token.is_open, token.span.start)) {
        Some((Kind::Command, _, start)) => {
            let (offset, values) = in_command(&before[start..], catalog);
            return (start + offset, values);
        }
        Some((Kind::String, true, start)) if before[start..].starts_with('\'') => {
            let paths = paths(&before[start + 1..].replace("''", "'")).into_iter();
            return (start + 1, paths.map(|path| path.replace('\'', "''")).collect());
        }
        Some((Kind::Word, _, start) | (Kind::QuotedName, true, start)) => {
            tokens.pop();
            start
        }
        Some((Kind::Space | Kind::Symbol | Kind::Semicolon, ..)) | None => cursor,
        Some((Kind::Comment | Kind::Number | Kind::String | Kind::QuotedName, ..)) => {
            return (cursor, Vec::new());
        }
    };
    let typed = &before[start..];
    let mut earlier = (tokens.iter().rev().filter(|token| !token.is_blank()))
        .map(|token| before[token.span.clone()].trim_matches('"').to_lowercase());
    let previous = earlier.next().unwrap_or_default();
    let qualifier = earlier.next();

    let named = |table: &str| catalog.iter().find(|(name, _)| name.to_lowercase() == table);
    let mut in_use: Vec<_> = lexer::tokens(input)
        .filter_map(|token| named(&input[token.span].trim_matches('"').to_lowercase()))
        .collect();
    if in_use.is_empty() {
        in_use.extend(catalog);
    }
    let columns = in_use.into_iter().flat_map(|(_, columns)| columns);
    // Keywords follow the case that the user writes them in.
    let is_lower = typed.starts_with(char::is_lowercase);
    let keywords = words::keywords().map(|word| match is_lower {
        true => word.to_lowercase(),
        false => word.to_owned(),
    });

    let values = match (previous.as_str(), qualifier.as_deref()) {
        (".", Some("flightx")) => matching(typed, words::SETTINGS),
        (".", Some(qualifier)) => match named(qualifier) {
            Some((_, columns)) => names(typed, columns),
            None => names(typed, columns),
        },
        ("set", _) => matching(typed, ["flightx.", "datafusion."]),
        ("from" | "join" | "describe" | "table" | "view", _) => names(typed, catalog.keys()),
        ("" | ";" | "show", _) => matching(typed, keywords),
        _ if typed.is_empty() => names(typed, columns),
        _ => [
            names(typed, columns.chain(catalog.keys())),
            matching(typed, keywords),
            matching(typed, FUNCTIONS.iter()),
        ]
        .concat(),
    };
    (start, values)
}

fn in_command(line: &str, catalog: &Catalog) -> (usize, Vec<String>) {
    let Some((word, argument)) = line.split_once(' ') else {
        let (sign, _) = line.split_at(1);
        return (0, matching(line, COMMANDS.map(|[name, ..]| format!("{sign}{name}"))));
    };
    let typed = argument.trim_start();
    let values = match &word[1..] {
        "format" => matching(typed, Format::names()),
        "timer" => matching(typed, ["on", "off"]),
        "read" | "i" | "output" | "o" => paths(typed),
        "describe" | "d" => names(typed, catalog.keys()),
        _ => Vec::new(),
    };
    (line.len() - typed.len(), values)
}

fn matching(typed: &str, words: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    let typed = typed.to_lowercase();
    (words.into_iter())
        .filter(|word| word.as_ref().to_lowercase().starts_with(&typed))
        .map(|word| word.as_ref().to_owned())
        .collect()
}

/// The matching names, in quotes where SQL needs them or the user has opened them.
fn names<'a>(typed: &str, names: impl IntoIterator<Item = &'a String>) -> Vec<String> {
    let spell = |name: String| {
        let is_plain = name.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && name.chars().all(lexer::is_word_part)
            && !words::is_keyword(&name);
        if is_plain && !typed.starts_with('"') {
            name
        } else {
            format!("\"{}\"", name.replace('"', "\"\""))
        }
    };
    let matches = matching(typed.trim_start_matches('"'), names);
    matches.into_iter().map(spell).collect()
}

fn paths(typed: &str) -> Vec<String> {
    let (folder, prefix) = typed.split_at(typed.rfind('/').map_or(0, |slash| slash + 1));
    let listing =
        std::fs::read_dir(commands::path_of(if folder.is_empty() { "." } else { folder }));
    let mut paths: Vec<_> = (listing.into_iter().flatten().flatten())
        .filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let is_hidden = name.starts_with('.') && prefix.is_empty();
            (name.starts_with(prefix) && !is_hidden).then(|| {
                let slash = if entry.path().is_dir() { "/" } else { "" };
                format!("{folder}{name}{slash}")
            })
        })
        .collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the input becomes for each candidate. `|` marks the cursor.
    fn complete(input: &str) -> Vec<String> {
        let catalog = Catalog::from([
            ("trips".into(), vec!["VendorID".into(), "trip cost".into()]),
            ("vendors".into(), vec!["vendor_name".into()]),
        ]);
        let (before, after) = input.split_once('|').unwrap();
        let (start, values) = candidates(&format!("{before}{after}"), before.len(), &catalog);
        let completed = |value| format!("{}{value}{after}", &before[..start]);
        values.into_iter().map(completed).collect()
    }

    #[test]
    fn the_place_decides_what_is_offered() {
        assert_eq!(complete("sel|"), ["select"]);
        assert_eq!(complete("SELECT 1; EXPL|"), ["SELECT 1; EXPLAIN"]);
        assert_eq!(complete("SELECT * FROM tr|"), ["SELECT * FROM trips"]);
        assert_eq!(complete("SELECT t.ven| FROM trips t"), ["SELECT t.VendorID FROM trips t"]);
        assert_eq!(complete("SELECT vendors.|"), ["SELECT vendors.vendor_name"]);
        assert_eq!(complete("SELECT \"trip |"), ["SELECT \"trip cost\""]);
        assert_eq!(complete("SELECT date_tr|"), ["SELECT date_trunc"]);
        assert_eq!(complete("SET flightx.jo|"), ["SET flightx.join_distribution"]);
        assert_eq!(complete("\\fo|"), ["\\format"]);
        assert_eq!(complete(".format nd|"), [".format ndjson"]);
        assert!(complete("-- sel|").is_empty());
    }

    #[test]
    fn paths_complete_inside_a_string() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("it's here")).unwrap();
        let start = format!("FROM '{}/", folder.path().display());
        assert_eq!(complete(&format!("{start}it|")), [format!("{start}it''s here/")]);
    }
}
