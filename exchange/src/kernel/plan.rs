//! Decides how many of a lane's rows go into its page, and sizes the page for them before they are copied.
//!
//! A lane's first page starts at exactly the size of its first rows and grows fourfold, so a tiny query
//! allocates little. Later pages start at twice what the last one used, so a busy lane never grows one.

use std::ops::RangeInclusive;

use arrow::datatypes::Schema;
use arrow::error::ArrowError;

use super::column::{Column, Layout};
use super::dictionary::Renumbering;
use super::measure::Measure;
use super::page::{
    GRAIN_BYTES, OVERHEAD_BYTES, Page, Sizes, Slot, VALUES, charge, is_tight, slot_count,
    total_bytes,
};
use super::rows::Rows;
use super::walk::Walk;

/// A lane's page, and what is known about its size.
#[derive(Default)]
pub(super) struct Draft {
    pub page: Page,
    /// The rows that the page's fixed-width columns have room for.
    fixed_rows: usize,
    /// The page is as large as pages get: when it is nearly full it ends, instead of growing.
    grown: bool,
    /// The capacity to start with.
    start_bytes: usize,
}

impl Draft {
    /// Takes the page away, leaving an empty one.
    pub fn turn(&mut self) -> Page {
        let used = total_bytes(self.page.slots.iter().map(Slot::used));
        self.turn_after(used)
    }

    fn turn_after(&mut self, used_bytes: usize) -> Page {
        let next = Self { start_bytes: 2 * used_bytes, ..Self::default() };
        std::mem::replace(self, next).page
    }
}

/// So many rows are to be copied, and the page has room for them.
pub(super) struct Step {
    pub rows: usize,
    /// The page, if these rows are its last. The lane has then moved on to an empty one.
    pub ended: Option<Page>,
    pub growth_bytes: usize,
}

pub(super) struct Planner {
    /// The most capacity that a page may have.
    budget_bytes: usize,
    max_rows: usize,
    /// By column, and one more for the end.
    first_slots: Vec<usize>,
    /// The columns that must be measured, because their size does not follow from the number of rows.
    uneven: Vec<usize>,
    /// The result of the last measurement.
    needs: Vec<Sizes>,
    capacities: Vec<Sizes>,
    /// What the last full page used, and its rows: the best guess at the proportions of the next.
    model: Vec<Sizes>,
    model_rows: usize,
    pub keys: Renumbering,
}

impl Planner {
    pub fn new(schema: &Schema, page_bytes: usize, page_rows: usize) -> Self {
        let mut first_slots = vec![0];
        let mut slots = 0;
        for field in schema.fields() {
            slots += slot_count(field.data_type());
            first_slots.push(slots);
        }
        let budget_bytes = page_bytes.saturating_sub(OVERHEAD_BYTES);
        Self {
            budget_bytes,
            max_rows: page_rows.min(budget_bytes.saturating_mul(8)).max(1),
            first_slots,
            uneven: Vec::new(),
            needs: vec![[0; 3]; slots],
            capacities: vec![[0; 3]; slots],
            model: vec![[0; 3]; slots],
            model_rows: 0,
            keys: Renumbering::merging(slots),
        }
    }

    pub fn first_slot(&self, column: usize) -> usize {
        self.first_slots[column]
    }

    /// Must see a batch's columns before `step` does. A column that once had nulls stays uneven, as
    /// pages may still have a bitmap for it.
    pub fn notice(&mut self, columns: &[Column]) {
        for (index, column) in columns.iter().enumerate() {
            let even = matches!(column.layout, Layout::Fixed(..)) && column.nulls.is_none();
            if !even && let Err(place) = self.uneven.binary_search(&index) {
                self.uneven.insert(place, index);
            }
        }
    }

    /// Makes room for the first of `rows`, as many as fit. Changes nothing and returns `None` if the page
    /// would have to grow by more than `allowance_bytes`. Rows that take `alone_bytes` and begin a page
    /// also end it.
    pub fn step(
        &mut self,
        draft: &mut Draft,
        columns: &[Column],
        rows: impl Rows,
        alone_bytes: RangeInclusive<usize>,
        allowance_bytes: usize,
    ) -> Result<Option<Step>, ArrowError> {
        draft.page.open(self.needs.len());
        let page = &draft.page;
        let rows = rows.slice(0..rows.len().min(self.max_rows - page.rows));
        let alone = page.rows == 0 && self.take_about(page, columns, rows, alone_bytes);
        let last = alone || page.rows + rows.len() == self.max_rows;
        let (count, capacity) = if alone {
            self.capacities.copy_from_slice(&self.needs);
            (rows.len(), Some(self.needed_bytes()))
        } else if !last && self.has_room(draft, columns, rows) {
            (rows.len(), None)
        } else {
            self.fit(draft, columns, rows)?
        };

        let bytes = capacity.unwrap_or(page.capacity_bytes());
        let growth_bytes = charge(bytes, page.rows + count).saturating_sub(page.held_bytes());
        if growth_bytes > allowance_bytes {
            return Ok(None);
        }
        if capacity.is_some() {
            self.resize(draft, columns);
        }
        draft.page.rows += count;
        let oversized = bytes > self.budget_bytes && !alone;
        let ended = (count < rows.len() || last || oversized).then(|| {
            if !oversized {
                self.model.copy_from_slice(&self.needs);
                self.model_rows = draft.page.rows;
            }
            draft.turn_after(total_bytes(self.needs.iter().copied()))
        });
        Ok(Some(Step { rows: count, ended, growth_bytes }))
    }

