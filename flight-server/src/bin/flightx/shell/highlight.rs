//! Colours SQL as it is typed, with the terminal's own palette so that it suits light and dark.

use nu_ansi_term::{Color, Style};
use reedline::StyledText;

use super::words;
use crate::script::lexer::{self, Kind};

pub(super) struct Highlighter;

impl reedline::Highlighter for Highlighter {
    fn highlight(&self, input: &str, _cursor: usize) -> StyledText {
        let mut styled = StyledText::new();
        for token in lexer::tokens(input) {
            let text = &input[token.span];
            let style = match token.kind {
                Kind::Word if words::is_keyword(text) => Color::Green.bold(),
                Kind::Command => Color::Green.normal(),
                Kind::String => Color::Yellow.normal(),
                Kind::Number => Color::Magenta.normal(),
                Kind::Comment => Style::new().dimmed(),
                Kind::Word | Kind::QuotedName | Kind::Space | Kind::Semicolon | Kind::Symbol => {
                    Style::new()
                }
            };
            styled.push((style, text.to_owned()));
        }
        styled
    }
}
