//! Text for people: safe to send to a terminal, measured in columns, with readable numbers.
//!
//! Whatever shows a user's data on a terminal escapes it here first, so that data cannot move the cursor.

use std::borrow::Cow;
use std::fmt::Write;
use std::time::Duration;

use nu_ansi_term::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Whether a terminal would act on `c` instead of showing it. Direction overrides count, since
/// they reorder the rest of the line.
pub(crate) fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells out every control character, so that the text is one harmless line.
pub(crate) fn escape(text: &str) -> Cow<'_, str> {
    escape_where(text, is_control)
}

/// As [`escape`], but keeps line feeds and tabs.
pub(crate) fn escape_lines(text: &str) -> Cow<'_, str> {
    escape_where(text, |c| is_control(c) && !matches!(c, '\n' | '\t'))
}

fn escape_where(text: &str, is_unsafe: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        let _ = match c {
            _ if !is_unsafe(c) => escaped.write_char(c),
            '\n' | '\r' | '\t' => write!(escaped, "{}", c.escape_default()),
            '\0'..='\x7f' => write!(escaped, "\\x{:02x}", u32::from(c)),
            _ => write!(escaped, "\\u{:04x}", u32::from(c)),
        };
    }
    Cow::Owned(escaped)
}

/// The terminal columns that `text` takes.
pub(crate) fn width(text: &str) -> usize {
    text.width()
}

/// Splits off as much of `text` as fits in `columns`.
pub(crate) fn split_at_width(text: &str, columns: usize) -> (&str, &str) {
    let mut used = 0;
    let overflow = text.char_indices().find(|&(_, c)| {
        // This selector turns the narrow symbol before it into a wide emoji.
        used += c.width().unwrap_or(0) + usize::from(c == '\u{fe0f}');
        used > columns
    });
    text.split_at(overflow.map_or(text.len(), |(at, _)| at))
}

/// Cuts `text` to `columns`, ending in `…` if anything was lost.
pub(crate) fn shorten(text: &str, columns: usize) -> Cow<'_, str> {
    if width(text) <= columns {
        return Cow::Borrowed(text);
    }
    let (kept, _) = split_at_width(text, columns.saturating_sub(1));
    Cow::Owned(format!("{kept}…"))
}

/// Columns and lines. A terminal that was never given a size reports zero.
pub(crate) fn terminal_size() -> (usize, usize) {
    match crossterm::terminal::size() {
        Ok((columns @ 1.., lines @ 1..)) => (columns.into(), lines.into()),
        _ => (80, 24),
    }
}

/// Whether the terminal understands no escape sequences.
pub(crate) fn is_dumb_terminal() -> bool {
    std::env::var_os("TERM").is_some_and(|name| name == "dumb")
}

pub(crate) fn wants_color() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) && !is_dumb_terminal()
}

/// `wanted` where colours are welcome, and no style elsewhere.
pub(crate) fn style(on_terminal: bool, wanted: Style) -> Style {
    if on_terminal && wants_color() { wanted } else { Style::new() }
}

/// `1 row`, `1,500 rows`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", indicatif::HumanCount(number as u64))
}

/// `950`, `1.5K`, `12.0M`.
pub(crate) fn rounded(number: f64) -> String {
    match number {
        ..999.5 => format!("{number:.0}"),
        ..999.95e3 => format!("{:.1}K", number / 1e3),
        ..999.95e6 => format!("{:.1}M", number / 1e6),
        _ => format!("{:.1}B", number / 1e9),
    }
}

pub(crate) fn elapsed(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        1..60 => format!("{:.1} s", time.as_secs_f64()),
        seconds => format!("{} min {} s", seconds / 60, seconds % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        let hostile = "a\x1b[2J\u{9b}\u{202e}\r\n\té";
        assert_eq!(escape(hostile), r"a\x1b[2J\u009b\u202e\r\n\té");
        assert_eq!(escape_lines("a\r\n\tb"), "a\\r\n\tb");
    }

    #[test]
    fn wide_characters_are_never_cut_in_half() {
        assert_eq!(shorten("日本語です", 6), "日本…");
        assert_eq!(shorten("日本語", 6), "日本語");
    }
}
