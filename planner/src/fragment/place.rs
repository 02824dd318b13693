//! Puts exchanges into DataFusion's physical plan, and works out where each piece may run.
//!
//! A piece gets several tasks only if every node in it is known to be safe that way. Two more rules
//! keep answers right and buffers from deadlocking:
//!
//! - An exchange keeps no order. Wherever a node above relies on one, it is restored by a sort.
//! - A merge reads its inputs unevenly, so it can deadlock a bounded exchange that fans out below it.
//!   Every path from such an exchange up to a merge passes a full sort or a join's build side.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};
use datafusion::physical_expr::expressions::UnKnownColumn;
use datafusion::physical_expr::{Distribution, LexOrdering, OrderingRequirements};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{
    AsOfJoinExec, CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode, SortMergeJoinExec,
};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::materialized_cte::MaterializedCteExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::scalar_subquery::ScalarSubqueryExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning};
use flightx_exchange::MAX_LANES;

use super::earlier::{EarlierPhase, SharedSubplans, read_by};
use super::piece::{Piece, Release};
use super::target::{Spread, Target, on_coordinator};
use crate::plan::{
    Expr, Homes, Op, Place, Plan, Routing, Scan, Settings, Step, follows_probe, is_understood,
    partitions,
};

/// Under task retry, a scan gets a task for this many times `min_split_size`, so that little is lost with one.
const SPLIT_SIZES_PER_SPOOLED_TASK: u64 = 16;
/// The most tasks of a fragment for each worker. Every pair of a producer and a consumer costs a page.
const SPOOLED_SCANS_PER_WORKER: usize = 32;
const SPOOLED_HASHES_PER_WORKER: usize = 4;

/// For a join that collects one input whole: which one, and whether it can be broadcast.
fn collected_input(node: &Plan) -> Option<(usize, bool)> {
    if let Some(join) = node.downcast_ref::<HashJoinExec>() {
        let collects = *join.partition_mode() != PartitionMode::Partitioned;
        collects.then(|| (0, follows_probe(*join.join_type())))
    } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
        Some((0, follows_probe(*join.join_type())))
    } else if node.is::<CrossJoinExec>() {
        Some((0, true))
    } else {
        node.is::<AsOfJoinExec>().then_some((1, true))
    }
}

/// Whether the order of `node`'s input matters, given whether that of its output does.
fn order_matters(node: &Plan, input: usize, above: bool) -> bool {
    let limits = node.fetch().is_some() || node.is::<GlobalLimitExec>();
    node.required_input_ordering()[input].is_some()
        || (node.maintains_input_order()[input] && (above || limits))
}

fn goes_row_by_row(node: &Plan) -> bool {
    let is_narrow =
        node.is::<ProjectionExec>() || node.is::<FilterExec>() || node.is::<CooperativeExec>();
    is_narrow && node.fetch().is_none()
}

/// For a node whose rows go to an exchange next. That joins small batches itself, and passes others with no copy.
fn without_joining_batches(node: &Plan) -> Result<Plan> {
    Ok(match node.downcast_ref::<FilterExec>() {
        // A filter yields any batch of over half this size as it is.
        Some(filter) => Arc::new(filter.with_batch_size(1)?),
        None => Arc::clone(node),
    })
}

/// Below an operator that flightx does not understand, its own steps cannot run.
fn refuse_exchange_scans(node: &Plan) -> Result<()> {
    if node.exists(|below| Ok(below.is::<Step>()))? {
        return plan_err!(
            "a recursive query cannot read exchange(); make a table of its rows first"
        );
    }
    Ok(())
}

/// A scalar subquery that has no phase yet.
struct Subquery {
    plan: Plan,
    value: (ScalarSubqueryResults, SubqueryIndex),
}

/// Walks DataFusion's plan from the top, and builds each node anew over its placed inputs.
pub(super) struct Placer<'a> {
    settings: &'a Settings,
    drivers: usize,
    /// Or named exchanges. Either is work for the workers.
    reads_files: bool,
    /// Whether fragments that must run on certain nodes are kept free of the query's own operators,
    /// because one of those cannot be sent.
    is_cautious: bool,
    /// Whether the plan is for task retry.
    pub is_spooled: bool,
    scans: usize,
    shared: SharedSubplans,
    /// The shared subplans that have been placed. A step names one by its place here.
    kept: Vec<u64>,
    /// Those that are being placed, outermost first.
    keeping: Vec<u64>,
    waiting_subqueries: Vec<Subquery>,
    /// In the order they must run.
    pub earlier_phases: Vec<EarlierPhase>,
}

