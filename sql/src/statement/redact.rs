//! A statement's text as the history keeps it: bounded, and without credentials.
//!
//! flightx takes no credentials in SQL, but people paste statements that were written for other
//! systems, and a refused statement is listed too.

const MAX_BYTES: usize = 64 << 10;
const SECRET_WORDS: [&str; 5] = ["secret", "password", "token", "access_key", "key_id"];

pub fn for_display(sql: &str) -> String {
    let kept = sql[..sql.floor_char_boundary(MAX_BYTES)].trim();
    let first = kept.split(|c: char| !c.is_ascii_alphabetic()).next().unwrap_or_default();
    let is_query =
        ["SELECT", "WITH", "EXPLAIN"].iter().any(|word| first.eq_ignore_ascii_case(word));
    let mut pieces = Vec::new();
    let mut follows_secret_word = false;
    for (index, piece) in kept.split('\'').enumerate() {
        let is_literal = index % 2 == 1;
        let is_hidden = is_literal && follows_secret_word;
        pieces.push(if is_hidden { "***".to_owned() } else { without_userinfo(piece) });
        let mut words = piece.split(|c: char| !c.is_alphanumeric() && c != '_');
        if let Some(last) = words.rfind(|word| !word.is_empty()).map(str::to_ascii_lowercase) {
            let is_secret_word = SECRET_WORDS.iter().any(|word| last.contains(word));
            follows_secret_word = is_secret_word && !is_query && !is_hidden;
        }
    }
    pieces.join("'") + if sql.len() > MAX_BYTES { " ..." } else { "" }
}

fn without_userinfo(text: &str) -> String {
    match text.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?))) {
        Some((scheme, (user, place))) if user.contains(':') => format!("{scheme}://***@{place}"),
        _ => text.to_owned(),
    }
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
            ("SELECT * FROM 's3://id:k/k@b/t'", "SELECT * FROM 's3://***@b/t'"),
            ("SELECT 1 FROM t WHERE token = 'a'", "SELECT 1 FROM t WHERE token = 'a'"),
        ] {
            assert_eq!(for_display(sql), shown);
        }
    }
}
