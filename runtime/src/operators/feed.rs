//! An input for one of DataFusion's operators, whose rows flightx supplies when the operator starts.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::EquivalenceProperties;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
};
use flightx_planner::plan::{Expr, Plan, partitions};
use futures::stream::BoxStream;
use parking_lot::Mutex;

pub(crate) type Rows = BoxStream<'static, Result<RecordBatch>>;

pub(crate) struct Feed {
    properties: Arc<PlanProperties>,
    /// By partition, until it is executed.
    rows: Mutex<Vec<Option<Rows>>>,
}

impl Feed {
    /// Stands in for `input`, with all that is known of that. Each partition needs a [`Self::put`].
    pub fn like(input: &Plan) -> Arc<Self> {
        let rows = Mutex::new((0..partitions(input)).map(|_| None).collect());
        Arc::new(Self { properties: Arc::clone(input.properties()), rows })
    }

    /// One partition, of which nothing is known.
    pub fn of(schema: &SchemaRef, rows: Rows) -> Plan {
        let nothing = EquivalenceProperties::new(Arc::clone(schema));
        let one = Partitioning::UnknownPartitioning(1);
        let properties =
            PlanProperties::new(nothing, one, EmissionType::Incremental, Boundedness::Bounded);
        Arc::new(Self { properties: Arc::new(properties), rows: Mutex::new(vec![Some(rows)]) })
    }

    pub fn put(&self, partition: usize, rows: Rows) {
        self.rows.lock()[partition] = Some(rows);
    }
}

impl fmt::Debug for Feed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl DisplayAs for Feed {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for Feed {
    fn name(&self) -> &str {
        "Feed"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.rows.lock().get_mut(partition).and_then(Option::take);
        let rows =
            rows.ok_or_else(|| internal_datafusion_err!("an operator's input was not fed"))?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