impl<'a> Placer<'a> {
    pub fn new(
        settings: &'a Settings,
        drivers: usize,
        reads_files: bool,
        is_cautious: bool,
        shared: SharedSubplans,
    ) -> Self {
        Self {
            settings,
            drivers,
            reads_files,
            is_cautious,
            is_spooled: false,
            scans: 0,
            shared,
            kept: Vec::new(),
            keeping: Vec::new(),
            waiting_subqueries: Vec::new(),
            earlier_phases: Vec::new(),
        }
    }

    /// The output of the root of the fragments that take `plan`'s rows to `target`.
    pub fn root(&mut self, plan: &Plan, target: &Target) -> Result<Step> {
        let goes_by_number = matches!(target, Target::Homes(it) if it.spread == Spread::ByNumber);
        let is_sent_next = goes_by_number && !self.is_spooled && !self.is_cautious;
        let piece = self.place_or_hold(plan, true, is_sent_next)?;
        match target {
            Target::Homes(serving) if self.is_spooled => serving.spooled(piece, self.drivers),
            _ => target.root(piece, self.drivers, self.settings.workers.0, self.is_cautious),
        }
    }

    /// With `ordered`, the piece keeps the order that `node` has in DataFusion's plan.
    fn place(&mut self, node: &Plan, ordered: bool) -> Result<Piece> {
        self.place_or_hold(node, ordered, false).map(Piece::released)
    }

    /// As `place`, but rows that certain nodes hold stay there while they are only filtered and projected.
    /// With `is_sent_next`, an exchange will take them from wherever they are.
    fn place_or_hold(&mut self, node: &Plan, ordered: bool, is_sent_next: bool) -> Result<Piece> {
        if let Some(scan) = Scan::of(&**node) {
            return Ok(self.scan(node, &scan));
        }
        if let Some(id) = read_by(node)
            && let Some(body) = self.shared.body(id)
        {
            return self.kept_rows(node, id, &body);
        }
        if let Some(step @ Step { op: Op::ExchangeScan { homes, .. }, .. }) = node.downcast_ref() {
            return Ok(self.exchange_scan(node, step, homes));
        }
        if !is_understood(node) {
            refuse_exchange_scans(node)?;
            return Ok(self.opaque(node, ordered));
        }
        if let Some(exec) = node.downcast_ref::<ScalarSubqueryExec>() {
            for link in exec.subqueries().iter().rev() {
                let value = (exec.results().clone(), link.index);
                self.waiting_subqueries.push(Subquery { plan: Arc::clone(&link.plan), value });
            }
            let is_own = |it: &Subquery| {
                exec.subqueries().iter().any(|link| Arc::ptr_eq(&link.plan, &it.plan))
            };
            while let Some(next) = self.waiting_subqueries.iter().rposition(is_own) {
                self.subquery(next)?;
            }
            self.place_or_hold(exec.input(), ordered, is_sent_next)
        } else if node.is::<MaterializedCteExec>() {
            self.place_or_hold(node.children()[1], ordered, is_sent_next)
        } else if goes_row_by_row(node) {
            let ordered = order_matters(node, 0, ordered);
            let input = self.place_or_hold(node.children()[0], ordered, is_sent_next)?;
            let held = input.held;
            let node = if input.is_held() { &without_joining_batches(node)? } else { node };
            Ok(Piece { held, ..assemble(node, vec![input])? })
        } else if is_sent_next && self.is_union_with_kept_rows(node) {
            self.union_at_first_branch(node)
        } else if let Some(repartition) = node.downcast_ref::<RepartitionExec>() {
            self.repartition(node, repartition, ordered)
        } else if let Some(coalesce) = node.downcast_ref::<CoalescePartitionsExec>() {
            let input = self.place(coalesce.input(), order_matters(node, 0, ordered))?;
            Ok(input.gathered_up_to(node.fetch()))
        } else if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>() {
            self.place(merge.input(), true)?.merged(merge.expr(), merge.fetch())
        } else if let Some((collected, broadcastable)) = collected_input(node) {
            self.collecting_join(node, collected, broadcastable, ordered)
        } else {
            self.operator(node, ordered)
        }
    }

