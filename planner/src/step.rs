//! flightx's own plan nodes. They are one `ExecutionPlan` type, because they differ only in their
//! [`Op`] until a task gives them something to run.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use serde::{Deserialize, Serialize};

use crate::filters::FilterSpec;
use crate::fragment::Place;
use crate::task::Runner;
use crate::{Expr, Plan};

/// How an exchange spreads rows. The keys of `Hash` are the step's expressions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Routing {
    Single,
    Hash,
    Broadcast,
    RoundRobin,
}

impl fmt::Display for Routing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Single => "SINGLE",
            Self::Hash => "HASH",
            Self::Broadcast => "BROADCAST",
            Self::RoundRobin => "ROUND_ROBIN",
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Op {
    /// The root of a fragment: its drivers write to the task's output buffer.
    Output {
        routing: Routing,
        place: Place,
    },
    /// Until the plan is cut, its input is the producer's `Output`, and `fragment` means nothing.
    RemoteSource {
        fragment: usize,
        routing: Routing,
    },
    /// As `RemoteSource`, merging sorted producers. `order` is (descending, NULLs first) per key.
    RemoteMerge {
        fragment: usize,
        order: Vec<(bool, bool)>,
        fetch: Option<usize>,
    },
    LocalExchange {
        routing: Routing,
    },
    /// Hides what is known of its input, so that a sort above it really sorts.
    ForgetOrder,
    /// Builds one filter from each expression's values, as the rows pass.
    CollectKeys {
        filters: Vec<FilterSpec>,
    },
    /// Drops the rows of a scan whose expressions' values cannot match.
    RuntimeFilter {
        filters: Vec<FilterSpec>,
    },
    /// Writes its input to files, and yields one text per driver that tells what it wrote.
    TableWriter {
        spec: String,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub op: Op,
    pub exprs: Vec<Expr>,
    pub input: Option<Plan>,
    pub runner: Option<Arc<dyn Runner>>,
    properties: Arc<PlanProperties>,
}

impl Step {
    /// A step with the schema and the partitions of `input`.
    pub fn over(op: Op, exprs: Vec<Expr>, input: Plan) -> Self {
        let (schema, partitions) = (input.schema(), partitions(&input));
        Self::new(op, exprs, Some(input), schema, partitions)
    }

    pub fn new(
        op: Op,
        exprs: Vec<Expr>,
        input: Option<Plan>,
        schema: SchemaRef,
        partitions: usize,
    ) -> Self {
        let claiming = |known, partitioning| {
            let (emission, bounds) = (EmissionType::Incremental, Boundedness::Bounded);
            Arc::new(PlanProperties::new(known, partitioning, emission, bounds))
        };
        let nothing = EquivalenceProperties::new(Arc::clone(&schema));
        let unknown = Partitioning::UnknownPartitioning(partitions);
        // An exchange mixes streams, so it claims no order and no constants of its producers.
        let properties = match (&op, &input) {
            (Op::CollectKeys { .. } | Op::RuntimeFilter { .. }, Some(input)) => {
                Arc::clone(input.properties())
            }
            (Op::ForgetOrder, Some(input)) => {
                claiming(nothing, input.output_partitioning().clone())
            }
            (Op::LocalExchange { routing: Routing::Hash }, _) => {
                claiming(nothing, Partitioning::Hash(exprs.clone(), partitions))
            }
            (Op::RemoteMerge { order, .. }, _) => {
                let orderings = ordering(&exprs, order);
                claiming(EquivalenceProperties::new_with_orderings(schema, orderings), unknown)
            }
            (Op::TableWriter { .. }, _) => {
                let written = Schema::new(vec![Field::new("written", DataType::Utf8, true)]);
                claiming(EquivalenceProperties::new(Arc::new(written)), unknown)
            }
            _ => claiming(nothing, unknown),
        };
        Self { op, exprs, input, runner: None, properties }
    }

    pub fn plan(self) -> Plan {
        Arc::new(self)
    }

    pub fn input(&self) -> Result<&Plan> {
        self.input.as_ref().ok_or_else(|| internal_datafusion_err!("{:?} has no input", self.op))
    }

    pub fn partitions(&self) -> usize {
        self.properties.partitioning.partition_count()
    }

    /// The fragment that this step reads, if it is a remote source.
    pub fn source(&self) -> Option<usize> {
        match self.op {
            Op::RemoteSource { fragment, .. } | Op::RemoteMerge { fragment, .. } => Some(fragment),
            _ => None,
        }
    }
}

pub(crate) fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

pub(crate) fn ordering(exprs: &[Expr], order: &[(bool, bool)]) -> Option<LexOrdering> {
    LexOrdering::new(exprs.iter().zip(order).map(|(expr, &(descending, nulls_first))| {
        PhysicalSortExpr::new(Arc::clone(expr), SortOptions { descending, nulls_first })
    }))
}

impl DisplayAs for Step {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.op)
    }
}

impl ExecutionPlan for Step {
    fn name(&self) -> &str {
        match self.op {
            Op::Output { .. } => "Output",
            Op::RemoteSource { .. } => "RemoteSource",
            Op::RemoteMerge { .. } => "RemoteMerge",
            Op::LocalExchange { .. } => "LocalExchange",
            Op::ForgetOrder => "ForgetOrder",
            Op::CollectKeys { .. } => "CollectKeys",
            Op::RuntimeFilter { .. } => "RuntimeFilter",
            Op::TableWriter { .. } => "TableWriter",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.input.iter().collect()
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        let keeps = matches!(
            self.op,
            Op::CollectKeys { .. } | Op::RuntimeFilter { .. } | Op::TableWriter { .. }
        );
        self.input.iter().map(|_| keeps).collect()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        use datafusion::common::tree_node::TreeNodeIterator;
        self.exprs.iter().apply_until_stop(visit)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        let (op, exprs, input) = (self.op.clone(), self.exprs.clone(), children.pop());
        let partitions = match (&op, &input) {
            (Op::RemoteSource { .. } | Op::RemoteMerge { .. } | Op::LocalExchange { .. }, _)
            | (_, None) => self.partitions(),
            (_, Some(input)) => partitions(input),
        };
        Ok(Self::new(op, exprs, input, self.schema(), partitions).plan())
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        match (&self.runner, &self.op) {
            (Some(runner), _) => Arc::clone(runner).open(partition, context),
            (None, Op::ForgetOrder) => self.input()?.execute(partition, context),
            (None, op) => internal_err!("{op:?} can only run in a task"),
        }
    }
}
