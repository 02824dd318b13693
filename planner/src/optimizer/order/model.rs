//! What a join of any set of inputs would yield, whatever its order.
//!
//! Columns that are equal through a chain of conditions form a class. Any two of a class can be joined, and the
//! class narrows the rows only once for each further member. As in `estimate`, a join follows a foreign key.

use std::sync::Arc;

use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;

use super::graph::{Condition, Graph, Set, is_within, members};
use crate::optimizer::estimate::{Domain, Estimate, Estimator, selectivity};
use crate::plan::Expr;

pub(super) struct Class {
    /// At most one of each input.
    pub columns: Vec<usize>,
    pub set: Set,
}

pub(super) struct Model {
    pub graph: Graph,
    pub classes: Vec<Class>,
    /// By column.
    domains: Vec<Domain>,
    /// By input: its rows, or for an attached one the factor by which it changes those of the others.
    pub input_rows: Vec<f64>,
    factors: Vec<f64>,
    /// By condition, the share of rows that it passes.
    shares: Vec<f64>,
    /// By column, the inputs that must all have been joined before it can be dropped. `None` if it is output.
    needed_until: Vec<Option<Set>>,
}

impl Model {
    pub fn new(mut graph: Graph, outputs: &[Expr], estimator: &mut Estimator) -> Self {
        let estimates: Vec<Arc<Estimate>> =
            graph.inputs.iter().map(|input| estimator.of(&input.plan)).collect();
        let all = Estimate {
            rows: 1.0,
            columns: estimates.iter().flat_map(|it| it.columns.clone()).collect(),
        };
        let mut classes = Vec::new();
        for condition in std::mem::take(&mut graph.conditions) {
            if !unite(&mut classes, &condition, &graph) {
                graph.conditions.push(condition);
            }
        }
        // A condition sees only the values that its inputs' own filters have left.
        let left_over = estimates.iter().flat_map(|input| {
            input.columns.iter().map(|it| Domain { values: it.values.min(input.rows), ..*it })
        });
        let left_over = Estimate { rows: 1.0, columns: left_over.collect() };
        let share = |condition: &Condition| match &condition.sides {
            Some([(left, _), (right, _)]) => {
                1.0 / all.domain(left).values.min(all.domain(right).values)
            }
            None => selectivity(&condition.expr, &left_over),
        };
        let factors =
            graph.inputs.iter().zip(&estimates).map(|(input, estimate)| match &input.attachment {
                Some(it) => estimator.of(&it.written.0).rows / estimator.of(&it.written.1).rows,
                None => estimate.rows,
            });
        let mut model = Self {
            shares: graph.conditions.iter().map(share).collect(),
            factors: factors.collect(),
            input_rows: estimates.iter().map(|it| it.rows).collect(),
            needed_until: vec![Some(0); graph.columns.len()],
            domains: all.columns,
            classes,
            graph,
        };
        model.note_uses(outputs);
        model
    }

    fn note_uses(&mut self, outputs: &[Expr]) {
        let mut note = |expr: &Expr, until: Option<Set>| {
            for column in collect_columns(expr) {
                let known = &mut self.needed_until[column.index()];
                *known = known.zip(until).map(|(known, until)| known | until);
            }
        };
        outputs.iter().for_each(|expr| note(expr, None));
        self.graph.conditions.iter().for_each(|it| note(&it.expr, Some(it.needs)));
        for (place, input) in self.graph.inputs.iter().enumerate() {
            let Some(attachment) = &input.attachment else { continue };
            let read = attachment
                .keys
                .iter()
                .flat_map(|(kept, own)| [kept, own])
                .chain(&attachment.filter);
            read.for_each(|expr| note(expr, Some(attachment.needs | 1 << place)));
        }
    }

    /// The column that stands for its class in a join of `set`: the one with the fewest values.
    pub fn speaker(&self, class: &Class, set: Set) -> Option<usize> {
        let present = class
            .columns
            .iter()
            .copied()
            .filter(|column| set >> self.graph.columns[*column].1 & 1 == 1);
        present.min_by(|a, b| self.domains[*a].values.total_cmp(&self.domains[*b].values))
    }

    /// The share of `probe` that its strongest runtime filter passes. Each filter tests one key alone, so this
    /// may be far more than a join on several keys passes. `None` if the two have no equal columns.
    pub fn share_with_key(&self, build: Set, build_rows: f64, probe: Set) -> Option<f64> {
        let shared = self.classes.iter().filter(|it| it.set & build != 0 && it.set & probe != 0);
        let shares = shared.filter_map(|class| {
            let values = |set| Some(self.domains[self.speaker(class, set)?].values);
            Some(values(build)?.min(build_rows) / values(probe)?)
        });
        shares.reduce(f64::min)
    }

