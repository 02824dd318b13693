//! A script: text that is cut into statements and dot commands, and that can point at a place in
//! itself for an error. What a statement means is the server's business.

mod decode;
pub(crate) mod lexer;

use std::ops::Range;
use std::path::Path;

use self::decode::Decoder;
use self::lexer::Kind;
use crate::failure::{Failure, Outcome};
use crate::text;

/// How much of a long line an error shows on each side of the caret.
const CONTEXT_CHARS: usize = 60;

pub(crate) struct Script {
    name: Option<String>,
    text: String,
    /// Everything before this byte has been handed out.
    cursor: usize,
    /// Nothing before this byte ends the statement at the cursor.
    searched: usize,
    /// Present while more may arrive.
    decoder: Option<Decoder>,
}

/// A statement without its semicolon, or a dot command.
pub(crate) struct Item {
    pub(crate) is_command: bool,
    span: Range<usize>,
}

impl Script {
    /// Text from the command line or the prompt.
    pub(crate) fn unnamed(text: impl Into<String>) -> Self {
        Self { name: None, text: text.into(), cursor: 0, searched: 0, decoder: None }
    }

    /// A script whose bytes are yet to be received.
    pub(crate) fn arriving(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), decoder: Some(Decoder::default()), ..Self::unnamed("") }
    }

    pub(crate) fn read(path: &Path) -> Outcome<Self> {
        let name = path.display().to_string();
        let bytes = std::fs::read(path)
            .map_err(|error| Failure::new(format!("cannot read {name}: {error}")))?;
        if bytes.starts_with(b"PAR1") {
            return Err(Failure::new(format!(
                "{name} is Parquet, not a script; to query it, run: flightx sql {name}"
            )));
        }
        let mut script = Self::arriving(name);
        script.receive(&bytes)?;
        script.receive(&[])?;
        Ok(script)
    }

    /// No bytes mean the end.
    pub(crate) fn receive(&mut self, bytes: &[u8]) -> Outcome {
        let Some(decoder) = &mut self.decoder else {
            return Ok(());
        };
        if let Err(fault) = decoder.decode(bytes, &mut self.text) {
            let name = self.name.as_deref().unwrap_or_default();
            let line = self.line_at(self.text.len());
            return Err(Failure::new(format!("{name}:{line}: {fault}")));
        }
        if bytes.is_empty() {
            self.decoder = None;
        }
        Ok(())
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.decoder.is_none()
    }

    /// The next whole item. The last one needs no semicolon, once the script has ended.
    pub(crate) fn next_item(&mut self) -> Option<Item> {
        let base = self.cursor;
        let rest = &self.text[base..];
        // Without this, a huge statement would be read again for each piece of it that arrives.
        let unseen = &self.text[self.searched.max(base)..];
        if !self.has_ended() && !unseen.contains([';', '\n']) {
            return None;
        }
        let mut statement: Option<Range<usize>> = None;
        for token in lexer::tokens(rest).filter(|token| !token.is_blank()) {
            let span = base + token.span.start..base + token.span.end;
            let end = span.end;
            let (is_command, span) = match (token.kind, statement.take()) {
                (Kind::Command, _) if end == self.text.len() && !self.has_ended() => break,
                (Kind::Command, _) => (true, span),
                (Kind::Semicolon, Some(statement)) => (false, statement),
                (Kind::Semicolon, None) => continue,
                (_, so_far) => {
                    statement = Some(so_far.unwrap_or(span).start..end);
                    continue;
                }
            };
            self.cursor = end;
            return Some(Item { is_command, span });
        }
        self.searched = self.text.len();
        let span = statement.filter(|_| self.has_ended())?;
        self.cursor = self.text.len();
        Some(Item { is_command: false, span })
    }

    pub(crate) fn text_of(&self, item: &Item) -> &str {
        &self.text[item.span.clone()]
    }

    /// Adds to `message` where `item` is. With a `position`, a line and a column that count from 1
    /// within the item, it also shows that line with a caret.
    pub(crate) fn blame(
        &self,
        item: &Item,
        message: &str,
        position: Option<(usize, usize)>,
    ) -> Failure {
        let place = |at| Some(format!("\n --> {}:{at}", self.name.as_ref()?));
        let Some(at) = position.and_then(|position| self.offset_of(item, position)) else {
            let place = place(self.line_at(item.span.start).to_string());
            return Failure::new(format!("{message}{}", place.unwrap_or_default()));
        };
        let before = self.text[..at].rsplit('\n').next().unwrap_or_default();
        let after = self.text[at..].lines().next().unwrap_or_default();
        let (line, column) = (self.line_at(at), before.chars().count() + 1);
        let place = place(format!("{line}:{column}")).unwrap_or_default();

        let shown = |part: &str| text::escape(&part.replace('\t', "    ")).into_owned();
        let before = match before.char_indices().nth_back(CONTEXT_CHARS) {
            Some((cut, _)) => format!("…{}", shown(&before[cut..])),
            None => shown(before),
        };
        let after = shown(after);
        let after = text::shorten(&after, CONTEXT_CHARS);
        let gutter = " ".repeat(line.to_string().len());
        let indent = " ".repeat(text::width(&before));
        Failure::new(format!("{message}{place}\n{line} | {before}{after}\n{gutter} | {indent}^"))
    }

    fn offset_of(&self, item: &Item, (line, column): (usize, usize)) -> Option<usize> {
        let mut lines = self.text_of(item).split('\n');
        let earlier = lines.by_ref().take(line.checked_sub(1)?);
        let start: usize = earlier.map(|line| line.len() + 1).sum();
        let chars = lines.next()?.chars().take(column.checked_sub(1)?);
        Some(item.span.start + start + chars.map(char::len_utf8).sum::<usize>())
    }

    fn line_at(&self, offset: usize) -> usize {
        self.text[..offset].matches('\n').count() + 1
    }
}

