//! Cuts SQL into just enough tokens to find the end of a statement and to colour it. Unlike the
//! parser's tokenizer it accepts any text, since half-typed input is the usual case.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Space,
    Comment,
    Word,
    Number,
    String,
    QuotedName,
    Semicolon,
    Symbol,
    /// A line such as `.format csv`, where a statement could begin.
    Command,
}

#[derive(Clone, Debug)]
pub(crate) struct Token {
    pub(crate) kind: Kind,
    pub(crate) span: Range<usize>,
    /// The text ended before the closing quote or `*/`.
    pub(crate) is_open: bool,
}

impl Token {
    /// An unclosed comment is not blank: it may have swallowed statements, so it must be reported.
    pub(crate) fn is_blank(&self) -> bool {
        matches!(self.kind, Kind::Space | Kind::Comment) && !self.is_open
    }
}

/// The tokens cover `text` exactly.
pub(crate) fn tokens(text: &str) -> impl Iterator<Item = Token> {
    let mut start = 0;
    let mut in_statement = false;
    std::iter::from_fn(move || {
        let (kind, length) = scan(&text[start..], in_statement)?;
        let end = length.map_or(text.len(), |length| start + length);
        let token = Token { kind, span: start..end, is_open: length.is_none() };
        if !token.is_blank() {
            in_statement = !matches!(kind, Kind::Semicolon | Kind::Command);
        }
        start = end;
        Some(token)
    })
}

pub(crate) fn is_word_part(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '_' | '$')
}

/// The first token's kind, and its length unless it is never closed.
fn scan(rest: &str, in_statement: bool) -> Option<(Kind, Option<usize>)> {
    let run = |belongs: fn(char) -> bool| Some(rest.find(|c| !belongs(c)).unwrap_or(rest.len()));
    // Files that were joined with `cat` have byte order marks in the middle.
    let is_space = |c: char| c.is_whitespace() || c == '\u{feff}';
    let mut chars = rest.chars();
    Some(match (chars.next()?, chars.next()) {
        (c, _) if is_space(c) => (Kind::Space, run(is_space)),
        ('.' | '\\', _) if !in_statement => (Kind::Command, run(|c| c != '\n')),
        ('-', Some('-')) => (Kind::Comment, run(|c| c != '\n')),
        ('/', Some('*')) => (Kind::Comment, block_comment(rest)),
        (';', _) => (Kind::Semicolon, Some(1)),
        ('\'', _) => (Kind::String, quoted(rest, false)),
        ('e' | 'E', Some('\'')) => (Kind::String, quoted(&rest[1..], true).map(|n| n + 1)),
        ('"' | '`', _) => (Kind::QuotedName, quoted(rest, false)),
        ('$', _) => match dollar_tag(rest) {
            Some(tag) => {
                let body = rest[tag.len()..].find(tag);
                (Kind::String, body.map(|body| body + 2 * tag.len()))
            }
            None => (Kind::Symbol, Some(1)),
        },
        ('0'..='9', _) => (Kind::Number, run(|c| c.is_ascii_digit() || c == '.')),
        (c, _) if is_word_part(c) => (Kind::Word, run(is_word_part)),
        (c, _) => (Kind::Symbol, Some(c.len_utf8())),
    })
}

fn quoted(text: &str, backslash_escapes: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let quote = bytes[0];
    let mut at = 1;
    loop {
        at += match *bytes.get(at)? {
            b'\\' if backslash_escapes => 2,
            byte if byte != quote => 1,
            _ if bytes.get(at + 1) == Some(&quote) => 2,
            _ => return Some(at + 1),
        };
    }
}

fn block_comment(text: &str) -> Option<usize> {
    let mut at = 2;
    let mut depth = 1_usize;
    while depth > 0 {
        (at, depth) = match text.as_bytes().get(at..at + 2)? {
            b"/*" => (at + 2, depth + 1),
            b"*/" => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    Some(at)
}

/// `$$` or `$name$`, but not the placeholder `$1`.
fn dollar_tag(text: &str) -> Option<&str> {
    let end = 1 + text[1..].find(|c: char| !c.is_alphanumeric() && c != '_')?;
    text[end..].starts_with('$').then(|| &text[..=end])
}