    fn is_union_with_kept_rows(&self, node: &Plan) -> bool {
        node.is::<UnionExec>()
            && node.output_ordering().is_none()
            && node.children().first().is_some_and(|first| self.only_narrows_kept_rows(first))
    }

    fn only_narrows_kept_rows(&self, node: &Plan) -> bool {
        let bottom =
            std::iter::successors(Some(node), |it| goes_row_by_row(it).then(|| it.children()[0]))
                .last();
        bottom.and_then(read_by).is_some_and(|id| self.shared.body(id).is_some())
    }

    /// The kept rows stay where they are, and the other branches come to them.
    fn union_at_first_branch(&mut self, node: &Plan) -> Result<Piece> {
        let mut branches = vec![self.place_or_hold(node.children()[0], false, false)?];
        for other in &node.children()[1..] {
            branches.push(self.place(other, false)?.sent(Routing::RoundRobin, Vec::new(), 1));
        }
        let held = branches[0].held;
        Ok(Piece { held, ..assemble(node, branches)? })
    }

    /// Makes a phase of one of the waiting subqueries.
    fn subquery(&mut self, place: usize) -> Result<()> {
        let Subquery { plan, value } = self.waiting_subqueries.remove(place);
        let root = self.root(&plan, &Target::Coordinator)?;
        self.earlier_phases.push(EarlierPhase { root, value: Some(value) });
        Ok(())
    }

    /// The rows are read by a fragment that does nothing else, so that it can have their keeper's tasks.
    fn kept_rows(&mut self, node: &Plan, subplan: u64, body: &Plan) -> Result<Piece> {
        if !self.kept.contains(&subplan) {
            self.keep_rows(subplan, body)?;
        }
        let id = self.kept.iter().position(|it| *it == subplan).unwrap_or_default();
        let rows = Step::new(Op::KeptRows { id }, Vec::new(), None, node.schema(), self.drivers);
        Ok(self.held(rows, node))
    }

    /// Each home reads its own partitions.
    fn exchange_scan(&self, node: &Plan, step: &Step, homes: &Homes) -> Piece {
        if homes.workers.is_empty() && partitions(node) == 1 {
            return Piece::new(Arc::clone(node), Place::Coordinator);
        }
        self.held(Step::new(step.op.clone(), Vec::new(), None, node.schema(), 1), node)
    }

    /// `rows` stands for `node`. The cut decides where it runs.
    fn held(&self, rows: Step, node: &Plan) -> Piece {
        // DataFusion may have built a limit on there being one partition.
        let (routing, drivers, place) = match partitions(node) {
            drivers if !self.reads_files => (Routing::Single, drivers, Place::Coordinator),
            1 => (Routing::Single, 1, Place::One),
            _ => (Routing::RoundRobin, self.drivers, Place::Spread(self.settings.workers.0)),
        };
        let held = Some(Release { routing, drivers, place });
        let piece = Piece { held, ..Piece::new(rows.plan(), Place::One) };
        if self.is_cautious { piece.released() } else { piece }
    }

    /// Whether held rows that are to be hashed, or kept again, need not be dealt out to the workers first.
    fn may_work_in_place(&self, rows: &Piece) -> bool {
        !self.is_spooled && rows.held.is_some_and(|it| matches!(it.place, Place::Spread(_)))
    }

    fn keep_rows(&mut self, subplan: u64, body: &Plan) -> Result<()> {
        self.keeping.push(subplan);
        // Any subquery whose value it may use is among those that do not need it.
        while let Some(next) = self.independent_subquery()? {
            self.subquery(next)?;
        }
        let rows = self.place_or_hold(body, false, false)?;
        let keep = Op::KeepRows { id: self.kept.len() };
        let piece = match self.may_work_in_place(&rows) && self.only_narrows_kept_rows(body) {
            true => rows.then(keep).sent(Routing::Single, Vec::new(), 1),
            false => rows.released().then(keep),
        };
        self.keeping.pop();
        self.kept.push(subplan);
        self.earlier_phases.push(EarlierPhase { root: on_coordinator(piece), value: None });
        Ok(())
    }

