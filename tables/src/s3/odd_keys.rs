//! Objects whose keys `object_store` refuses, such as `t//part.parquet`. One would fail its folder's listing.
//!
//! So the listing is edited on its way in: an empty name gets a stand-in, which `transport` takes out again
//! when the object is read. Names that are only dots are hidden like all that begin with one, and are dropped.

use std::sync::LazyLock;

use regex::{Captures, Regex};

const EMPTY_NAME: &str = "flightx-empty-name";

static ITEM: LazyLock<Regex> = LazyLock::new(|| {
    let item = r"(?s)(<(?:Contents|CommonPrefixes)>.*?<(?:Key|Prefix)>)([^<]*)(<.*?</(?:Contents|CommonPrefixes)>)";
    Regex::new(item).expect("the pattern is valid")
});

/// The key that `path` stands for.
pub(crate) fn real_key(path: &str) -> String {
    path.split('/')
        .map(|name| if name == EMPTY_NAME { "" } else { name })
        .collect::<Vec<_>>()
        .join("/")
}

/// A page of a listing, with keys that `object_store` takes.
pub(super) fn with_stand_ins(page: &str) -> String {
    let edit = |item: &Captures| {
        let mut names: Vec<_> = item[2].split('/').collect();
        if names.iter().any(|name| [".", ".."].contains(name)) {
            return String::new();
        }
        // A key may end in a slash.
        names
            .iter_mut()
            .rev()
            .skip(1)
            .filter(|name| name.is_empty())
            .for_each(|name| *name = EMPTY_NAME);
        format!("{}{}{}", &item[1], names.join("/"), &item[3])
    };
    ITEM.replace_all(page, edit).into_owned()
}
