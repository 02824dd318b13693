//! Binds a select list.
//!
//! Each item goes into the scope as soon as it is bound, so a later one can use its alias. A `*` over
//! joins with USING is spelled out, and in a plan whose names clashed, the items get hidden names.

use datafusion::common::Result;
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, SelectItem, SelectItemQualifiedWildcardKind, WildcardAdditionalOptions,
};

use super::binder::{Binder, Naming};
use super::idents::{Names, UNNAMED, choose, idents, keep_spelling};
use crate::hidden_names::hide;
use crate::syntax::{aliased_item, quoted, take_expr};

impl Binder<'_> {
    /// Returns the names of the result's columns, and leaves the items in the current scope.
    pub(super) fn items(&mut self, written: Vec<SelectItem>) -> Result<Names> {
        // By item, the columns that it yields.
        let mut names = Vec::new();
        let mut pending: Vec<_> = written.into_iter().rev().collect();
        let mut starred = Names::new();
        while let Some(mut item) = pending.pop() {
            let own = self.item(&mut item)?;
            let is_star =
                matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..));
            let repeats = self.naming == Naming::Hidden
                && is_star
                && own.iter().any(|name| starred.contains(name));
            match self.spelled_out(&item, &own, repeats) {
                Some(parts) => pending.extend(parts.into_iter().rev()),
                None => {
                    starred.extend(own.iter().filter(|_| is_star).cloned());
                    self.scope().items.push(item);
                    names.push(own);
                }
            }
        }
        if self.naming == Naming::Hidden {
            self.hide_names(&mut names, starred);
        }
        Ok(names.concat())
    }

    fn item(&mut self, item: &mut SelectItem) -> Result<Names> {
        match item {
            SelectItem::UnnamedExpr(expr) => {
                let mut inner = &mut *expr;
                while let Expr::Nested(nested) = inner {
                    inner = nested;
                }
                let parts = match inner {
                    Expr::Identifier(ident) => std::slice::from_mut(ident),
                    Expr::CompoundIdentifier(parts) => parts,
                    other => return self.expressions(other).map(|()| vec![UNNAMED.to_owned()]),
                };
                let Some(bound) = self.column(parts, false)? else {
                    return Ok(vec![UNNAMED.to_owned()]);
                };
                let Some(spelling) = bound.spelling else { return Ok(vec![UNNAMED.to_owned()]) };
                if let Some(replacement) = bound.replacement {
                    *expr = replacement;
                }
                if bound.is_outer || last_name(expr) != Some(&spelling) {
                    *item = aliased_item(take_expr(expr), quoted(&spelling));
                }
                Ok(vec![spelling])
            }
            SelectItem::ExprWithAlias { expr, alias } => {
                self.expressions(expr)?;
                if self.naming == Naming::LowerCase && alias.quote_style.is_none() {
                    alias.value.make_ascii_lowercase();
                }
                keep_spelling(alias);
                Ok(vec![alias.value.clone()])
            }
            SelectItem::Wildcard(options) => {
                let all = self.scope().all_columns().map(Into::into).collect();
                self.wildcard(all, options)
            }
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(name),
                options,
            ) => {
                let all = self.wildcard_qualifier(name)?;
                self.wildcard(all, options)
            }
            other => self.expressions(other).map(|()| Names::new()),
        }
    }

    fn wildcard(
        &mut self,
        mut all: Names,
        options: &mut WildcardAdditionalOptions,
    ) -> Result<Names> {
        for replacement in options.opt_replace.iter_mut().flat_map(|r| &mut r.items) {
            self.expressions(&mut replacement.expr)?;
            choose(&mut replacement.column_name, all.iter().map(String::as_str))?;
        }
        let excluded = match &mut options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => std::slice::from_mut(name),
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => &mut [][..],
        };
        let excluded = excluded.iter_mut().filter_map(|n| idents(n).next_back());
        let excepted = options.opt_except.iter_mut().flat_map(|except| {
            std::iter::once(&mut except.first_element).chain(&mut except.additional_elements)
        });
        for ident in excluded.chain(excepted) {
            if choose(ident, all.iter().map(String::as_str))?.is_none() {
                self.doubts.push(ident.clone());
            }
            all.retain(|name| *name != ident.value);
        }
        Ok(all)
    }

    /// The items that must stand for a wildcard, whose columns are `names`. With `repeats`, an earlier
    /// wildcard had some of them.
    fn spelled_out(
        &mut self,
        item: &SelectItem,
        names: &Names,
        repeats: bool,
    ) -> Option<Vec<SelectItem>> {
        let scope = self.scope();
        match item {
            SelectItem::Wildcard(options) if repeats || !scope.merged_keys.is_empty() => {
                scope.star_by_relation(names, options)
            }
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(table),
                options,
            ) if repeats && options.opt_replace.is_none() => {
                let table = table.0.iter().filter_map(|part| part.as_ident().cloned());
                let column = |name: &String| {
                    Expr::CompoundIdentifier(table.clone().chain([quoted(name)]).collect())
                };
                Some(names.iter().map(column).map(SelectItem::UnnamedExpr).collect())
            }
            _ => None,
        }
    }

    /// Hides each name that is `taken` or comes a second time. In the statement's own result, which no
    /// other query refers to, it hides them all, since one may also clash with a key of ORDER BY.
    fn hide_names(&mut self, names: &mut [Names], mut taken: Names) {
        let hides_all = self.queries == 1 && self.scopes.len() == 2 || self.scope().hides_names;
        let mut items = std::mem::take(&mut self.scope().items);
        for (item, names) in items.iter_mut().zip(names) {
            let (SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }, [name]) =
                (&mut *item, &mut names[..])
            else {
                continue;
            };
            if hides_all || name == UNNAMED || taken.contains(name) {
                *name = hide(if name == UNNAMED { "" } else { name }, self.next_number());
                *item = aliased_item(take_expr(expr), quoted(name));
            }
            taken.push(name.clone());
        }
        self.scope().items = items;
    }
}

fn last_name(expr: &Expr) -> Option<&String> {
    match expr {
        Expr::Identifier(name) => Some(&name.value),
        Expr::CompoundIdentifier(parts) => parts.last().map(|name| &name.value),
        Expr::Nested(inner) => last_name(inner),
        _ => None,
    }
}