    fn independent_subquery(&self) -> Result<Option<usize>> {
        for (place, subquery) in self.waiting_subqueries.iter().enumerate().rev() {
            let needed = self.shared.needed_by(&subquery.plan)?;
            if !self.keeping.iter().any(|subplan| needed.contains(subplan)) {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    fn scan(&mut self, node: &Plan, scan: &Scan) -> Piece {
        let workers = self.settings.workers.0;
        let tasks = match self.settings.min_split_size.0 as u64 {
            0 => workers,
            bytes => {
                let tasks = scan.bytes().div_ceil(bytes);
                let small_tasks =
                    if self.is_spooled { tasks.div_ceil(SPLIT_SIZES_PER_SPOOLED_TASK) } else { 0 };
                let small_tasks =
                    (small_tasks as usize).min(SPOOLED_SCANS_PER_WORKER * workers).min(MAX_LANES);
                (tasks as usize).clamp(1, workers).max(small_tasks)
            }
        };
        // DataFusion may have built a limit on there being one partition.
        let (template, place) = match partitions(node) {
            1 => (Arc::clone(node), Place::One),
            _ => (scan.with_partitions(self.drivers), Place::Spread(tasks)),
        };
        let step = Step::over(Op::TableScan { id: self.scans }, Vec::new(), template);
        self.scans += 1;
        Piece { scans: true, ..Piece::new(step.plan(), place) }
    }

    fn opaque(&self, node: &Plan, ordered: bool) -> Piece {
        let piece = Piece::new(Arc::clone(node), Place::Coordinator);
        match hash_keys(node) {
            // DataFusion's hash puts a key elsewhere than ours, and a join above may meet both.
            Some(keys) => {
                piece.fanned_out(Routing::Hash, keys, self.drivers).in_order_of(node, ordered)
            }
            None => piece,
        }
    }

    fn repartition(&mut self, node: &Plan, exec: &RepartitionExec, ordered: bool) -> Result<Piece> {
        let Partitioning::Hash(keys, _) = exec.partitioning() else {
            // A round robin only adds parallelism, which is not worth a sort.
            let input = self.place(exec.input(), ordered)?;
            let keeps_order = ordered && node.output_ordering().is_some();
            let widen = partitions(&input.plan) < self.drivers && !keeps_order;
            return Ok(if widen {
                input.fanned_out(Routing::RoundRobin, Vec::new(), self.drivers)
            } else {
                input
            });
        };
        let input = self.place_or_hold(exec.input(), false, false)?;
        let place = input.held.map_or(input.place, |release| release.place);
        let input = if self.may_work_in_place(&input) { input } else { input.released() };
        let piece = match place {
            Place::Spread(tasks) => {
                let most = (SPOOLED_HASHES_PER_WORKER * self.settings.workers.0).min(MAX_LANES);
                let tasks = if self.is_spooled { tasks.min(most) } else { tasks };
                input.sent(Routing::Hash, keys.clone(), self.drivers).at(Place::Spread(tasks))
            }
            // A query over no files at all needs no workers.
            Place::Coordinator if !self.reads_files => input,
            // Sent even from one task, so that it does not confine a join above to that task.
            Place::One | Place::Coordinator => {
                input.sent(Routing::Hash, keys.clone(), self.drivers).at(Place::Spread(1))
            }
        };
        Ok(piece.fanned_out(Routing::Hash, keys.clone(), self.drivers).in_order_of(node, ordered))
    }

    fn collecting_join(
        &mut self,
        node: &Plan,
        collected: usize,
        broadcastable: bool,
        ordered: bool,
    ) -> Result<Piece> {
        let build = node.children()[collected];
        let probe = node.children()[1 - collected];
        let probe_ordered = order_matters(node, 1 - collected, ordered);
        let build_ordered = order_matters(node, collected, ordered);
        let mut probe_piece = self.place(probe, probe_ordered)?;
        let spread = matches!(probe_piece.place, Place::Spread(_));
        let build_piece = if spread && broadcastable {
            // Producers can broadcast their own shares: there is no need to gather them first.
            let coalesce = build.downcast_ref::<CoalescePartitionsExec>();
            let shares = coalesce.filter(|_| build.fetch().is_none()).map_or(build, |c| c.input());
            self.place(shares, build_ordered)?
                .sent(Routing::Broadcast, Vec::new(), 1)
                .at(Place::Spread(1))
        } else {
            if spread {
                probe_piece = self.confined(probe_piece, probe, probe_ordered);
            }
            self.place(build, build_ordered)?.gathered()
        };
        let mut inputs = vec![probe_piece];
        inputs.insert(collected, Piece { fans_out_below: false, ..build_piece });
        assemble(node, inputs)
    }

    /// Brings the rows of a spread piece into one task, partitioned and ordered as `like` has them.
    fn confined(&self, piece: Piece, like: &Plan, ordered: bool) -> Piece {
        let piece = piece.sent(Routing::Single, Vec::new(), self.drivers);
        match hash_keys(like) {
            Some(keys) => piece.fanned_out(Routing::Hash, keys, self.drivers),
            None => piece,
        }
        .in_order_of(like, ordered)
    }

    /// Any node that treats each partition on its own, or else asks for a single one.
    fn operator(&mut self, node: &Plan, ordered: bool) -> Result<Piece> {
        let required = node.input_distribution_requirements();
        let mut inputs = Vec::new();
        for (index, child) in node.children().into_iter().enumerate() {
            let input = self.place(child, order_matters(node, index, ordered))?;
            let single =
                matches!(required.child_distribution(index), Some(Distribution::SinglePartition));
            inputs.push(if single { input.gathered() } else { input });
        }
        let spread = |input: &Piece| matches!(input.place, Place::Spread(_));
        if node.is::<UnionExec>() && inputs.iter().any(spread) {
            // A branch that cannot be split would yield its rows once in every task.
            let branches = inputs.into_iter().zip(node.children()).enumerate();
            inputs = branches
                .map(|(index, (input, child))| match spread(&input) {
                    true => input,
                    false => (input.sent(Routing::RoundRobin, Vec::new(), 1).at(Place::Spread(1)))
                        .in_order_of(child, order_matters(node, index, ordered)),
                })
                .collect();
        }
        if node.is::<SortMergeJoinExec>() {
            let sides = inputs.into_iter().zip(node.required_input_ordering());
            let sides = sides.map(|(side, required)| match required {
                Some(required) if side.fans_out_below => side.fully_sorted(first(required), None),
                _ => side,
            });
            inputs = sides.collect();
        } else if node.is::<HashJoinExec>() {
            inputs[0].fans_out_below = false;
        }
        let mut piece = assemble(node, inputs)?;
        if let Some(sort) = piece.plan.downcast_ref::<SortExec>() {
            // A sort whose input is known to be sorted passes it straight through.
            let known = sort.input().equivalence_properties();
            piece.fans_out_below &= known.ordering_satisfy(sort.expr().clone())?;
        }
        Ok(piece)
    }
}

/// The keys by which `node`'s rows are partitioned. If a projection has dropped one of them, nothing
/// above can rely on the others.
fn hash_keys(node: &Plan) -> Option<Vec<Expr>> {
    let Partitioning::Hash(keys, _) = node.output_partitioning() else { return None };
    let is_gone = |key: &Expr| key.exists(|part| Ok(part.is::<UnKnownColumn>())).unwrap_or(true);
    (!keys.iter().any(is_gone)).then(|| keys.clone())
}

fn first(required: OrderingRequirements) -> LexOrdering {
    required.into_single().into()
}

/// Puts `node` over its placed inputs.
fn assemble(node: &Plan, inputs: Vec<Piece>) -> Result<Piece> {
    let mut piece = Piece::new(Arc::clone(node), Place::Spread(1));
    let mut children = Vec::new();
    let originals = node.children().into_iter().zip(node.required_input_ordering());
    for (mut input, (original, required)) in inputs.into_iter().zip(originals) {
        // DataFusion may have met the order through constants or equal columns, which an exchange
        // does not pass on.
        if let Some(required) = required {
            let meets = |plan: &Plan| {
                plan.equivalence_properties().ordering_satisfy_requirement(required.first().clone())
            };
            if !meets(&input.plan)? && meets(original)? {
                input = input.fully_sorted(first(required), None);
            }
        }
        piece.place = piece.place.max(input.place);
        piece.scans |= input.scans;
        piece.fans_out_below |= input.fans_out_below;
        children.push(input.plan);
    }
    piece.plan = replace_children_if_necessary(Arc::clone(node), children)?;
    Ok(piece)
}
