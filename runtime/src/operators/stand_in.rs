//! Runs one of DataFusion's operators in flightx's own way. To all that look at the plan, it is still that
//! operator.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use flightx_planner::plan::{Expr, Plan};

use super::feed::Rows;

pub(crate) trait OwnWay: fmt::Debug + Send + Sync + 'static {
    /// The rows of one driver.
    fn open(self: Arc<Self>, partition: usize, context: Arc<TaskContext>) -> Result<Rows>;

    fn metrics(&self) -> Option<MetricsSet>;
}

pub(crate) fn stand_in(operator: Plan, way: impl OwnWay) -> Plan {
    Arc::new(StandIn { operator, way: Arc::new(way) })
}

#[derive(Debug)]
struct StandIn {
    operator: Plan,
    way: Arc<dyn OwnWay>,
}

impl DisplayAs for StandIn {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.operator.fmt_as(format, f)
    }
}

impl ExecutionPlan for StandIn {
    fn name(&self) -> &str {
        self.operator.name()
    }

    fn downcast_delegate(&self) -> Option<&dyn ExecutionPlan> {
        Some(&*self.operator)
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.operator.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.operator.children()
    }

    fn fetch(&self) -> Option<usize> {
        self.operator.fetch()
    }

    fn metrics(&self) -> Option<MetricsSet> {
        self.way.metrics()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.operator.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        internal_err!("a running plan cannot be rewritten")
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let rows = Arc::clone(&self.way).open(partition, context)?;
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), rows)))
    }
}
