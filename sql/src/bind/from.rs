//! Binds a FROM clause: its tables, their aliases and their joins.
//!
//! Each table becomes a relation in the current scope. Where USING or NATURAL meets a key that the two
//! sides spell differently, the right side's column is renamed.

use datafusion::common::{Result, TableReference};
use datafusion::sql::sqlparser::ast::{
    Ident, Join, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins,
};
use flightx_tables::name_of;
use flightx_tables::names::{find, same};

use super::binder::{Binder, Relation, column_names};
use super::catalog::Found;
use super::idents::{Names, aliased, choose, error_at, idents, respell, respellings};
use super::planners::rename;
use super::syntax::table_alias;

impl Binder<'_> {
    pub fn joined(&mut self, from: &mut TableWithJoins) -> Result<()> {
        let left = self.scope().relations.len();
        self.factor(&mut from.relation)?;
        let mut joins = from.joins.iter_mut();
        joins.try_for_each(|join| self.join(left, join))
    }

    /// Joins to the current scope's relations from number `left` on.
    pub fn join(&mut self, left: usize, join: &mut Join) -> Result<()> {
        use JoinOperator as Op;
        let right = self.scope().relations.len();
        self.factor(&mut join.relation)?;
        let constraint = match &mut join.join_operator {
            Op::AsOf { match_condition, constraint } => {
                self.expressions(match_condition)?;
                constraint
            }
            Op::Join(c) | Op::Inner(c) | Op::CrossJoin(c) | Op::StraightJoin(c) => c,
            Op::Left(c) | Op::LeftOuter(c) | Op::Right(c) | Op::RightOuter(c) => c,
            Op::FullOuter(c) | Op::Semi(c) | Op::LeftSemi(c) | Op::RightSemi(c) => c,
            Op::Anti(c) | Op::LeftAnti(c) | Op::RightAnti(c) => c,
            _ => return Ok(()),
        };
        let relations = &self.scope().relations;
        let lefts: Names = column_names(&relations[left..right]).map(Into::into).collect();
        let rights: Names = column_names(&relations[right..]).map(Into::into).collect();
        let mut renames = Vec::new();
        match constraint {
            JoinConstraint::On(condition) => self.expressions(condition)?,
            JoinConstraint::Natural => renames = respellings(&lefts, &rights),
            JoinConstraint::Using(keys) => {
                for key in keys.iter_mut().flat_map(idents) {
                    self.doubts.push(key.clone());
                    let own = choose(&mut key.clone(), rights.iter().map(String::as_str))?;
                    let shared = choose(key, lefts.iter().map(String::as_str))?;
                    let differing = own.zip(shared).filter(|(own, shared)| own != shared);
                    renames.extend(differing.map(|(own, shared)| (own.into(), shared.into())));
                }
            }
            JoinConstraint::None => {}
        }
        let relations = &mut self.scope().relations;
        if !renames.is_empty() {
            rename(&mut join.relation, &renames);
            for relation in &mut relations[right..] {
                for (old, new) in &renames {
                    if let Some(column) = relation.columns.iter_mut().find(|c| *c == old) {
                        column.clone_from(new);
                        relation.renames.push((old.clone(), new.clone()));
                    }
                }
            }
        }
        match join.join_operator {
            Op::LeftSemi(_) | Op::LeftAnti(_) => relations.truncate(right),
            Op::RightSemi(_) | Op::RightAnti(_) => drop(relations.drain(left..right)),
            _ => {}
        }
        Ok(())
    }

    /// Adds the relations of `factor` to the current scope.
    pub fn factor(&mut self, factor: &mut TableFactor) -> Result<()> {
        let mut qualifier = Vec::new();
        let mut columns = Names::new();
        let alias = match factor {
            TableFactor::Table { name, alias, args: None, .. } => {
                (qualifier, columns) = self.table(name, alias)?;
                alias
            }
            TableFactor::Table { alias, args, .. } => {
                self.expressions(args)?;
                columns.push("value".to_owned()); // That of `range` and `generate_series`.
                alias
            }
            TableFactor::Function { alias, args, .. } => {
                self.expressions(args)?;
                columns.push("value".to_owned());
                alias
            }
            TableFactor::UNNEST { alias, array_exprs, .. } => {
                self.expressions(array_exprs)?;
                alias
            }
            TableFactor::Derived { lateral, subquery, alias, .. } => {
                let unseen = (!*lateral).then(|| std::mem::take(self.scope()));
                columns = self.query(subquery)?;
                if let Some(unseen) = unseen {
                    *self.scope() = unseen;
                }
                alias
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let first = self.scope().relations.len();
                self.joined(table_with_joins)?;
                if alias.is_none() {
                    return Ok(());
                }
                let inside = self.scope().relations.drain(first..);
                columns = inside.flat_map(|relation| relation.columns).collect();
                alias
            }
            _ => return Ok(()), // DataFusion refuses the rest.
        };
        if let Some(alias) = alias {
            let (name, names) = aliased(alias, columns);
            (qualifier, columns) = (vec![name], names);
        }
        let relation = Relation::new(qualifier, columns);
        self.scope().relations.push(relation);
        Ok(())
    }

    /// The qualifier and the columns of a CTE, a table or a path.
    fn table(
        &mut self,
        name: &mut ObjectName,
        alias: &mut Option<TableAlias>,
    ) -> Result<(Vec<String>, Names)> {
        if let [ident] = idents(name).collect::<Vec<_>>().as_mut_slice() {
            let known = self.ctes.iter().map(|(name, _)| name.as_str());
            let found = find("table", &ident.value, known).map_err(|m| error_at(&m, ident))?;
            if let Some((name, columns)) = self.ctes.iter().rfind(|cte| Some(&*cte.0) == found) {
                respell(ident, name);
                // DataFusion puts the name of a recursive CTE's own rows in lower case.
                if ident.quote_style.is_some() {
                    alias.get_or_insert_with(|| table_alias((*ident).clone()));
                }
                return Ok((vec![name.clone()], columns.clone()));
            }
        }
        let reference = match self.catalog.find(name)? {
            Found::Table(reference) => reference,
            Found::Path(path) => {
                let short = name_of(&path);
                let mut taken = self.scope().relations.iter().flat_map(|r| r.qualifier.last());
                if !taken.any(|name| same(name, &short)) {
                    alias.get_or_insert_with(|| table_alias(Ident::with_quote('"', short)));
                }
                TableReference::bare(path)
            }
            Found::Nothing(error) => return Err(error),
        };
        let schema = self.catalog.table(reference.clone())?.schema();
        let columns = schema.fields().iter().map(|field| field.name().clone());
        let full = self.catalog.resolve(reference);
        let qualifier = [full.catalog, full.schema, full.table].map(|part| part.to_string());
        Ok((qualifier.into(), columns.collect()))
    }
}
