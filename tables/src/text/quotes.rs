//! Follows the quotes of CSV, to know where a row ends and whether a value goes on after its closing quote.

#[derive(Clone, Copy)]
pub(super) struct Quotes {
    delimiter: u8,
    quote: u8,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    BeforeValue,
    /// A quote in the middle of a value without quotes is only a character.
    Bare,
    Inside,
    /// Or else it is the first of two quotes that stand for one.
    JustClosed,
}

impl Quotes {
    pub fn new(delimiter: u8, quote: u8) -> Self {
        Self { delimiter, quote, state: State::BeforeValue }
    }

    pub fn after_quote(delimiter: u8, quote: u8, has_opened: bool) -> Self {
        Self { delimiter, quote, state: if has_opened { State::Inside } else { State::JustClosed } }
    }

    pub fn is_outside_after(&mut self, byte: u8) -> bool {
        self.state = match self.state {
            State::Inside if byte == self.quote => State::JustClosed,
            State::Inside => State::Inside,
            State::BeforeValue | State::JustClosed if byte == self.quote => State::Inside,
            _ if [self.delimiter, b'\r', b'\n'].contains(&byte) => State::BeforeValue,
            _ => State::Bare,
        };
        self.state != State::Inside
    }

    /// Follows `bytes`, and says whether each closing quote among them ends its value.
    pub fn are_sound(&mut self, bytes: &[u8]) -> bool {
        let is_quiet = self.state != State::JustClosed && !bytes.contains(&self.quote);
        let followed = if is_quiet { &bytes[bytes.len().saturating_sub(1)..] } else { bytes };
        followed.iter().all(|&byte| {
            let was_closed = self.state == State::JustClosed;
            self.is_outside_after(byte);
            !(was_closed && self.state == State::Bare && byte != b' ')
        })
    }
}
