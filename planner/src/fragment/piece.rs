//! The top of a fragment that is still growing, and the ways to pass its rows on.
//!
//! `place` holds a [`Piece`] for each input of the node that it is placing. Each method here puts an
//! exchange, a merge or a sort on top of one, and says where the result may run.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;

use crate::plan::{Expr, Op, Place, Plan, Routing, Step, partitions};

pub(super) struct Piece {
    pub plan: Plan,
    pub place: Place,
    /// Whether it reads files itself.
    pub scans: bool,
    /// Whether rows stream up to here from an exchange that has several readers.
    pub fans_out_below: bool,
    /// Set while it reads rows that only certain nodes have. No other piece may share its fragment.
    pub held: Option<Release>,
}

/// The exchange that takes rows away from the nodes that hold them.
#[derive(Clone, Copy)]
pub(super) struct Release {
    pub routing: Routing,
    pub drivers: usize,
    pub place: Place,
}

impl Piece {
    pub fn new(plan: Plan, place: Place) -> Self {
        Self { plan, place, scans: false, fans_out_below: false, held: None }
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// The same rows, in a piece that may run anywhere.
    pub fn released(self) -> Self {
        let Some(Release { routing, drivers, place }) = self.held else { return self };
        self.sent(routing, Vec::new(), drivers).at(place)
    }

    /// Puts one of flightx's steps on top.
    pub fn then(self, op: Op) -> Self {
        Self { plan: Step::over(op, Vec::new(), self.plan).plan(), ..self }
    }

    pub fn at(self, place: Place) -> Self {
        Self { place, ..self }
    }

    /// Ends the fragment here, and starts one with a `RemoteSource` that `drivers` drivers share.
    pub fn sent(self, routing: Routing, keys: Vec<Expr>, drivers: usize) -> Self {
        let source = Op::RemoteSource { fragment: 0, routing };
        let plan = self.read_by(source, keys.clone(), routing, keys, drivers);
        Self { fans_out_below: routing != Routing::Single, ..Self::new(plan, Place::One) }
    }

    fn read_by(
        self,
        source: Op,
        exprs: Vec<Expr>,
        routing: Routing,
        keys: Vec<Expr>,
        drivers: usize,
    ) -> Plan {
        let schema = self.plan.schema();
        let output = Step::over(Op::Output { routing, place: self.place }, keys, self.plan).plan();
        Step::new(source, exprs, Some(output), schema, drivers).plan()
    }

    /// A local exchange into `drivers` drivers.
    pub fn fanned_out(self, routing: Routing, keys: Vec<Expr>, drivers: usize) -> Self {
        let op = Op::LocalExchange { routing };
        let schema = self.plan.schema();
        let plan = Step::new(op, keys, Some(self.plan), schema, drivers).plan();
        Self { plan, fans_out_below: self.fans_out_below || drivers > 1, ..self }
    }

    /// All rows in one driver of one task.
    pub fn gathered(self) -> Self {
        match self.place {
            Place::Spread(_) => self.sent(Routing::Single, Vec::new(), 1),
            Place::One | Place::Coordinator if partitions(&self.plan) == 1 => self,
            Place::One | Place::Coordinator => self.fanned_out(Routing::Single, Vec::new(), 1),
        }
    }

    /// As `gathered`, with any `fetch` rows. No driver sends more than that.
    pub fn gathered_up_to(self, fetch: Option<usize>) -> Self {
        let Some(rows) = fetch else { return self.gathered() };
        let all = Self { plan: Arc::new(LocalLimitExec::new(self.plan, rows)), ..self }.gathered();
        Self { plan: Arc::new(GlobalLimitExec::new(all.plan, 0, fetch)), ..all }
    }

    /// Sorted partitions merged into one driver of one task: first within each task, then across.
    pub fn merged(mut self, order: &LexOrdering, fetch: Option<usize>) -> Result<Self> {
        let spread = matches!(self.place, Place::Spread(_));
        let several = partitions(&self.plan) > 1;
        let sorted = self.plan.equivalence_properties().ordering_satisfy(order.clone())?;
        if !sorted || (self.fans_out_below && (spread || several)) {
            self = self.fully_sorted(order.clone(), fetch);
        }
        if several || fetch.is_some() {
            let merge = SortPreservingMergeExec::new(order.clone(), self.plan).with_fetch(fetch);
            self = Self { plan: Arc::new(merge), ..self };
        }
        if !spread {
            return Ok(self);
        }
        let keys = order.iter().map(|key| Arc::clone(&key.expr)).collect();
        let order = order.iter().map(|key| (key.options.descending, key.options.nulls_first));
        let merge = Op::RemoteMerge { fragment: 0, order: order.collect(), fetch };
        Ok(Self::new(self.read_by(merge, keys, Routing::Single, Vec::new(), 1), Place::One))
    }

    /// A sort that reads all of its input before it yields a row, whatever is known of that input.
    pub fn fully_sorted(self, order: LexOrdering, fetch: Option<usize>) -> Self {
        let unknown = Step::over(Op::ForgetOrder, Vec::new(), self.plan).plan();
        let sort = SortExec::new(order, unknown).with_preserve_partitioning(true).with_fetch(fetch);
        Self { plan: Arc::new(sort), fans_out_below: false, ..self }
    }

    /// Restores the order of `original`, if it has one and that is `wanted`.
    pub fn in_order_of(self, original: &Plan, wanted: bool) -> Self {
        match original.output_ordering() {
            Some(order) if wanted => self.fully_sorted(order.clone(), None),
            _ => self,
        }
    }
}
