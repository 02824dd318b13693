//! Binds a FROM clause: its tables, their aliases and their joins.
//!
//! Each table becomes a relation in the current scope. `using` merges the keys of a join, and names them
//! by their tables, so a FROM clause with such a join gives every table a name first.

use datafusion::common::{Result, TableReference};
use datafusion::sql::sqlparser::ast::{
    Ident, Join, JoinConstraint, JoinOperator, ObjectName, Spanned, TableAlias, TableFactor,
    TableWithJoins,
};
use flightx_tables::name_of;
use flightx_tables::names::{find, same};

use super::binder::{Binder, Cte};
use super::catalog::Found;
use super::idents::{Names, UNNAMED, aliased, choose, error_at, idents, respell, respellings};
use super::pivot;
use super::planners::rename;
use super::scope::{Relation, Scope};
use super::using::KeyFrom;
use crate::syntax::{derived, quoted, select_all, table_alias, take_factor};

fn constraint(operator: &mut JoinOperator) -> Option<(&mut JoinConstraint, KeyFrom)> {
    use JoinOperator as Op;
    Some(match operator {
        Op::Join(c) | Op::Inner(c) | Op::CrossJoin(c) | Op::StraightJoin(c) => (c, KeyFrom::Left),
        Op::Left(c) | Op::LeftOuter(c) | Op::AsOf { constraint: c, .. } => (c, KeyFrom::Left),
        Op::Right(c) | Op::RightOuter(c) => (c, KeyFrom::Right),
        Op::FullOuter(c) => (c, KeyFrom::Either),
        Op::Semi(c) | Op::LeftSemi(c) | Op::RightSemi(c) => (c, KeyFrom::Neither),
        Op::Anti(c) | Op::LeftAnti(c) | Op::RightAnti(c) => (c, KeyFrom::Neither),
        _ => return None,
    })
}

fn merges_keys(from: &mut TableWithJoins) -> bool {
    let is_inside = |factor: &mut TableFactor| match factor {
        TableFactor::NestedJoin { table_with_joins, .. } => merges_keys(table_with_joins),
        _ => false,
    };
    let merges = |join: &mut Join| {
        let constraint = constraint(&mut join.join_operator);
        matches!(constraint, Some((JoinConstraint::Using(_) | JoinConstraint::Natural, _)))
            || is_inside(&mut join.relation)
    };
    is_inside(&mut from.relation) || from.joins.iter_mut().any(merges)
}

