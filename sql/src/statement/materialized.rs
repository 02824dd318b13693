//! `AS [NOT] MATERIALIZED` in a WITH clause, which sqlparser reads only in its Postgres dialect.
//!
//! The words are taken out of the tokens, and put back into the syntax tree at the CTE that ends with
//! the same bracket.

use datafusion::common::Result;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{CteAsMaterialized, Query};
use datafusion::sql::sqlparser::tokenizer::{Span, Token, TokenWithSpan, Whitespace};

use super::tokens::is_word;
use crate::walk::{Pass, walk_statement};

/// Each with the place of its CTE's closing bracket.
pub(super) struct Choices(Vec<(Span, CteAsMaterialized)>);

impl Choices {
    pub fn take_from(tokens: &mut [TokenWithSpan]) -> Self {
        let mut choices = Vec::new();
        let mut words: Vec<_> =
            tokens.iter_mut().filter(|it| !matches!(it.token, Token::Whitespace(_))).collect();
        let mut open_brackets = Vec::new();
        for at in 0..words.len() {
            match words[at].token {
                Token::LParen => open_brackets.push(take_choice(&mut words, at)),
                Token::RParen => {
                    choices.extend(
                        open_brackets.pop().flatten().map(|choice| (words[at].span, choice)),
                    );
                }
                _ => {}
            }
        }
        Self(choices)
    }

    pub fn put_into(mut self, statement: &mut Statement) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { walk_statement(statement, &mut self) }
    }
}

/// Blanks the words before the bracket at `bracket`, if they are a choice.
fn take_choice(words: &mut [&mut TokenWithSpan], bracket: usize) -> Option<CteAsMaterialized> {
    let is_before = |back: usize, word| {
        bracket.checked_sub(back).is_some_and(|at| is_word(&words[at].token, word))
    };
    let next = &words.get(bracket + 1)?.token;
    // Otherwise it is a table's alias, with the names of its columns.
    let opens_query = *next == Token::LParen
        || ["SELECT", "WITH", "VALUES", "FROM"].iter().any(|word| is_word(next, word));
    let (choice, length) = match is_before(2, "NOT") {
        true => (CteAsMaterialized::NotMaterialized, 2),
        false => (CteAsMaterialized::Materialized, 1),
    };
    if !(is_before(1, "MATERIALIZED") && is_before(length + 1, "AS") && opens_query) {
        return None;
    }
    for word in &mut words[bracket - length..bracket] {
        word.token = Token::Whitespace(Whitespace::Space);
    }
    Some(choice)
}

impl Pass for Choices {
    fn enter_query(&mut self, query: &mut Query) -> Result<()> {
        for cte in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            let chosen = self.0.iter().find(|(end, _)| *end == cte.closing_paren_token.0.span);
            cte.materialized = chosen.map(|(_, choice)| *choice);
        }
        Ok(())
    }
}