    /// Those that a join of `set` must pass on, in order.
    pub fn kept_columns(&self, set: Set) -> Vec<usize> {
        let is_needed =
            |column: &usize| self.needed_until[*column].is_none_or(|until| !is_within(until, set));
        let inputs = members(set).map(|place| &self.graph.inputs[place]);
        let present = inputs.flat_map(|input| {
            input.first_column..input.first_column + input.plan.schema().fields().len()
        });
        let open = self.classes.iter().filter(|class| !is_within(class.set, set));
        let mut kept: Vec<_> = present
            .filter(is_needed)
            .chain(open.filter_map(|class| self.speaker(class, set)))
            .collect();
        kept.sort_unstable();
        kept.dedup();
        kept
    }

    pub fn row_bytes(&self, set: Set) -> f64 {
        self.kept_columns(set).into_iter().map(|column| self.domains[column].row_bytes).sum()
    }

    pub fn rows(&self, set: Set) -> f64 {
        if set.is_power_of_two() {
            return self.input_rows[set.trailing_zeros() as usize];
        }
        // Logarithms, since the product over many tables would overflow.
        let mut rows: f64 = members(set).map(|place| self.factors[place].ln()).sum();
        let applied = self
            .graph
            .conditions
            .iter()
            .zip(&self.shares)
            .filter(|(it, _)| is_within(it.needs, set));
        rows += applied.map(|(_, share)| share.max(1e-12).ln()).sum::<f64>();
        let joined: Vec<_> =
            self.classes.iter().filter(|class| (class.set & set).count_ones() > 1).collect();
        rows += joined.iter().map(|class| self.share_of(class, set).ln()).sum::<f64>();
        rows += members(set).map(|place| self.correlation(place, set, &joined).ln()).sum::<f64>();
        rows.exp().clamp(1.0, 1e30)
    }

    fn share_of(&self, class: &Class, set: Set) -> f64 {
        let Some(narrowest) = self.speaker(class, set).map(|column| self.domains[column]) else {
            return 1.0;
        };
        let present =
            class.columns.iter().filter(|column| set >> self.graph.columns[**column].1 & 1 == 1);
        let shares = present.map(|column| {
            let rows = self.input_rows[self.graph.columns[*column].1];
            self.domains[*column].rows_within(&narrowest, rows) / rows / narrowest.values
        });
        shares.product::<f64>() * narrowest.values
    }

    /// Two tables that share several classes have a key of several columns, with no more values than rows.
    fn correlation(&self, place: usize, set: Set, joined: &[&Class]) -> f64 {
        let own: Vec<_> = joined.iter().filter(|class| class.set >> place & 1 == 1).collect();
        let with = |other: usize| {
            let pair = 1 << place | 1 << other;
            let shared = own.iter().filter(|class| is_within(pair, class.set));
            let keys: Vec<_> = shared.filter_map(|class| self.speaker(class, pair)).collect();
            let values: f64 = keys.iter().map(|column| self.domains[*column].values).product();
            let table_rows = |input: usize| {
                self.domains[self.graph.inputs[input].first_column]
                    .table_rows
                    .max(self.input_rows[input])
            };
            if keys.len() > 1 { values / table_rows(place).min(table_rows(other)) } else { 1.0 }
        };
        let earlier = if own.len() > 1 { set & ((1 << place) - 1) } else { 0 };
        members(earlier).map(with).fold(1.0, f64::max)
    }
}

/// Puts the two columns of an equality into one class. `false` if the condition must stay as it is.
fn unite(classes: &mut Vec<Class>, condition: &Condition, graph: &Graph) -> bool {
    let alone = |(key, _): &(Expr, Set)| {
        let column = key.downcast_ref::<Column>()?.index();
        let input = graph.columns[column].1;
        graph.inputs[input]
            .attachment
            .is_none()
            .then(|| Class { columns: vec![column], set: 1 << input })
    };
    let Some([Some(left), Some(right)]) =
        condition.sides.as_ref().map(|sides| sides.each_ref().map(alone))
    else {
        return false;
    };
    let [left, right] = [left, right].map(|new| {
        classes.iter().position(|class| class.columns.contains(&new.columns[0])).unwrap_or_else(
            || {
                classes.push(new);
                classes.len() - 1
            },
        )
    });
    if left != right && classes[left].set & classes[right].set == 0 {
        let absorbed = classes.swap_remove(left.max(right));
        let class = &mut classes[left.min(right)];
        class.columns.extend(absorbed.columns);
        class.set |= absorbed.set;
        return true;
    }
    left == right
}