impl Binder<'_> {
    pub(super) fn from(&mut self, from: &mut [TableWithJoins]) -> Result<()> {
        if from.iter_mut().any(merges_keys) {
            from.iter_mut().for_each(|tables| self.name_tables(tables));
        }
        from.iter_mut().try_for_each(|tables| self.joined(tables))
    }

    fn name_tables(&mut self, from: &mut TableWithJoins) {
        for factor in
            from.joins.iter_mut().map(|join| &mut join.relation).chain([&mut from.relation])
        {
            match factor {
                TableFactor::NestedJoin { table_with_joins, alias: None } => {
                    self.name_tables(table_with_joins)
                }
                TableFactor::Table { alias: alias @ None, args: Some(_), .. }
                | TableFactor::Derived { alias: alias @ None, .. }
                | TableFactor::Function { alias: alias @ None, .. }
                | TableFactor::UNNEST { alias: alias @ None, .. }
                | TableFactor::Pivot { alias: alias @ None, .. }
                | TableFactor::Unpivot { alias: alias @ None, .. } => {
                    *alias = Some(table_alias(quoted(&format!("$table{}", self.next_number()))));
                }
                _ => {}
            }
        }
    }

    pub fn joined(&mut self, from: &mut TableWithJoins) -> Result<()> {
        let left = self.scope().relations.len();
        self.factor(&mut from.relation)?;
        from.joins.iter_mut().try_for_each(|join| self.join(left, join))
    }

    /// Joins to the current scope's relations from number `left` on.
    fn join(&mut self, left: usize, join: &mut Join) -> Result<()> {
        let right = self.join_relation(join)?;
        let sides = [left..right, right..self.scope().relations.len()];
        if let Some((constraint @ (JoinConstraint::Using(_) | JoinConstraint::Natural), from)) =
            constraint(&mut join.join_operator)
        {
            self.scope().merge_keys(constraint, sides, from, join.relation.span())?;
        }
        self.drop_unseen_side(&join.join_operator, left, right);
        Ok(())
    }

    /// As `join`, in a pipe. Its left side has no name, so USING stays, and the right side's key is
    /// renamed if the two are spelled differently.
    pub(super) fn join_by_spelling(&mut self, left: usize, join: &mut Join) -> Result<()> {
        let right = self.join_relation(join)?;
        let scope = self.scope();
        let lefts: Names = scope.columns(left..right).map(Into::into).collect();
        let rights: Names = scope.columns(right..scope.relations.len()).map(Into::into).collect();
        let mut renames = Vec::new();
        match constraint(&mut join.join_operator) {
            Some((JoinConstraint::Natural, _)) => renames = respellings(&lefts, &rights),
            Some((JoinConstraint::Using(keys), _)) => {
                for key in keys.iter_mut().flat_map(idents) {
                    self.doubts.push(key.clone());
                    let own = choose(&mut key.clone(), rights.iter().map(String::as_str))?;
                    let shared = choose(key, lefts.iter().map(String::as_str))?;
                    let differing = own.zip(shared).filter(|(own, shared)| own != shared);
                    renames.extend(differing.map(|(own, shared)| (own.into(), shared.into())));
                }
            }
            _ => {}
        }
        if !renames.is_empty() {
            rename(&mut join.relation, &renames);
        }
        for relation in &mut self.scope().relations[right..] {
            for (old, new) in &renames {
                if let Some(column) = relation.columns.iter_mut().find(|c| *c == old) {
                    column.clone_from(new);
                    relation.renames.push((old.clone(), new.clone()));
                }
            }
        }
        self.drop_unseen_side(&join.join_operator, left, right);
        Ok(())
    }

    /// Binds a join's right side and its conditions. Returns the number of that side's first relation.
    fn join_relation(&mut self, join: &mut Join) -> Result<usize> {
        let right = self.scope().relations.len();
        self.factor(&mut join.relation)?;
        if let JoinOperator::AsOf { match_condition, .. } = &mut join.join_operator {
            self.expressions(match_condition)?;
        }
        if let Some((JoinConstraint::On(condition), _)) = constraint(&mut join.join_operator) {
            self.expressions(condition)?;
        }
        Ok(right)
    }

    fn drop_unseen_side(&mut self, operator: &JoinOperator, left: usize, right: usize) {
        let scope = self.scope();
        let unseen = match operator {
            JoinOperator::LeftSemi(_) | JoinOperator::LeftAnti(_) => right..scope.relations.len(),
            JoinOperator::RightSemi(_) | JoinOperator::RightAnti(_) => left..right,
            _ => return,
        };
        scope.merged_keys.retain(|key| !unseen.contains(&key.first_relation));
        for key in scope.merged_keys.iter_mut().filter(|key| key.first_relation >= unseen.end) {
            key.first_relation -= unseen.len();
        }
        scope.relations.drain(unseen);
    }

    /// Adds the relations of `factor` to the current scope.
    pub fn factor(&mut self, factor: &mut TableFactor) -> Result<()> {
        self.simplify(factor)?;
        let mut qualifier = Vec::new();
        let mut implied_parts = 0;
        let mut columns = Names::new();
        let alias = match factor {
            TableFactor::Table { name, alias, args: None, .. } => {
                (qualifier, columns) = self.table(name, alias)?;
                implied_parts = qualifier.len().saturating_sub(name.0.len());
                alias
            }
            TableFactor::Table { name, alias, args: Some(call), .. } => {
                self.expressions(&mut call.args)?;
                let known = self.catalog.function_columns(name, &call.args);
                // Or else that of `range` and `generate_series`.
                columns = known.unwrap_or_else(|| vec!["value".to_owned()]);
                alias
            }
            TableFactor::Function { alias, args, .. } => {
                self.expressions(args)?;
                columns.push("value".to_owned());
                alias
            }
            TableFactor::UNNEST { alias, array_exprs, .. } => {
                self.expressions(array_exprs)?;
                columns.push(UNNAMED.to_owned());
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
            implied_parts = 0;
        }
        let relation = Relation { implied_parts, ..Relation::new(qualifier, columns) };
        self.scope().relations.push(relation);
        Ok(())
    }

    /// Makes a subquery of a PIVOT, an UNPIVOT, or an aliased join that merges keys.
    fn simplify(&mut self, factor: &mut TableFactor) -> Result<()> {
        match factor {
            TableFactor::Pivot { table, .. } | TableFactor::Unpivot { table, .. } => {
                self.scopes.push(Scope::default());
                self.factor(table)?;
                let columns = self.scope().all_columns().map(Into::into).collect();
                self.scopes.pop();
                *factor = pivot::as_subquery(take_factor(factor), &columns)?;
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                if let Some(alias) = alias.take_if(|_| merges_keys(table_with_joins)) {
                    *factor = derived(select_all(take_factor(factor))?, Some(alias));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The qualifier and the columns of a CTE, a table or a path.
    fn table(
        &mut self,
        name: &mut ObjectName,
        alias: &mut Option<TableAlias>,
    ) -> Result<(Vec<String>, Names)> {
        if let [ident] = idents(name).collect::<Vec<_>>().as_mut_slice() {
            let known = self.ctes.iter().map(|cte| cte.name.as_str());
            let found = find("table", &ident.value, known).map_err(|m| error_at(&m, ident))?;
            if let Some(place) = self.ctes.iter().rposition(|cte| Some(&*cte.name) == found) {
                let Cte { name, columns, uses } = &mut self.ctes[place];
                *uses += 1;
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
                let short = name_of(self.catalog.path_of(&path));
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
