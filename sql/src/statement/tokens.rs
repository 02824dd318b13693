//! Reading flightx's own words from sqlparser's tokens.
//!
//! Words such as EXCHANGE and BROADCAST are not among the parser's keywords, so these go by spelling.

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;

pub(super) fn invalid(message: impl Into<String>) -> DataFusionError {
    DataFusionError::Plan(message.into())
}

pub(super) fn is_at_end(parser: &mut Parser<'_>) -> bool {
    while parser.consume_token(&Token::SemiColon) {}
    parser.peek_token_ref().token == Token::EOF
}

pub(super) fn is_word(token: &Token, word: &str) -> bool {
    matches!(token, Token::Word(w) if w.quote_style.is_none() && w.value.eq_ignore_ascii_case(word))
}

/// Consumes `phrase` if it comes next. Its words need not be the parser's keywords.
pub(super) fn eat(parser: &mut Parser<'_>, phrase: &str) -> bool {
    let mut words = phrase.split(' ').enumerate();
    let found = words.all(|(ahead, word)| is_word(&parser.peek_nth_token_ref(ahead).token, word));
    phrase.split(' ').filter(|_| found).for_each(|_| parser.advance_token());
    found
}

pub(super) fn expect(parser: &mut Parser<'_>, phrase: &str) -> Result<()> {
    if eat(parser, phrase) { Ok(()) } else { Ok(parser.expected(phrase, parser.peek_token())?) }
}

/// The value of the first of `choices` that comes next.
pub(super) fn choose<T: Copy>(parser: &mut Parser<'_>, choices: &[(&str, T)]) -> Result<T> {
    if let Some((_, value)) = choices.iter().find(|(phrase, _)| eat(parser, phrase)) {
        return Ok(*value);
    }
    let phrases: Vec<_> = choices.iter().map(|(phrase, _)| *phrase).collect();
    Ok(parser.expected(&phrases.join(" or "), parser.peek_token())?)
}
