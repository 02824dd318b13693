//! A task's plan and its splits as bytes, for the way from the coordinator to a worker.
//!
//! datafusion-proto encodes each node, but nests them, and protobuf refuses to nest deeper than
//! about fifty nodes. So here nodes lie in a flat table and refer to each other by index, and so do
//! the lower parts of deep expressions.

mod splits;
mod windows;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{DataFusionError, Result, ScalarValue, internal_datafusion_err};
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::TaskContext;
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};
use datafusion::physical_expr::scalar_subquery::ScalarSubqueryExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr_with_converter;
use datafusion_proto::physical_plan::{
    DefaultPhysicalExtensionCodec, PhysicalExtensionCodec, PhysicalPlanDecodeContext,
    PhysicalPlanNodeExt, PhysicalProtoConverterExtension,
};
use datafusion_proto::protobuf::physical_expr_node::ExprType;
use datafusion_proto::protobuf::physical_plan_node::PhysicalPlanType;
use datafusion_proto::protobuf::{
    PhysicalExprNode, PhysicalExtensionExprNode, PhysicalExtensionNode, PhysicalPlanNode,
};
use flightx_tables::ready_to_send;
use prost::Message;

pub use self::splits::{decode_splits, encode_splits};
use crate::plan::{Expr, Fragment, Op, Plan, SplitBatch, Step};

const CODEC: &DefaultPhysicalExtensionCodec = &DefaultPhysicalExtensionCodec {};
const NESTED_EXPRESSIONS: usize = 16;

/// The root is the last node.
#[derive(Message)]
struct FlatPlan {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<Node>,
    #[prost(message, repeated, tag = "2")]
    exprs: Vec<PhysicalExprNode>,
    /// The values of scalar subqueries, each as an IPC stream.
    #[prost(bytes = "vec", repeated, tag = "3")]
    values: Vec<Vec<u8>>,
}

/// One of DataFusion's nodes, or else a step.
#[derive(Message)]
struct Node {
    #[prost(message, optional, tag = "1")]
    datafusion: Option<PhysicalPlanNode>,
    #[prost(string, tag = "2")]
    op: String,
    #[prost(message, repeated, tag = "3")]
    exprs: Vec<PhysicalExprNode>,
    #[prost(message, optional, tag = "4")]
    input: Option<PhysicalPlanNode>,
    /// IPC, which loses nothing: both ends of an exchange must derive the same page schema.
    #[prost(bytes = "vec", tag = "5")]
    schema: Vec<u8>,
    #[prost(uint32, tag = "6")]
    partitions: u32,
    #[prost(message, repeated, tag = "7")]
    windows: Vec<windows::Flags>,
}

/// The plan that all tasks of `fragment` run. The phases before it must have been resolved.
pub fn encode(fragment: &Fragment) -> Result<Vec<u8>> {
    Coder::default().encode(&fragment.output)
}

/// The plan of a task. It ends in an `Output`.
pub fn decode(bytes: &[u8], context: &TaskContext) -> Result<Step> {
    let read = FlatPlan::decode(bytes).map_err(garbled)?;
    let values = ScalarSubqueryResults::new(read.values.len());
    for (index, value) in read.values.iter().enumerate() {
        let row = StreamReader::try_new(&value[..], None)?.next().transpose()?;
        let column = row.as_ref().and_then(|row| row.columns().first());
        let value = ScalarValue::try_from_array(column.ok_or_else(|| garbled("no value"))?, 0)?;
        values.set(SubqueryIndex::new(index), value)?;
    }
    let context =
        PhysicalPlanDecodeContext::new(context, CODEC).with_scalar_subquery_results(values);
    let coder = Coder { read, ..Coder::default() };
    let root = coder.node(coder.read.nodes.len().wrapping_sub(1), &context)?;
    root.downcast_ref::<Step>().cloned().ok_or_else(|| garbled("it has no output"))
}

/// Whether the fragment survives being sent to a worker.
pub(crate) fn can_send(fragment: &Fragment, context: &TaskContext) -> bool {
    let coder = Coder { is_only_a_check: true, ..Coder::default() };
    let plan = coder.encode(&fragment.output).and_then(|bytes| decode(&bytes, context));
    // A scan's splits all have Hive values of the same types, so one stands for the rest.
    let samples = fragment.scans.iter().flat_map(|scan| scan.splits.first());
    let samples = SplitBatch { scan: 0, splits: samples.cloned().collect(), is_last: true };
    plan.is_ok() && encode_splits(&samples).and_then(|bytes| decode_splits(&bytes)).is_ok()
}

fn garbled(cause: impl std::fmt::Display) -> DataFusionError {
    internal_datafusion_err!("a task's plan is garbled: {cause}")
}

fn reference(index: usize) -> Vec<u8> {
    (index as u32).to_le_bytes().to_vec()
}

fn referred(bytes: &[u8]) -> Result<usize> {
    Ok(u32::from_le_bytes(bytes.try_into().map_err(garbled)?) as usize)
}

fn ipc(schema: &Schema, row: Option<&RecordBatch>) -> Result<Vec<u8>> {
    let mut writer = StreamWriter::try_new(Vec::new(), schema)?;
    row.map_or(Ok(()), |row| writer.write(row))?;
    Ok(writer.into_inner()?)
}

/// What DataFusion calls back for each node and expression, in either direction.
#[derive(Default)]
struct Coder {
    /// Subqueries have no values yet.
    is_only_a_check: bool,
    written: RefCell<FlatPlan>,
    depth: Cell<usize>,
    read: FlatPlan,
    /// Dynamic filters by id, so that a TopK and the scan that it prunes share theirs again.
    shared: RefCell<HashMap<u64, Expr>>,
}

