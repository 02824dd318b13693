//! What is in scope at each point of a statement, and what a column's name means there.
//!
//! The innermost scope that has a name in any case decides. Within it the exact spelling wins.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::Ident;
use flightx_tables::names::{find, same};

use super::catalog::Catalog;
use super::idents::{choose, error_at, keep_spelling, respell};

/// Its methods are in the file of the syntax that each binds.
pub(crate) struct Binder<'a> {
    pub catalog: &'a Catalog<'a>,
    /// Innermost last.
    pub(super) scopes: Vec<Scope>,
    /// The name and columns of each visible CTE, innermost last.
    pub ctes: Vec<(String, Vec<String>)>,
    /// Names that DataFusion may fail on, as they were written. They give its errors a position.
    pub doubts: Vec<Ident>,
    pub alias_case: AliasCase,
}

/// What becomes of an unquoted alias in a select list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AliasCase {
    Kept,
    Lower,
}

#[derive(Default)]
pub(super) struct Scope {
    pub relations: Vec<Relation>,
    /// The names of the select list, once the clauses that see them are reached.
    pub outputs: Vec<String>,
    /// Whether `outputs` hide the columns of `relations`, as in ORDER BY, or the other way round.
    pub outputs_first: bool,
}

#[derive(Default)]
pub(super) struct Relation {
    /// Catalog, schema and table, or only an alias, or nothing.
    pub qualifier: Vec<String>,
    /// Those that have a name a user can write, in no particular order.
    pub columns: Vec<String>,
    /// Columns that a join renamed, as (own spelling, name in the plan).
    pub renames: Vec<(String, String)>,
}

impl Relation {
    pub fn new(qualifier: Vec<String>, columns: Vec<String>) -> Self {
        Self { qualifier, columns, renames: Vec::new() }
    }
}

/// A column that a name was found to mean.
pub(super) struct Bound {
    /// The place of the column's name among the parts. Those after it are struct fields.
    pub part: usize,
    /// The name that it should have in a result.
    pub spelling: String,
}

pub(super) fn column_names(relations: &[Relation]) -> impl Iterator<Item = &str> + Clone {
    let columns = relations.iter().flat_map(|relation| &relation.columns);
    columns.map(String::as_str)
}

impl<'a> Binder<'a> {
    pub fn new(catalog: &'a Catalog<'a>) -> Self {
        Self {
            catalog,
            scopes: vec![Scope::default()],
            ctes: Vec::new(),
            doubts: Vec::new(),
            alias_case: AliasCase::Kept,
        }
    }

    pub(super) fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("a statement has a scope")
    }

    /// Respells `[[[catalog.]schema.]table.]column[.field]...`.
    pub(super) fn column(
        &mut self,
        parts: &mut [Ident],
        in_aggregate: bool,
    ) -> Result<Option<Bound>> {
        for scope in self.scopes.iter().rev() {
            let Some((bound, is_doubtful)) = scope.column(parts, in_aggregate)? else {
                continue;
            };
            if is_doubtful {
                self.doubts.push(parts[bound.part].clone());
            }
            for field in &mut parts[bound.part + 1..] {
                keep_spelling(field);
                self.doubts.push(field.clone());
            }
            return Ok(Some(bound));
        }
        if let [qualifier @ .., _] = parts {
            self.qualifier(qualifier)?;
        }
        self.doubts.extend_from_slice(parts);
        Ok(None)
    }

    /// The table to put before `column` if an alias of the same name would otherwise hide it.
    pub fn hidden_by_alias(&self, column: &str) -> Option<Ident> {
        let scope = self.scopes.last()?;
        scope.outputs.iter().find(|output| *output == column)?;
        let relations = scope.relations.iter();
        let mut owners = relations.filter(|r| r.columns.iter().any(|name| name == column));
        match (owners.next(), owners.next()) {
            (Some(owner), None) => Some(Ident::with_quote('"', owner.qualifier.last()?)),
            _ => None,
        }
    }

    /// Respells the name of a relation, and returns the columns of those that go by it.
    pub fn qualifier(&self, parts: &mut [Ident]) -> Result<Option<Vec<String>>> {
        for scope in self.scopes.iter().rev() {
            let relations = scope.named(parts)?;
            if let Some(first) = relations.first() {
                respell_qualifier(parts, first);
                let columns = relations.iter().flat_map(|relation| &relation.columns);
                return Ok(Some(columns.cloned().collect()));
            }
        }
        Ok(None)
    }
}

impl Scope {
    /// The flag says that several relations have the column, which only a USING makes right.
    fn column(&self, parts: &mut [Ident], in_aggregate: bool) -> Result<Option<(Bound, bool)>> {
        for part in (1..parts.len().min(4)).rev() {
            let (qualifier, rest) = parts.split_at_mut(part);
            for relation in self.named(qualifier)? {
                if let Some(name) = choose(&mut rest[0], relation.columns.iter().map(|c| &**c))? {
                    respell_qualifier(qualifier, relation);
                    let renamed = relation.renames.iter().find(|(_, new)| new == name);
                    let spelling = renamed.map_or(name, |(own, _)| own).to_owned();
                    return Ok(Some((Bound { part, spelling }, false)));
                }
            }
        }
        let Some(first) = parts.first_mut() else {
            return Ok(None);
        };
        let inputs = column_names(&self.relations);
        let outputs = self.outputs.iter().map(String::as_str);
        let mut found = None;
        if self.outputs_first && !in_aggregate {
            found = choose(first, outputs.clone())?;
        }
        if found.is_none() {
            found = choose(first, inputs.clone())?;
        }
        if found.is_none() {
            found = choose(first, outputs)?;
        }
        Ok(found.map(|name| {
            let is_doubtful = inputs.filter(|input| *input == name).nth(1).is_some();
            (Bound { part: 0, spelling: name.to_owned() }, is_doubtful)
        }))
    }

    /// The relations that `qualifier` names. There are several only if their schemas differ.
    fn named(&self, qualifier: &[Ident]) -> Result<Vec<&Relation>> {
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

fn respell_qualifier(parts: &mut [Ident], relation: &Relation) {
    for (part, name) in parts.iter_mut().rev().zip(relation.qualifier.iter().rev()) {
        respell(part, name);
    }
}
