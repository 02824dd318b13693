//! DoGet tickets: `name/3` and `name/3?from=1000` for any Flight client, and
//! `name/3?page=0&window=1048576` for an exchange client.

use std::fmt;

use super::Compression;
use crate::{Error, Result};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub name: String,
    pub lane: usize,
    /// The rows that a plain reader skips.
    pub from_row: u64,
    pub resume: Option<Resume>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Resume {
    pub page: u64,
    pub window_bytes: usize,
    pub compression: Compression,
}

impl Ticket {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let garbled = |why: &str| {
            let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(100)]);
            Error::invalid(format!("the ticket {shown:?} is not of the form NAME/PARTITION: {why}"))
        };
        let text = std::str::from_utf8(bytes).map_err(|_| garbled("it is not UTF-8"))?;
        // From the right, so that a name may hold any character.
        let (name, rest) = text.rsplit_once('/').ok_or_else(|| garbled("it has no '/'"))?;
        let (lane, options) = rest.split_once('?').map_or((rest, None), |(l, o)| (l, Some(o)));
        let lane = number(lane).ok_or_else(|| garbled("the partition is not a number"))?;
        let mut ticket = Self { name: name.to_owned(), lane, from_row: 0, resume: None };
        match options.map(|options| (options, options.strip_prefix("from="))) {
            Some((_, Some(row))) => {
                ticket.from_row =
                    number(row).ok_or_else(|| garbled("from takes a row's number"))?;
            }
            Some((options, None)) => {
                ticket.resume = Some(Resume::parse(options).map_err(|why| garbled(&why))?);
            }
            None => {}
        }
        Ok(ticket)
    }
}

impl Resume {
    fn parse(options: &str) -> std::result::Result<Self, String> {
        let mut page = None;
        let mut window = None;
        let mut compression = Compression::None;
        for option in options.split('&') {
            match option.split_once('=') {
                Some(("page", value)) => page = number(value),
                Some(("window", value)) => window = number(value),
                Some(("compression", value)) => {
                    compression = value.parse().map_err(|_| "the compression is unknown")?;
                }
                _ => {
                    return Err(
                        "its options are page, window and compression, or else from".to_owned()
                    );
                }
            }
        }
        let (page, window_bytes) = page.zip(window).ok_or("page and window must be numbers")?;
        Ok(Self { page, window_bytes, compression })
    }
}

fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.name, self.lane)?;
        match self.resume {
            Some(Resume { page, window_bytes, compression }) => {
                write!(f, "?page={page}&window={window_bytes}&compression={compression}")
            }
            None if self.from_row > 0 => write!(f, "?from={}", self.from_row),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow_flight::Action;
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::wire::Marker;
    use crate::wire::action::{ACTIONS, LaneAction};

    #[test]
    fn names_may_hold_slashes_and_question_marks() {
        let ticket = Ticket::parse("a/b?c/12".as_bytes()).unwrap();
        assert_eq!(ticket, Ticket { name: "a/b?c".into(), lane: 12, from_row: 0, resume: None });
    }

    #[test]
    fn garbled_tickets_say_what_is_wrong() {
        for (ticket, why) in [
            (&b"orders"[..], "no '/'"),
            (b"orders/-1", "not a number"),
            (b"orders/+1", "not a number"),
            (b"orders/99999999999999999999999", "not a number"),
            (b"\xff/0", "not UTF-8"),
            (b"orders/0?from=-1", "a row's number"),
            (b"orders/0?page=1", "page and window"),
            (b"orders/0?page=1&window=2&x=3", "its options are"),
        ] {
            let message = Ticket::parse(ticket).unwrap_err().to_string();
            assert!(message.contains(why), "{message}");
        }
    }

    /// Whatever parses must survive a round trip, and nothing may panic.
    #[test]
    fn mutated_tickets_and_actions_are_parsed_or_refused() {
        let seeds: [&[u8]; 3] = [
            b"orders/3?page=7&window=1048576&compression=lz4",
            br#"{"name":"orders","partition":3,"page":7,"window":1048576}"#,
            br#"{"page":{"number":7,"rows":8192,"prompt":true}}"#,
        ];
        let mut rng = StdRng::seed_from_u64(1);
        let mut parsed = 0;
        for round in 0..60_000 {
            let mut bytes = seeds[round % 3].to_vec();
            for _ in 0..rng.random_range(1..4) {
                let at = rng.random_range(0..bytes.len());
                match rng.random_range(0..3) {
                    0 => bytes[at] = rng.random(),
                    1 => drop(bytes.remove(at)),
                    _ => bytes.insert(at, bytes[rng.random_range(0..bytes.len())]),
                }
            }
            if let Ok(ticket) = Ticket::parse(&bytes) {
                assert_eq!(Ticket::parse(ticket.to_string().as_bytes()).unwrap(), ticket);
                parsed += 1;
            }
            if let Ok(marker) = Marker::decode(&bytes) {
                assert_eq!(Marker::decode(&marker.encode()).unwrap(), marker);
            }
            for (kind, _) in ACTIONS {
                if let Some(Ok(actions)) = LaneAction::decode(&Action::new(kind, bytes.clone())) {
                    let batch = LaneAction::encode_batch(actions.iter());
                    assert_eq!(LaneAction::decode(&batch), Some(Ok(actions)));
                }
            }
        }
        assert!(parsed > 1000);
    }
}
