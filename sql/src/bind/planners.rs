//! The two parts of name matching that need types or whole schemas, and so run inside
//! DataFusion's planner: the fields of structs, and renaming the columns of one side of a join.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion::common::{DFSchema, Result, ScalarValue, TableReference, plan_datafusion_err};
use datafusion::logical_expr::planner::{
    ExprPlanner, PlannedRelation, PlannerResult, RawFieldAccessExpr, RelationPlanner,
    RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, ExprSchemable, GetFieldAccess, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{Ident, TableAliasColumnDef, TableFactor, TableWithJoins};
use flightx_tables::names::{find, nearest, not_found};
use parking_lot::Mutex;

use crate::syntax::{table_alias, take_factor};

/// Respells the fields of structs for the planners that come after it.
#[derive(Debug)]
pub(super) struct StructFields {
    others: Vec<Arc<dyn ExprPlanner>>,
    /// The name and the message. DataFusion drops the errors of `plan_compound_identifier`.
    pub error: Mutex<Option<(String, String)>>,
}

impl StructFields {
    pub fn new(others: &[Arc<dyn ExprPlanner>]) -> Self {
        Self { others: others.to_vec(), error: Mutex::default() }
    }

    /// Respells `name` if `parent` is a struct, and returns its type. A map's keys are data.
    fn field(&self, parent: &DataType, name: &mut String) -> Result<DataType> {
        let fields = match parent {
            DataType::Struct(fields) => fields,
            DataType::Dictionary(_, values) => return self.field(values, name),
            _ => return Ok(DataType::Null),
        };
        let known = fields.iter().map(|field| field.name().as_str());
        let found = find("field", name, known.clone()).and_then(|found| {
            let found = found.and_then(|found| fields.find(found));
            found.ok_or_else(|| not_found("field", name, nearest(name, known)))
        });
        let (_, field) = found.map_err(|message| {
            let error = plan_datafusion_err!("{message}");
            self.error.lock().get_or_insert((name.clone(), message));
            error
        })?;
        name.clone_from(field.name());
        Ok(field.data_type().clone())
    }
}

impl ExprPlanner for StructFields {
    fn plan_field_access(
        &self,
        mut access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        if let GetFieldAccess::NamedStructField { name: ScalarValue::Utf8(Some(name)) } =
            &mut access.field_access
            && let Ok(parent) = access.expr.get_type(schema)
        {
            self.field(&parent, name)?;
        }
        Ok(PlannerResult::Original(access))
    }

    fn plan_compound_identifier(
        &self,
        field: &Field,
        qualifier: Option<&TableReference>,
        nested_names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let mut names = nested_names.to_vec();
        let mut parent = field.data_type().clone();
        for name in &mut names {
            parent = self.field(&parent, name)?;
        }
        let others = self.others.iter();
        let planned = others
            .map(|other| other.plan_compound_identifier(field, qualifier, &names))
            .find(|planned| matches!(planned, Ok(PlannerResult::Planned(_))));
        planned.unwrap_or(Ok(PlannerResult::Original(Vec::new())))
    }
}

/// The alias that marks a relation for [`Renamer`]. No parsed alias has this quote.
const MARK: char = '\0';

/// Wraps `factor` so that its columns are planned under new names, given as (old, new).
///
/// USING, NATURAL and BY NAME need both sides spelled alike. SQL itself can only rename by
/// position, and the binder does not know positions.
pub(super) fn rename(factor: &mut TableFactor, renames: &[(String, String)]) {
    let names = renames.iter().flat_map(|(old, new)| [old, new]);
    let mut alias = table_alias(Ident::new("renamed"));
    alias.name.quote_style = Some(MARK);
    alias.columns = names.map(TableAliasColumnDef::from_name).collect();
    let relation = take_factor(factor);
    let joins = Vec::new();
    *factor = TableFactor::NestedJoin {
        table_with_joins: Box::new(TableWithJoins { relation, joins }),
        alias: Some(alias),
    };
}

/// Plans what [`rename`] wrapped.
#[derive(Debug)]
pub(super) struct Renamer;

impl RelationPlanner for Renamer {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (input, names) = match relation {
            TableFactor::NestedJoin { table_with_joins, alias: Some(alias) }
                if alias.name.quote_style == Some(MARK) =>
            {
                (context.plan(table_with_joins.relation)?, alias.columns)
            }
            other => return Ok(RelationPlanning::Original(Box::new(other))),
        };
        let pairs = names.as_chunks().0.iter();
        let renames: HashMap<_, _> =
            pairs.map(|[old, new]| (&old.name.value, &new.name.value)).collect();
        let columns = input.schema().columns().into_iter();
        let columns = columns.map(|column| match renames.get(&column.name) {
            Some(new) => Expr::Column(column.clone()).alias_qualified(column.relation, *new),
            None => Expr::Column(column),
        });
        let plan = LogicalPlanBuilder::from(input).project(columns)?.build()?;
        let planned = PlannedRelation::new(plan, None);
        Ok(RelationPlanning::Planned(Box::new(planned)))
    }
}