/// Whether `text` stops between two items, so that Enter should run it.
pub(crate) fn is_complete(text: &str) -> bool {
    let last = lexer::tokens(text).filter(|token| !token.is_blank()).last();
    last.is_none_or(|token| matches!(token.kind, Kind::Semicolon | Kind::Command))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drain(script: &mut Script) -> Vec<String> {
        let items: Vec<_> = std::iter::from_fn(|| script.next_item()).collect();
        (items.iter().map(|item| script.text_of(item).to_owned())).collect()
    }

    const TRICKY: [&str; 9] = [
        "SELECT 'a;''b'",
        r#"SELECT "c;""d", `e;`"#,
        r"SELECT E'\';', '\'",
        "SELECT $$;$$, $q$;$$;$q$, $1, a$b$",
        "SELECT /* ; /* ; */ ; */ 1 -- it's;\n+ 2",
        r"SELECT date'\'",
        "SELECT t\n.x, '日本;'",
        ".format csv;",
        "SELECT 'last'",
    ];

    fn tricky_script() -> String {
        let mut text = "-- a title;\n;;".to_owned();
        for item in &TRICKY[..7] {
            text += &format!("{item} ; /* between; */\n");
        }
        text + TRICKY[7] + "\n" + TRICKY[8] + " -- no semicolon"
    }

    #[test]
    fn only_a_bare_semicolon_ends_a_statement() {
        assert_eq!(drain(&mut Script::unnamed(tricky_script())), TRICKY);
    }

    #[test]
    fn a_script_that_arrives_in_pieces_is_cut_the_same() {
        for piece_bytes in 1..40 {
            let mut script = Script::arriving("pipe");
            let mut items = Vec::new();
            for piece in tricky_script().as_bytes().chunks(piece_bytes) {
                script.receive(piece).unwrap();
                items.extend(drain(&mut script));
            }
            assert_eq!(items, TRICKY[..8]);
            script.receive(&[]).unwrap();
            assert_eq!(drain(&mut script), TRICKY[8..]);
        }
    }

    #[test]
    fn an_unclosed_comment_is_not_dropped() {
        let mut script = Script::unnamed("SELECT 1; /* oops\nSELECT 2;");
        assert_eq!(drain(&mut script), ["SELECT 1", "/* oops\nSELECT 2;"]);
    }

    #[test]
    fn enter_runs_only_finished_input() {
        for done in ["", "-- x", "SELECT 1; -- x", ".help", "SELECT 1;\n\\q"] {
            assert!(is_complete(done), "{done}");
        }
        for unfinished in ["SELECT 1", "SELECT ';", "SELECT 1 -- ;", "SELECT 1; /*"] {
            assert!(!is_complete(unfinished), "{unfinished}");
        }
    }

    #[test]
    fn the_caret_stands_under_the_place_in_the_file() {
        let mut script = Script::arriving("a.sql");
        let text = "\n\tSELECT 1; SELECT '日本', x;";
        script.receive(text.as_bytes()).unwrap();
        script.next_item();
        let item = script.next_item().unwrap();
        let expected = "no x\n --> a.sql:2:25\n\
                        2 |     SELECT 1; SELECT '日本', x;\n  \
                          |                              ^";
        let blame = |position| script.blame(&item, "no x", position);
        assert_eq!(blame(Some((1, 14))), Failure::new(expected));
        for nowhere in [None, Some((0, 0)), Some((9, 1))] {
            assert_eq!(blame(nowhere), Failure::new("no x\n --> a.sql:2"));
        }
    }

    #[test]
    fn tokens_cover_any_text() {
        use rand::{RngExt, SeedableRng};
        let alphabet: Vec<char> = "'\"`$/*-;.\\eE1 \né😀".chars().collect();
        let mut random = rand::rngs::StdRng::seed_from_u64(7);
        for _ in 0..5000 {
            let pick = |_| alphabet[random.random_range(0..alphabet.len())];
            let text: String = (0..12).map(pick).collect();
            let joined: String = lexer::tokens(&text).map(|t| &text[t.span]).collect();
            assert_eq!(joined, text);
        }
    }
}
