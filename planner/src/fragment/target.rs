//! Where a query's rows go, and the fragments that take them there.
//!
//! The root always runs on the coordinator. If the rows are served by the workers, it only waits for a
//! fragment that has a task on each home, and so hears of any failure.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use flightx_tables::copy::WriteSpec;

use super::piece::Piece;
use crate::explain::Served;
use crate::plan::{Expr, Homes, Op, Place, Routing, Step, partitions, with_unpacked};

#[derive(Clone, Debug, Default)]
pub enum Target {
    #[default]
    Coordinator,
    Files(Box<WriteSpec>),
    Homes(Serving),
}

#[derive(Clone, Debug)]
pub struct Serving {
    pub homes: Homes,
    pub spread: Spread,
    /// The order that each home must give its rows. The keys are the last columns, before any `$partition`.
    pub order: Vec<SortOptions>,
    /// The columns that travel as one, the first, with their places among those that readers get.
    pub packed: Vec<(usize, FieldRef)>,
    /// How EXPLAIN shows a named exchange.
    pub shown: Option<Box<Served>>,
}

/// Which home gets a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    Any,
    Every,
    /// That of the partition in the row's last column.
    ByNumber,
    Evenly,
}

impl Target {
    /// The output of the root. With `is_cautious`, a home's task runs none of the query's own operators.
    pub(super) fn root(
        &self,
        piece: Piece,
        drivers: usize,
        workers: usize,
        is_cautious: bool,
    ) -> Result<Step> {
        Ok(match self {
            Self::Coordinator => on_coordinator(piece.released()),
            Self::Files(spec) => on_coordinator(written(piece.released(), spec, drivers, workers)),
            Self::Homes(serving) if serving.homes.workers.is_empty() => {
                on_coordinator(serving.unpacked(serving.dealt(piece.released())))
            }
            Self::Homes(serving) => on_coordinator(serving.served(piece, drivers, is_cautious)?),
        })
    }
}

/// The rows of one file, or of one partition, come to one writer. It runs on a worker, unless they all come
/// from the coordinator's own memory.
fn written(piece: Piece, spec: &WriteSpec, drivers: usize, workers: usize) -> Piece {
    let schema = piece.plan.schema();
    let column = |place: &usize| Arc::new(Column::new(schema.field(*place).name(), *place)) as Expr;
    let keys: Vec<_> = spec.keys().iter().map(column).collect();
    let piece = match piece.place {
        _ if spec.is_single_file() => piece.gathered(),
        _ if keys.is_empty() => piece,
        Place::Spread(tasks) => {
            let sent = piece
                .sent(Routing::Hash, keys.clone(), drivers)
                .at(Place::Spread(tasks.min(workers)));
            sent.fanned_out(Routing::Hash, keys, drivers)
        }
        // One stream may be in the query's order, which its writer keeps.
        Place::One | Place::Coordinator if partitions(&piece.plan) == 1 => piece,
        Place::One | Place::Coordinator => piece.fanned_out(Routing::Hash, keys, drivers),
    };
    let writer = piece.then(Op::TableWriter { spec: Box::new(spec.clone()) });
    if writer.place == Place::One { writer.sent(Routing::Single, Vec::new(), 1) } else { writer }
}

impl Serving {
    fn dealt(&self, piece: Piece) -> Piece {
        match self.spread {
            Spread::Evenly => piece.released().then(Op::Deal { partitions: self.homes.partitions }),
            Spread::Any | Spread::Every | Spread::ByNumber => piece,
        }
    }

    /// The last step, once the rows are in their order.
    fn unpacked(&self, piece: Piece) -> Piece {
        if self.packed.is_empty() {
            return piece;
        }
        let fields = with_unpacked(piece.plan.schema().fields(), self.packed.clone());
        let op = Op::Unpack { places: self.packed.iter().map(|(place, _)| *place).collect() };
        let drivers = partitions(&piece.plan);
        let step =
            Step::new(op, Vec::new(), Some(piece.plan), Arc::new(Schema::new(fields)), drivers);
        Piece { plan: step.plan(), ..piece }
    }

    fn served(&self, piece: Piece, drivers: usize, is_cautious: bool) -> Result<Piece> {
        let piece = self.dealt(piece);
        let may_stay = match piece.place {
            _ if is_cautious || piece.is_held() => false,
            Place::Spread(_) => self.spread == Spread::Any,
            Place::One => self.homes.count() == 1,
            Place::Coordinator => false,
        };
        let arrived = if may_stay { piece } else { self.sent_home(piece, drivers)? };
        let serve = Op::Serve { homes: self.homes.clone() };
        Ok(self.unpacked(arrived).at(Place::One).gathered().then(serve).at(self.homes.place()))
    }

    /// The output of the root under task retry. A home only copies one lane of the spool, page after page,
    /// so another reading of that lane gives the same rows in the same order.
    pub(super) fn spooled(&self, piece: Piece, drivers: usize) -> Result<Step> {
        let mut piece = piece.released();
        if self.spread == Spread::Evenly {
            // The turns that a lost attempt took could not be given back, so one task takes them all.
            piece = self.dealt(piece.gathered());
        }
        if self.homes.workers.is_empty() {
            return Ok(on_coordinator(self.unpacked(piece).sent(Routing::Single, Vec::new(), 1)));
        }
        if !self.order.is_empty() {
            piece = self.sent_home(piece, drivers)?.at(self.homes.place());
        }
        let arrived =
            Self { order: Vec::new(), ..self.clone() }.sent_home(self.unpacked(piece), drivers)?;
        Ok(on_coordinator(
            arrived.then(Op::Serve { homes: self.homes.clone() }).at(self.homes.place()),
        ))
    }

    /// Homes that merged sorted producers would deadlock them, so each sorts all that it gets.
    fn sent_home(&self, piece: Piece, drivers: usize) -> Result<Piece> {
        let schema = piece.plan.schema();
        let column =
            |index: usize| Arc::new(Column::new(schema.field(index).name(), index)) as Expr;
        let mut columns = schema.fields().len();
        let (routing, keys) = match self.spread {
            Spread::Any => (Routing::RoundRobin, Vec::new()),
            Spread::Every => (Routing::Broadcast, Vec::new()),
            Spread::ByNumber | Spread::Evenly => {
                columns -= 1;
                (Routing::ByNumber, vec![column(columns)])
            }
        };
        let order = (columns - self.order.len()..).zip(&self.order);
        let order = order.map(|(index, options)| PhysicalSortExpr::new(column(index), *options));
        // Packed rows sort so fast that a merge of several drivers would cost more than it saves.
        let drivers = if self.packed.is_empty() { drivers } else { 1 };
        match LexOrdering::new(order) {
            Some(order) => piece
                .sent(routing, keys, drivers)
                .fully_sorted(order.clone(), None)
                .merged(&order, None),
            // One driver keeps the order of one producer.
            None => Ok(piece.sent(routing, keys, 1)),
        }
    }
}

/// The output of a phase's root, which has all of `piece`'s rows.
pub(super) fn on_coordinator(mut piece: Piece) -> Step {
    if piece.scans && piece.place == Place::One {
        piece = piece.sent(Routing::Single, Vec::new(), 1);
    }
    let op = Op::Output { routing: Routing::Single, place: Place::Coordinator };
    Step::over(op, Vec::new(), piece.gathered().plan)
}