    /// Whether `rows` take that many bytes in an empty page. If so, `needs` is measured for them.
    fn take_about(
        &mut self,
        page: &Page,
        columns: &[Column],
        rows: impl Rows,
        bytes: RangeInclusive<usize>,
    ) -> bool {
        if bytes.is_empty() {
            return false;
        }
        // Measuring a whole batch before each of many small pages would be quadratic.
        let model_bytes = total_bytes(self.model.iter().copied());
        let guess = model_bytes.saturating_mul(rows.len()).checked_div(self.model_rows);
        guess.is_none_or(|guess| bytes.contains(&guess))
            && self.measure(page, columns, rows)
            && bytes.contains(&charge(self.needed_bytes(), rows.len()))
    }

    /// The usual case, decided without a look at the even columns.
    fn has_room(&mut self, draft: &Draft, columns: &[Column], rows: impl Rows) -> bool {
        if draft.page.rows + rows.len() > draft.fixed_rows || rows.len() > self.reach() {
            return false;
        }
        let slots = &draft.page.slots;
        let keys = &mut self.keys;
        let pass = Measure::new(slots, &mut self.needs);
        let mut walk = Walk { pass, keys };
        self.uneven.iter().all(|&column| {
            let first = self.first_slots[column];
            let own = first..walk.column(first, &columns[column], rows);
            !walk.pass.overflow && within(&walk.pass.needs[own.clone()], &slots[own])
        })
    }

    /// The rows to measure at first. Measuring a whole batch for each of many small pages is quadratic.
    fn reach(&self) -> usize {
        match self.model_rows {
            0 => usize::MAX,
            rows => 2 * rows,
        }
    }

    /// How many rows to take, and the page's new capacity if it needs one. Leaves `needs` measured for
    /// those rows, and the new capacity of each part in `capacities`.
    fn fit(
        &mut self,
        draft: &Draft,
        columns: &[Column],
        rows: impl Rows,
    ) -> Result<(usize, Option<usize>), ArrowError> {
        let page = &draft.page;
        if draft.grown {
            let spare_rows = draft.fixed_rows - page.rows;
            let some = rows.slice(0..rows.len().min(spare_rows));
            let capacity = page.capacity_bytes();
            let count =
                self.longest(page, columns, some, capacity, |needs| within(needs, &page.slots));
            if count == rows.len() || is_tight(capacity, self.needed_bytes()) {
                return Ok((count, None));
            }
        }
        let mut count = self.longest(page, columns, rows, self.budget_bytes, |_| true);
        if count == 0 && page.rows == 0 {
            count = 1;
            if !self.measure(page, columns, rows.slice(0..1)) {
                return Err(ArrowError::InvalidArgumentError(
                    "one row is too large for the offsets of its type".into(),
                ));
            }
        }
        if page.rows > 0 && within(&self.needs, &page.slots) {
            return Ok((count, None));
        }
        if count < rows.len() || page.rows + count == self.max_rows {
            self.capacities.copy_from_slice(&self.needs);
        } else if !(draft.grown && self.patch(page)) {
            self.share_out(draft, page.rows + count);
        }
        Ok((count, Some(total_bytes(self.capacities.iter().copied()))))
    }

