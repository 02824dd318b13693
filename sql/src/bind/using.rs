//! USING and NATURAL, as an ON and one merged column for each key.
//!
//! DataFusion keeps both sides' keys, and lets a bare name mean either. Here the name stands for the
//! side that always has the value, or for the first that has one in a full join. The two columns are
//! still there under their qualified names.

use std::ops::Range;

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, Ident, JoinConstraint, ObjectName, SelectItem,
    SelectItemQualifiedWildcardKind, Spanned, Value, WildcardAdditionalOptions,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use flightx_tables::names::{find, nearest, not_found};

use super::idents::{Names, UNNAMED, choose, error_at, idents};
use super::scope::{MergedKey, Relation, Scope};
use crate::syntax::{aliased_item, all_of, binary, call, quoted, unsupported};

/// Whose key is the merged one.
#[derive(Clone, Copy)]
pub(super) enum KeyFrom {
    Left,
    Right,
    Either,
    /// The join keeps the columns of only one side, so there is nothing to merge.
    Neither,
}

/// A key as one side of the join has it.
struct Key {
    name: String,
    value: Expr,
}

impl Scope {
    /// `sides` are the relations on the left and on the right, and `span` is where the right ones stand.
    pub fn merge_keys(
        &mut self,
        constraint: &mut JoinConstraint,
        sides: [Range<usize>; 2],
        from: KeyFrom,
        span: Span,
    ) -> Result<()> {
        let names = match constraint {
            JoinConstraint::Using(keys) => {
                keys.iter_mut().map(single_name).collect::<Result<_>>()?
            }
            JoinConstraint::Natural => self.shared_names(&sides, span)?,
            JoinConstraint::On(_) | JoinConstraint::None => return Ok(()),
        };
        let mut conditions = Vec::new();
        let mut merged = Vec::new();
        for name in &names {
            let left = self.key(name, sides[0].clone(), from)?;
            let right = self.key(name, sides[1].clone(), from)?;
            conditions.push(binary(left.value.clone(), BinaryOperator::Eq, right.value.clone()));
            let value = match from {
                KeyFrom::Left => left.value,
                KeyFrom::Right => right.value,
                KeyFrom::Either => call("coalesce", vec![left.value, right.value]),
                KeyFrom::Neither => continue,
            };
            merged.push(MergedKey { name: left.name, value, first_relation: sides[0].start });
        }
        self.merged_keys.splice(..0, merged);
        *constraint =
            JoinConstraint::On(all_of(conditions).unwrap_or(Expr::value(Value::Boolean(true))));
        Ok(())
    }

    fn shared_names(&self, [left, right]: &[Range<usize>; 2], span: Span) -> Result<Vec<Ident>> {
        let is_shared =
            |name: &&str| !matches!(find("column", name, self.columns(right.clone())), Ok(None));
        let shared: Vec<_> = self.columns(left.clone()).filter(is_shared).collect();
        if shared.contains(&UNNAMED) {
            return Err(unsupported("NATURAL JOIN of expressions without aliases", span));
        }
        Ok(shared.into_iter().map(|name| Ident { span, ..quoted(name) }).collect())
    }

    /// Finds a key on one side. If it is going to be merged, a bare name no longer means it.
    fn key(&mut self, written: &Ident, side: Range<usize>, from: KeyFrom) -> Result<Key> {
        let columns = self.columns(side.clone());
        let Some(name) = choose(&mut written.clone(), columns.clone())?.map(str::to_owned) else {
            let near = nearest(&written.value, columns);
            return Err(error_at(&not_found("column", &written.value, near), written));
        };
        if columns.filter(|other| *other == name).count() > 1 {
            return Err(error_at(
                &format!("column '{name}' is ambiguous: more than one table has it"),
                written,
            ));
        }
        let is_merged = !matches!(from, KeyFrom::Neither);
        let earlier = self
            .merged_keys
            .iter()
            .position(|key| key.name == name && side.contains(&key.first_relation));
        if let Some(earlier) = earlier {
            let value = self.merged_keys[earlier].value.clone();
            if is_merged {
                self.merged_keys.remove(earlier);
            }
            return Ok(Key { name, value });
        }
        let owner = self.relations[side].iter_mut().find(|it| it.visible().any(|own| own == name));
        let owner = owner.expect("a column that is not merged has a relation");
        owner.merged_away.extend(is_merged.then(|| name.clone()));
        Ok(Key { value: column_of(owner, &name), name })
    }

    /// `*` as the merged keys, and a `t.*` for the rest of each relation. It is to yield `names`.
    pub fn star_by_relation(
        &self,
        names: &Names,
        options: &WildcardAdditionalOptions,
    ) -> Option<Vec<SelectItem>> {
        let replacements = || options.opt_replace.iter().flat_map(|replace| &replace.items);
        let mut items = Vec::new();
        for (place, relation) in self.relations.iter().enumerate() {
            for key in self
                .merged_keys
                .iter()
                .filter(|it| it.first_relation == place && names.contains(&it.name))
            {
                items.push(match replacements().find(|it| it.column_name.value == key.name) {
                    Some(replacement) => aliased_item(replacement.expr.clone(), quoted(&key.name)),
                    None if matches!(&key.value, Expr::CompoundIdentifier(parts) if parts.last()?.value == key.name) => {
                        SelectItem::UnnamedExpr(key.value.clone())
                    }
                    None => aliased_item(key.value.clone(), quoted(&key.name)),
                });
            }
            let is_left_out =
                |name: &&String| relation.merged_away.contains(name) || !names.contains(name);
            let left_out: Vec<_> = relation
                .columns
                .iter()
                .filter(is_left_out)
                .map(|name| quoted(name).into())
                .collect();
            if !left_out.is_empty() && left_out.len() == relation.columns.len() {
                continue;
            }
            let mut own = options.clone();
            own.opt_except = None;
            own.opt_exclude =
                (!left_out.is_empty()).then_some(ExcludeSelectItem::Multiple(left_out));
            own.opt_replace = own.opt_replace.and_then(|mut replace| {
                replace
                    .items
                    .retain(|it| relation.visible().any(|name| name == it.column_name.value));
                Some(replace).filter(|replace| !replace.items.is_empty())
            });
            let table = SelectItemQualifiedWildcardKind::ObjectName(relation.as_written()?.into());
            items.push(SelectItem::QualifiedWildcard(table, own));
        }
        Some(items)
    }
}

fn single_name(key: &mut ObjectName) -> Result<Ident> {
    let names: Vec<_> = idents(key).map(|name| name.clone()).collect();
    match &names[..] {
        [name] => Ok(name.clone()),
        _ => Err(unsupported(format!("the qualified name '{key}' in USING"), key.span())),
    }
}

fn column_of(relation: &Relation, name: &str) -> Expr {
    match relation.as_written() {
        Some(table) => Expr::CompoundIdentifier([table, vec![quoted(name)]].concat()),
        None => Expr::Identifier(quoted(name)),
    }
}
