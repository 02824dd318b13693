//! A statement's text as the history keeps it: bounded, and without credentials.
//!
//! flightx takes no credentials in SQL, but people paste statements that were written for other
//! systems, and a refused statement is listed too. Its error tends to quote it, so whatever is hidden in
//! the one is hidden in the other. The text may be any garbage, so it is not parsed, only cut into pieces.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;

const MAX_BYTES: usize = 64 << 10;
const HIDDEN: &str = "***";
/// An error may quote only the start of a secret.
const SHORTEST_PART_BYTES: usize = 6;
const MOST_SECRETS: usize = 64;
const SECRET_WORDS: [&str; 10] = [
    "secret",
    "password",
    "token",
    "access_key",
    "account_key",
    "private_key",
    "api_key",
    "key_id",
    "credential",
    "connection_string",
];

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

/// A comment, a text in one of three kinds of quotes, which may be left open, a word, or a sign.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?s)--[^\n]*|/\*.*?\*/|[eE]'(?:[^'\\]|\\.|'')*'?|'(?:[^']|'')*'?|"(?:[^"]|"")*"?|\$\$.*?(?:\$\$|$)|[0-9A-Za-z_]+|=>|:=|[^ \t\r\n]"#,
    )
});
/// The user and password of a URL, or the signature of a signed one.
static IN_URL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"://([^:/'"]*:[^'" ]*)@|[?&](?i-u:[a-z-]*(?:signature|credential|token|sig))=([^&'" ]+)"#,
    )
});

pub struct Redacted {
    /// The start of a long one.
    pub text: String,
    /// Of a long one, each further word once, in lower case. They can still be searched for.
    pub later_words: String,
    secrets: Vec<String>,
}

impl Redacted {
    pub fn of(sql: &str) -> Self {
        let sql = sql.trim();
        let mut text = String::new();
        let mut secrets = Vec::new();
        let mut copied = 0;
        for place in secret_places(sql) {
            text += &sql[copied.min(place.start)..place.start];
            text += if place.start >= copied { HIDDEN } else { "" };
            copied = copied.max(place.end);
            if secrets.len() < MOST_SECRETS {
                secrets.push(
                    sql[place.start
                        ..sql.floor_char_boundary(place.end.min(place.start + MAX_BYTES))]
                        .to_owned(),
                );
            }
        }
        text += &sql[copied..];
        if text.len() <= MAX_BYTES {
            return Self { text, later_words: String::new(), secrets };
        }
        let (start, _) = text.split_at(text.floor_char_boundary(MAX_BYTES));
        let rest = &text[start.rfind(|c| !is_of_word(c)).unwrap_or(0)..];
        Self { text: format!("{start} ..."), later_words: words_from_the_end(rest), secrets }
    }

    /// `message` without the statement's secrets, as they were written or as an error would quote them.
    pub fn hide_in(&self, message: &str) -> String {
        let spellings = self.secrets.iter().flat_map(|secret| {
            let value = secret.replace("''", "'");
            let password = value.split_once(':').map(|(_, password)| password.to_owned());
            [secret.clone(), value.escape_debug().to_string(), value].into_iter().chain(password)
        });
        spellings.fold(message.to_owned(), |message, secret| without(&message, &secret))
    }
}

fn is_of_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// A statement is mostly long by a list, and what tells it from others comes after that.
fn words_from_the_end(text: &str) -> String {
    let mut seen = HashSet::new();
    let mut bytes = 0;
    let words =
        text.rsplit(|c| !is_of_word(c)).filter(|word| !word.is_empty() && seen.insert(*word));
    let fitting = words.take_while(|word| {
        bytes += word.len() + 1;
        bytes <= MAX_BYTES
    });
    fitting.collect::<Vec<_>>().join(" ").to_lowercase()
}

/// In order of their starts.
fn secret_places(sql: &str) -> Vec<Range<usize>> {
    let mut places = Vec::new();
    if sql.contains("://") {
        let found = IN_URL.captures_iter(sql).filter_map(|found| found.get(1).or(found.get(2)));
        places.extend(found.map(|secret| secret.range()));
    }
    if names_a_secret(sql) {
        places.extend(after_secret_words(sql));
    }
    places.sort_by_key(|place| place.start);
    places
}

fn names_a_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| text.contains(word))
}

