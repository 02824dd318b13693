//! What one SELECT can see, and what a name means there.
//!
//! A scope has the relations of its FROM clause, the keys that USING has merged, and the names of its
//! select list. Within it, the exact spelling of a name wins over any other.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{Expr, Ident, SelectItem};
use flightx_tables::names::{find, same};

use super::idents::{Names, choose, error_at, respell};
use crate::syntax::quoted;

#[derive(Default)]
pub(super) struct Scope {
    pub relations: Vec<Relation>,
    /// Those of the latest join first.
    pub merged_keys: Vec<MergedKey>,
    /// The select list as far as it has been bound. It waits here while the other clauses are.
    pub items: Vec<SelectItem>,
    /// The names of the select list, once the clauses that see them are reached.
    pub outputs: Names,
    pub precedence: Precedence,
    /// Whether every name of the select list is hidden, so that none clashes with a key of ORDER BY.
    pub hides_names: bool,
}

/// Which wins if a name is both an input column's and one of the select list's.
#[derive(Default)]
pub(super) enum Precedence {
    #[default]
    Inputs,
    /// In HAVING, and in the QUALIFY of a query with groups: only these inputs have one value.
    Grouped(Names),
    /// In ORDER BY.
    Outputs,
}

#[derive(Default)]
pub(super) struct Relation {
    /// Catalog, schema and table, or only an alias, or nothing.
    pub qualifier: Vec<String>,
    /// How many parts of that the statement left out, as in `FROM t` for a table.
    pub implied_parts: usize,
    /// In order, as far as the binder can tell them.
    pub columns: Names,
    /// The keys of USING, which only a qualified name can mean.
    pub merged_away: Names,
    /// Columns that a join renamed, as (own spelling, name in the plan).
    pub renames: Vec<(String, String)>,
}

/// The one column that USING or NATURAL makes of a key of both sides.
pub(super) struct MergedKey {
    pub name: String,
    pub value: Expr,
    /// In `*` it comes before this relation, the first of its join.
    pub first_relation: usize,
}

pub(super) enum Meaning {
    /// `part` is the place of the column's name among the parts. Those after it are struct fields.
    Input {
        part: usize,
        spelling: String,
        is_ambiguous: bool,
    },
    Merged {
        name: String,
        value: Box<Expr>,
    },
    Output {
        name: String,
    },
}

impl Relation {
    pub fn new(qualifier: Vec<String>, columns: Names) -> Self {
        Self { qualifier, columns, ..Self::default() }
    }

    /// The name by which DataFusion's plan knows the relation.
    pub fn as_written(&self) -> Option<Vec<Ident>> {
        let parts = &self.qualifier[self.implied_parts..];
        (!parts.is_empty()).then(|| parts.iter().map(|part| quoted(part)).collect())
    }

    /// Those that a name without a qualifier can mean.
    pub fn visible(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns.iter().filter(|name| !self.merged_away.contains(name)).map(String::as_str)
    }
}

impl Scope {
    /// The columns of `*`, in its order, for the relations in `range`.
    pub fn columns(&self, range: std::ops::Range<usize>) -> impl Iterator<Item = &str> + Clone {
        range.flat_map(move |place| {
            let keys = self.merged_keys.iter().filter(move |key| key.first_relation == place);
            keys.map(|key| key.name.as_str()).chain(self.relations[place].visible())
        })
    }

    pub fn all_columns(&self) -> impl Iterator<Item = &str> + Clone {
        self.columns(0..self.relations.len())
    }

    /// Respells `[[[catalog.]schema.]table.]column[.field]...`, if this scope has it.
    pub fn meaning(&self, parts: &mut [Ident], in_aggregate: bool) -> Result<Option<Meaning>> {
        for part in (1..parts.len().min(4)).rev() {
            let (qualifier, rest) = parts.split_at_mut(part);
            for relation in self.named(qualifier)? {
                if let Some(name) = choose(&mut rest[0], relation.columns.iter().map(|c| &**c))? {
                    respell_qualifier(qualifier, relation);
                    let renamed = relation.renames.iter().find(|(_, new)| new == name);
                    let spelling = renamed.map_or(name, |(own, _)| own).to_owned();
                    return Ok(Some(Meaning::Input { part, spelling, is_ambiguous: false }));
                }
            }
        }
        let Some(first) = parts.first_mut() else { return Ok(None) };
        let output = |name: &mut Ident| {
            let found = choose(name, self.outputs.iter().map(String::as_str))?;
            Ok(found.map(|name| Meaning::Output { name: name.to_owned() })) as Result<_>
        };
        let is_output_first = match &self.precedence {
            Precedence::Inputs => false,
            Precedence::Grouped(keys) => !keys.iter().any(|key| same(key, &first.value)),
            Precedence::Outputs => true,
        };
        if is_output_first
            && !in_aggregate
            && let Some(found) = output(first)?
        {
            return Ok(Some(found));
        }
        let Some(name) = choose(first, self.all_columns())? else { return output(first) };
        let is_ambiguous = self.all_columns().filter(|other| *other == name).nth(1).is_some();
        match self.merged_keys.iter().find(|key| key.name == name) {
            Some(_) if is_ambiguous => Err(error_at(
                &format!("column '{name}' is ambiguous: more than one table has it"),
                first,
            )),
            Some(key) => Ok(Some(Meaning::Merged {
                name: key.name.clone(),
                value: Box::new(key.value.clone()),
            })),
            None => Ok(Some(Meaning::Input { part: 0, spelling: name.to_owned(), is_ambiguous })),
        }
    }

    /// The relations that `qualifier` names. There are several only if their schemas differ.
    pub fn named(&self, qualifier: &[Ident]) -> Result<Vec<&Relation>> {
        let Some(last) = qualifier.last() else {
            return Ok(Vec::new());
        };
        let fits = |relation: &&Relation| {
            let mut pairs = relation.qualifier.iter().rev().zip(qualifier.iter().rev());
            qualifier.len() <= relation.qualifier.len() && pairs.all(|(a, b)| same(a, &b.value))
        };
        fn table(relation: &Relation) -> Option<&str> {
            relation.qualifier.last().map(String::as_str)
        }
        let fitting = self.relations.iter().filter(fits);
        let name = find("table", &last.value, fitting.clone().filter_map(table));
        let name = name.map_err(|message| error_at(&message, last))?;
        Ok(fitting.filter(|relation| table(relation) == name).collect())
    }
}

pub(super) fn respell_qualifier(parts: &mut [Ident], relation: &Relation) {
    for (part, name) in parts.iter_mut().rev().zip(relation.qualifier.iter().rev()) {
        respell(part, name);
    }
}
