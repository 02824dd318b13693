//! flightx's own operators: the ends of exchanges, runtime filters, scans of splits, and COPY's writer.
//!
//! They are one `ExecutionPlan` type, [`Step`], because they differ only in their [`Op`] until a task
//! gives each a [`Runner`]. The runners are in `flightx-runtime`.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result, internal_datafusion_err, internal_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, Partitioning,
    PlanProperties,
};
use flightx_exchange::internal::Routing;
use flightx_tables::copy::{WriteSpec, WrittenFile};
use serde::{Deserialize, Serialize};

use super::homes::Homes;
use super::place::Place;
use super::scan::Scan;
use super::stats::OperatorStats;
use super::{Expr, Plan};

/// One runtime filter, as both its builder and the scans that use it know it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FilterSpec {
    pub id: usize,
    /// For integer keys that lie close together: a bitmap of this many bits tells them all apart.
    pub exact_bits: Option<u64>,
    /// The estimated distinct values of the key, before any filter.
    pub key_values: u64,
}

impl FilterSpec {
    pub const MAX_BITS: u64 = 1 << 27;
    /// With more keys, the largest filter would let most rows through.
    pub const MAX_KEYS: usize = Self::MAX_BITS as usize / 8;

    /// Whether every value of the type is an `i64`, so that such keys have bounds.
    pub fn is_whole_number(data_type: &DataType) -> bool {
        (data_type.is_integer() && *data_type != DataType::UInt64) || *data_type == DataType::Date32
    }
}

/// What a step does inside a task. The runtime has one for each [`Op`].
pub trait Runner: fmt::Debug + Send + Sync {
    /// Called once every task of the phase exists.
    fn start(&self) -> Result<()> {
        Ok(())
    }

    /// The rows of one driver.
    fn open(
        self: Arc<Self>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream>;

    /// No driver will read from the step any more, whether or not one has opened it.
    fn close(&self) {}

    fn stats(&self) -> OperatorStats;
}

/// What a step is. The keys of a hash, a merge or a filter are the step's expressions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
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
    /// Reads the splits that its task is handed. Its input is DataFusion's scan, which says how to
    /// read a file and never runs itself. `id` is unique within the query.
    TableScan {
        id: usize,
    },
    /// Leaves its input on its node, as the rows of a shared subplan. It yields nothing.
    KeepRows {
        id: usize,
    },
    /// Reads what the task of the same number has kept, in an earlier phase.
    KeptRows {
        id: usize,
    },
    /// Adds a last column that gives the rows to `partitions` in turn. Over all tasks, the counts differ
    /// by at most one.
    Deal {
        partitions: usize,
    },
    /// Takes its input's first column apart, into the columns at these places of its own, which ascend.
    Unpack {
        places: Vec<usize>,
    },
    /// Writes its input to the buffer of its node's home, for outside readers. It yields nothing.
    Serve {
        homes: Homes,
    },
    /// Reads these columns of the partitions that its node is the home of.
    ExchangeScan {
        homes: Homes,
        columns: Vec<usize>,
        /// Whether the rows are gone once they have been read.
        consumes: bool,
    },
    /// Writes its input to files, and yields a row for each file.
    TableWriter {
        spec: Box<WriteSpec>,
    },
}

/// One of flightx's own operators.
#[derive(Clone, Debug)]
pub struct Step {
    pub op: Op,
    pub exprs: Vec<Expr>,
    pub input: Option<Plan>,
    pub runner: Option<Arc<dyn Runner>>,
    properties: Arc<PlanProperties>,
}

impl Step {
    /// A step with the schema and the partitions of `input`.
    pub fn over(op: Op, exprs: Vec<Expr>, input: Plan) -> Self {
        let schema = input.schema();
        let partitions = partitions(&input);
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
            let emission = EmissionType::Incremental;
            Arc::new(PlanProperties::new(known, partitioning, emission, Boundedness::Bounded))
        };
        let nothing = EquivalenceProperties::new(Arc::clone(&schema));
        let unknown = Partitioning::UnknownPartitioning(partitions);
        // An exchange mixes streams, so it claims no order and no constants of its producers.
        let properties = match (&op, &input) {
            (
                Op::CollectKeys { .. } | Op::RuntimeFilter { .. } | Op::TableScan { .. },
                Some(input),
            ) => Arc::clone(input.properties()),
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
                let written =
                    Schema::new(vec![Field::new("written", WrittenFile::data_type(), true)]);
                claiming(EquivalenceProperties::new(Arc::new(written)), unknown)
            }
            (Op::Deal { .. }, Some(input)) => {
                let mut fields = input.schema().fields().to_vec();
                fields.push(Arc::new(Field::new("$partition", DataType::UInt16, true)));
                claiming(EquivalenceProperties::new(Arc::new(Schema::new(fields))), unknown)
            }
            (Op::KeepRows { .. } | Op::Serve { .. }, _) => {
                let none = Schema::new(vec![Field::new("nothing", DataType::Boolean, true)]);
                claiming(EquivalenceProperties::new(Arc::new(none)), unknown)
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

    /// The input of a `TableScan`.
    pub fn scan(&self) -> Result<Scan<'_>> {
        Scan::of(&**self.input()?).ok_or_else(|| internal_datafusion_err!("a scan has no files"))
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

/// `schema`, with NULL allowed in every column. DataFusion's batches do not always keep to what its
/// plan says.
pub fn nullable(schema: &Schema) -> SchemaRef {
    let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
    Arc::new(Schema::new(fields.collect::<Vec<_>>()))
}

/// The schema of an exchange's pages. Keys that are not columns already travel behind the others.
pub fn page_schema(rows: &Schema, keys: &[Expr]) -> Result<SchemaRef> {
    let mut fields = rows.fields().to_vec();
    for key in keys.iter().filter(|key| !key.is::<Column>()) {
        fields.push(Arc::new(Field::new("$key", key.data_type(rows)?, true)));
    }
    Ok(nullable(&Schema::new(fields)))
}

pub fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

pub fn ordering(exprs: &[Expr], order: &[(bool, bool)]) -> Option<LexOrdering> {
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
            Op::TableScan { .. } => "TableScan",
            Op::KeepRows { .. } => "KeepRows",
            Op::KeptRows { .. } => "KeptRows",
            Op::Deal { .. } => "Deal",
            Op::Unpack { .. } => "Unpack",
            Op::Serve { .. } => "Serve",
            Op::ExchangeScan { .. } => "ExchangeScan",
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
        let input = children.pop();
        let partitions = match (&self.op, &input) {
            (Op::RemoteSource { .. } | Op::RemoteMerge { .. } | Op::LocalExchange { .. }, _)
            | (_, None) => self.partitions(),
            (_, Some(input)) => partitions(input),
        };
        Ok(Self::new(self.op.clone(), self.exprs.clone(), input, self.schema(), partitions).plan())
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

/// The columns, or the fields, that [`Op::Unpack`] makes of `input` and what it has `unpacked`, if anything.
pub fn with_unpacked<T: Clone>(input: &[T], unpacked: Vec<(usize, T)>) -> Vec<T> {
    let mut all = input[usize::from(!unpacked.is_empty())..].to_vec();
    unpacked.into_iter().for_each(|(place, column)| all.insert(place, column));
    all
}