    /// A number of rows that `fits` and takes at most `limit_bytes`: the largest, or one that comes
    /// near the limit. Leaves `needs` measured for it.
    fn longest(
        &mut self,
        page: &Page,
        columns: &[Column],
        rows: impl Rows,
        limit_bytes: usize,
        fits: impl Fn(&[Sizes]) -> bool,
    ) -> usize {
        // Invariant: `good` rows fit, or are none; `bad` rows do not, or are more than there are.
        let (mut good, mut bad) = (0, rows.len() + 1);
        let mut probe = rows.len().min(self.reach());
        loop {
            let counted = self.measure(page, columns, rows.slice(0..probe));
            let bytes = self.needed_bytes();
            if probe == good || (counted && bytes <= limit_bytes && fits(&self.needs)) {
                good = probe;
                let near = bad <= rows.len() && bytes >= limit_bytes - limit_bytes / 16;
                if near || good + 1 == bad {
                    return good;
                }
                probe = match bad > rows.len() {
                    true => rows.len().min(2 * probe),
                    false => good.midpoint(bad),
                };
            } else if std::mem::replace(&mut bad, probe) > rows.len() {
                // Rows are mostly alike, so the first miss is followed by a guess in proportion.
                let used = total_bytes(page.slots.iter().map(Slot::used));
                let spare = (limit_bytes - limit_bytes / 32).saturating_sub(used);
                let guess = probe as f64 * spare as f64 / (bytes - used).max(1) as f64;
                probe = (guess as usize).max(good + 1).min(bad - 1);
            } else {
                probe = good.midpoint(bad);
            }
        }
    }

    /// Measures the page with `rows` added. False if they overflow an offset or a key.
    fn measure(&mut self, page: &Page, columns: &[Column], rows: impl Rows) -> bool {
        let pass = Measure::new(&page.slots, &mut self.needs);
        let keys = &mut self.keys;
        let mut walk = Walk { pass, keys };
        let visit = |at, column| walk.column(at, column, rows);
        columns.iter().fold(0, visit);
        !walk.pass.overflow
    }

    fn needed_bytes(&self) -> usize {
        total_bytes(self.needs.iter().copied())
    }

    /// What a grown page is given. The rest of the budget is left for `patch`.
    fn grown_bytes(&self) -> usize {
        self.budget_bytes - self.budget_bytes / 32
    }

    /// Tries growing just the parts that lack room, so that a first null or a new dictionary value does
    /// not move the whole page.
    fn patch(&mut self, page: &Page) -> bool {
        for (at, slot) in page.slots.iter().enumerate() {
            let needs = self.needs[at];
            let has = slot.capacities();
            self.capacities[at] = std::array::from_fn(|part| match needs[part] > has[part] {
                true => 2 * needs[part],
                false => has[part],
            });
        }
        total_bytes(self.capacities.iter().copied()) <= self.budget_bytes
    }

    /// Chooses the page's next size, and shares the room to spare among its parts.
    fn share_out(&mut self, draft: &Draft, rows: usize) {
        // A page that outgrew its first proportions knows better than the model.
        let fresh = draft.page.rows == 0;
        let model = &self.model;
        let model_rows = if fresh { self.model_rows } else { 0 };
        let weight =
            |at: usize, part: usize| self.needs[at][part] + model[at][part] * usize::from(fresh);
        let weights = (0..model.len()).map(|at| weight(at, 0) + weight(at, 1) + weight(at, 2));
        let weights = weights.sum::<usize>().max(1) as f64;

        let needed = self.needed_bytes();
        let wanted = if fresh { draft.start_bytes } else { 4 * needed };
        let row_bytes = weights / (rows + model_rows) as f64;
        let rest = row_bytes * (self.max_rows - rows) as f64 + needed as f64;
        let target = wanted.min(self.grown_bytes()).min((rest * 17.0 / 16.0) as usize);
        let grains_per_weight = (target.saturating_sub(needed) / GRAIN_BYTES) as f64 / weights;
        for (at, capacities) in self.capacities.iter_mut().enumerate() {
            *capacities = std::array::from_fn(|part| {
                let grains = (weight(at, part) as f64 * grains_per_weight) as usize;
                self.needs[at][part] + grains * GRAIN_BYTES
            });
        }
    }

    fn resize(&self, draft: &mut Draft, columns: &[Column]) {
        draft.page.resize(&self.capacities);
        let rows = |(column, &at): (&Column, &usize)| match column.layout {
            Layout::Fixed(_, width) => {
                draft.page.slots[at].parts[VALUES].capacity().checked_div(width)
            }
            _ => None,
        };
        let fixed_rows = columns.iter().zip(&self.first_slots).filter_map(rows).min();
        draft.fixed_rows = fixed_rows.unwrap_or(usize::MAX);
        draft.grown = draft.page.capacity_bytes() >= self.budget_bytes - self.budget_bytes / 8;
    }
}

fn within(needs: &[Sizes], slots: &[Slot]) -> bool {
    needs.iter().zip(slots).all(|(needs, slot)| {
        let mut parts = needs.iter().zip(slot.capacities());
        parts.all(|(&need, capacity)| need <= capacity)
    })
}
