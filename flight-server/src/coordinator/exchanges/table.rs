//! `exchange('name')`: a named exchange as a table, of which a query is one more reader.
//!
//! The scan is only a step that names the homes. The planner puts a task on each.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::{Expr, TableType};
use flightx_planner::plan::{Homes, Op, Plan, Step};
use flightx_sql::{Partitioning, unique_names};

use super::Exchanges;

pub(in crate::coordinator) struct ExchangeFunction(pub Arc<Exchanges>);

#[derive(Debug)]
pub(in crate::coordinator) struct ExchangeTable {
    homes: Homes,
    schema: SchemaRef,
    consumes: bool,
    /// Whether the query above it should run on the workers.
    spreads: bool,
}

impl fmt::Debug for ExchangeFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("exchange")
    }
}

impl TableFunctionImpl for ExchangeFunction {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let name = match args.exprs() {
            [Expr::Literal(name, _)] => name.try_as_str().flatten(),
            _ => None,
        };
        let Some(name) = name else {
            return plan_err!("exchange takes one name, as in exchange('orders')");
        };
        let named = self.0.get(name).map_err(|error| plan_datafusion_err!("{error}"))?;
        named
            .check()
            .map_err(|error| plan_datafusion_err!("the exchange '{name}' has failed: {error}"))?;
        let Some(schema) = named.schema() else {
            return plan_err!(
                "the exchange '{name}' has no columns before its first upload; declare them, as in \
                 CREATE EXCHANGE name (id BIGINT, ...)"
            );
        };
        let mut homes = named.homes.placement.planned(&named.spec.name, named.spec.partitions);
        let is_broadcast = named.spec.partitioning == Partitioning::Broadcast;
        if let Some(place) = named.homes.freshest_worker().filter(|_| is_broadcast) {
            homes.partitions = 1;
            homes.workers = vec![homes.workers.swap_remove(place)];
        } else if let Some(loss) = named.homes.loss() {
            return plan_err!("the exchange '{name}' cannot be read whole: {loss}");
        }
        let table = ExchangeTable::new(homes, &schema);
        Ok(Arc::new(ExchangeTable { consumes: !named.spec.retain, spreads: true, ..table }))
    }
}

impl ExchangeTable {
    /// One that is used up, by a query that stays on the coordinator.
    pub fn new(homes: Homes, schema: &Schema) -> Self {
        let fields = schema.fields().iter().zip(unique_names(schema));
        let fields = fields.map(|(field, name)| field.as_ref().clone().with_name(name));
        let schema =
            Schema::new_with_metadata(fields.collect::<Vec<_>>(), schema.metadata().clone());
        Self { homes, schema: Arc::new(schema), consumes: true, spreads: false }
    }
}

#[async_trait]
impl TableProvider for ExchangeTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// A rewrite that needs the rows of a temporary table twice keeps them.
    fn table_type(&self) -> TableType {
        if self.consumes { TableType::Temporary } else { TableType::Base }
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let columns =
            projection.map_or_else(|| (0..self.schema.fields().len()).collect(), <[usize]>::to_vec);
        let schema = Arc::new(self.schema.project(&columns)?);
        let partitions = if self.spreads { session.config().target_partitions() } else { 1 };
        let op = Op::ExchangeScan { homes: self.homes.clone(), columns, consumes: self.consumes };
        Ok(Step::new(op, Vec::new(), None, schema, partitions).plan())
    }
}