fn after_secret_words(sql: &str) -> Vec<Range<usize>> {
    let is_comment = |piece: &str| piece.starts_with("--") || piece.starts_with("/*");
    let pieces = || PIECE.find_iter(sql).filter(|piece| !is_comment(piece.as_str()));
    let is_among = |count, words: &[&str]| {
        pieces()
            .take(count)
            .any(|piece| words.iter().any(|it| piece.as_str().eq_ignore_ascii_case(it)))
    };
    let is_query = is_among(1, &["SELECT", "WITH", "EXPLAIN"]) && !is_among(6, &["COPY", "CREATE"]);
    let defines_secret = (1..=5)
        .any(|count| is_among(count, &["SECRET"]) && !is_among(count, &["TABLE", "VIEW", "("]))
        && !is_query;
    let mut places = Vec::new();
    let mut follows_secret_word = false;
    let mut is_in_brackets = false;
    for piece in pieces() {
        let text = piece.as_str();
        let quote = ["'", "\"", "$$", "E'", "e'"].into_iter().find(|quote| text.starts_with(quote));
        let is_bare_value = defines_secret && is_in_brackets && text.starts_with(is_of_word);
        follows_secret_word = match (text, quote) {
            (_, Some(quote)) if follows_secret_word && (quote != "\"" || !is_query) => {
                let value = &text[quote.len()..];
                let value =
                    value.strip_suffix(quote.trim_start_matches(['E', 'e'])).unwrap_or(value);
                places.push(piece.start() + quote.len()..piece.start() + quote.len() + value.len());
                false
            }
            _ if follows_secret_word && is_bare_value => {
                let rest = &sql[piece.start()..];
                places.push(
                    piece.start()..piece.start() + rest.find([',', ')', ' ']).unwrap_or(rest.len()),
                );
                false
            }
            // In a query, `token = 'a'` is a condition on a column.
            ("=" | ",", _) => follows_secret_word && !is_query && !(defines_secret && text == ","),
            ("=>" | ":=" | ":", _) => follows_secret_word,
            (to, _) if to.eq_ignore_ascii_case("TO") => {
                follows_secret_word && is_among(1, &["SET"])
            }
            (_, Some(_)) => names_a_secret(text) && !is_query,
            (_, None) => names_a_secret(text),
        };
        is_in_brackets |= text == "(";
    }
    places
}

/// A short secret such as `x` counts only where it stands alone.
fn without(message: &str, secret: &str) -> String {
    let start = &secret[..secret.ceil_char_boundary(SHORTEST_PART_BYTES.min(secret.len()))];
    let start = start.to_ascii_lowercase();
    let lower = message.to_ascii_lowercase();
    let mut shown = String::new();
    let mut copied = 0;
    for (at, _) in lower.match_indices(&start).filter(|_| !start.is_empty()) {
        let alike = message[at..].chars().zip(secret.chars());
        let alike = alike.take_while(|(a, b)| a.eq_ignore_ascii_case(b));
        let end = at + alike.map(|(letter, _)| letter.len_utf8()).sum::<usize>();
        let is_alone =
            !message[..at].ends_with(is_of_word) && !message[end..].starts_with(is_of_word);
        if at >= copied
            && (is_alone || end - at == secret.len() && secret.len() >= SHORTEST_PART_BYTES)
        {
            shown = shown + &message[copied..at] + HIDDEN;
            copied = end;
        }
    }
    shown + &message[copied..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_hidden_and_data_is_not() {
        for (sql, shown) in [
            (
                "COPY t TO 'd' OPTIONS ('aws.secret_access_key' 'k', 'overwrite' 'true')",
                "COPY t TO 'd' OPTIONS ('aws.secret_access_key' '***', 'overwrite' 'true')",
            ),
            ("SET s3_session_token = 'k'", "SET s3_session_token = '***'"),
            ("SET s3_secret TO \"k\"", "SET s3_secret TO \"***\""),
            ("SELECT * FROM 's3://id:k/k@b/t'", "SELECT * FROM 's3://***@b/t'"),
            (
                "SELECT * FROM 'https://b/t?a=1&X-Amz-Signature=k'",
                "SELECT * FROM 'https://b/t?a=1&X-Amz-Signature=***'",
            ),
            ("SELECT * FROM f('t', secret => 'k')", "SELECT * FROM f('t', secret => '***')"),
            (
                "-- it's\nCREATE SECRET s (KEY_ID a/b, SECRET 'it''s', TOKEN $$k$$, REGION 'r')",
                "-- it's\nCREATE SECRET s (KEY_ID ***, SECRET '***', TOKEN $$***$$, REGION 'r')",
            ),
            ("CREATE SECRET (PASSWORD 'left open", "CREATE SECRET (PASSWORD '***"),
            ("SELECT 1 FROM t WHERE token = 'a'", "SELECT 1 FROM t WHERE token = 'a'"),
            ("CREATE TABLE t (token INT)", "CREATE TABLE t (token INT)"),
        ] {
            assert_eq!(Redacted::of(sql).text, shown);
        }
    }

    #[test]
    fn an_error_keeps_all_but_the_secrets() {
        let redacted = Redacted::of("CREATE SECRET (KEY_ID 'x', SECRET 'Open''Sesame/42')");
        let error = "syntax: expected x, got 'Open''Sesame/42', \"open'sesame/42\" or 'Open'Ses...";
        assert_eq!(redacted.hide_in(error), "syntax: expected ***, got '***', \"***\" or '***...");
    }

    #[test]
    fn the_end_of_a_long_statement_keeps_its_words() {
        let numbers: Vec<_> = (0..100_000).map(|number| number.to_string()).collect();
        let redacted = Redacted::of(&format!("SELECT 1 IN ({}) AS Needle", numbers.join(", ")));
        assert!(redacted.text.len() < 2 * MAX_BYTES && redacted.later_words.len() <= MAX_BYTES);
        assert!(redacted.later_words.starts_with("needle as 99999"));
    }
}