impl Coder {
    fn encode(self, output: &Step) -> Result<Vec<u8>> {
        self.execution_plan_to_proto(&output.clone().plan(), CODEC)?;
        Ok(self.written.into_inner().encode_to_vec())
    }

    fn node(&self, index: usize, context: &PhysicalPlanDecodeContext<'_>) -> Result<Plan> {
        let node = self.read.nodes.get(index).ok_or_else(|| garbled("a node is missing"))?;
        if let Some(datafusion) = &node.datafusion {
            let decoded = self.default_proto_to_execution_plan(datafusion, context)?;
            return windows::restore(decoded, &node.windows);
        }
        let schema: SchemaRef = StreamReader::try_new(&node.schema[..], None)?.schema();
        let input = node.input.as_ref().map(|input| self.proto_to_execution_plan(input, context));
        let exprs =
            node.exprs.iter().map(|expr| self.proto_to_physical_expr(expr, &schema, context));
        let exprs = exprs.collect::<Result<_>>()?;
        let op = serde_json::from_str(&node.op).map_err(garbled)?;
        Ok(Step::new(op, exprs, input.transpose()?, schema, node.partitions as usize).plan())
    }

    fn encode_node(&self, plan: &Plan, codec: &dyn PhysicalExtensionCodec) -> Result<Node> {
        if let Some(step) = plan.downcast_ref::<Step>() {
            let exprs = step.exprs.iter().map(|expr| self.physical_expr_to_proto(expr, codec));
            let input = match step.op {
                // Its files travel as splits.
                Op::TableScan { .. } => Some(DataSourceExec::from_data_source(ready_to_send(
                    step.scan()?.without_files(),
                )?) as Plan),
                _ => step.input.clone(),
            };
            let input = input.map(|input| self.execution_plan_to_proto(&input, codec));
            return Ok(Node {
                op: serde_json::to_string(&step.op).map_err(garbled)?,
                exprs: exprs.collect::<Result<_>>()?,
                input: input.transpose()?,
                schema: ipc(&step.schema(), None)?,
                partitions: step.partitions() as u32,
                ..Node::default()
            });
        }
        let windows = windows::flags(plan)?;
        let datafusion =
            PhysicalPlanNode::try_from_physical_plan_with_converter(Arc::clone(plan), codec, self)?;
        Ok(Node { datafusion: Some(datafusion), windows, ..Node::default() })
    }

    /// Sends a subquery's value along, and returns its index among those that are sent.
    fn encode_value(&self, subquery: &ScalarSubqueryExpr) -> Result<u32> {
        let value = match subquery.results().get(subquery.index()) {
            Some(value) => value,
            None if self.is_only_a_check => ScalarValue::Null,
            None => return Err(internal_datafusion_err!("a subquery has not run yet")),
        };
        let row = RecordBatch::try_from_iter_with_nullable([("value", value.to_array()?, true)])?;
        let values = &mut self.written.borrow_mut().values;
        values.push(ipc(row.schema_ref(), Some(&row))?);
        Ok(values.len() as u32 - 1)
    }
}

impl PhysicalProtoConverterExtension for Coder {
    fn execution_plan_to_proto(
        &self,
        plan: &Plan,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalPlanNode> {
        let node = self.encode_node(plan, codec)?;
        let nodes = &mut self.written.borrow_mut().nodes;
        let stub = PhysicalExtensionNode { node: reference(nodes.len()), ..Default::default() };
        nodes.push(node);
        Ok(PhysicalPlanNode { physical_plan_type: Some(PhysicalPlanType::Extension(stub)) })
    }

    fn proto_to_execution_plan(
        &self,
        proto: &PhysicalPlanNode,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Plan> {
        match &proto.physical_plan_type {
            Some(PhysicalPlanType::Extension(stub)) => self.node(referred(&stub.node)?, context),
            _ => self.default_proto_to_execution_plan(proto, context),
        }
    }

    fn physical_expr_to_proto(
        &self,
        expr: &Expr,
        codec: &dyn PhysicalExtensionCodec,
    ) -> Result<PhysicalExprNode> {
        let depth = self.depth.get() + 1;
        self.depth.set(depth);
        let proto = serialize_physical_expr_with_converter(expr, codec, self);
        self.depth.set(depth - 1);
        let mut proto = proto?;
        if let Some(ExprType::ScalarSubquery(node)) = &mut proto.expr_type
            && let Some(subquery) = expr.downcast_ref::<ScalarSubqueryExpr>()
        {
            node.index = self.encode_value(subquery)?;
        }
        if !depth.is_multiple_of(NESTED_EXPRESSIONS) {
            return Ok(proto);
        }
        let exprs = &mut self.written.borrow_mut().exprs;
        let stub = PhysicalExtensionExprNode { expr: reference(exprs.len()), ..Default::default() };
        exprs.push(proto);
        Ok(PhysicalExprNode { expr_id: None, expr_type: Some(ExprType::Extension(stub)) })
    }

    fn proto_to_physical_expr(
        &self,
        proto: &PhysicalExprNode,
        schema: &Schema,
        context: &PhysicalPlanDecodeContext<'_>,
    ) -> Result<Expr> {
        let proto = match &proto.expr_type {
            Some(ExprType::Extension(stub)) => (self.read.exprs.get(referred(&stub.expr)?))
                .ok_or_else(|| garbled("an expression is missing"))?,
            _ => proto,
        };
        let expr = self.default_proto_to_physical_expr(proto, schema, context)?;
        let Some(id) = proto.expr_id else { return Ok(expr) };
        let first =
            Arc::clone(self.shared.borrow_mut().entry(id).or_insert_with(|| Arc::clone(&expr)));
        match Arc::ptr_eq(&first, &expr) {
            true => Ok(expr),
            false => first.with_new_children(expr.children().into_iter().cloned().collect()),
        }
    }
}
