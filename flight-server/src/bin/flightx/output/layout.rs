//! Shares the width of a terminal among the columns of a table.
//!
//! The widest columns of text give way first. Numbers never do, and columns that still do not fit are left out.

/// Text is not squeezed below this, since less would be unreadable.
const NARROWEST: usize = 12;
/// A column's left border and the space on each side of its text.
const FRAME: usize = 3;

pub(super) struct Column {
    pub(super) name: String,
    pub(super) is_number: bool,
    /// The widest value so far.
    pub(super) value_width: usize,
}

impl Column {
    pub(super) fn full_width(&self) -> usize {
        self.value_width.max(crate::text::width(&self.name)).max(1)
    }

    /// A number is never squeezed: part of one reads as another number.
    fn least_width(&self) -> usize {
        let digits = if self.is_number { self.value_width } else { 0 };
        self.full_width().min(NARROWEST).max(digits)
    }
}

/// The widths of as many leading columns as fit, and of one at least. The widest give way first.
pub(super) fn fit(columns: &[Column], terminal_columns: usize) -> Vec<usize> {
    let room = terminal_columns.saturating_sub(1);
    let mut widths = Vec::new();
    let mut used = 0;
    for column in columns {
        if used + column.least_width() + FRAME > room {
            break;
        }
        used += column.least_width() + FRAME;
        widths.push(column.least_width());
    }
    if widths.is_empty() {
        return vec![room.saturating_sub(FRAME).max(2)];
    }
    for _ in used..room {
        let squeezed = (widths.iter_mut().zip(columns))
            .filter_map(|(width, column)| (*width < column.full_width()).then_some(width));
        match squeezed.min() {
            Some(width) => *width += 1,
            None => break,
        }
    }
    widths
}
