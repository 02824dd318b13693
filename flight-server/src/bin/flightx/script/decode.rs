//! Turns the bytes of a script into text with `\n` line ends, in whatever pieces they arrive.
//! It reads UTF-8, and UTF-16 with a byte order mark. It guesses no other encoding, because a wrong
//! guess would change the strings in a query without a word.

const LONGEST_CHARACTER_BYTES: usize = 4;

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    Utf16(fn([u8; 2]) -> u16),
}

#[derive(Default)]
pub(super) struct Decoder {
    encoding: Option<Encoding>,
    /// The start of a character whose end has not arrived.
    pending: Vec<u8>,
    after_return: bool,
}

impl Decoder {
    /// Appends to `text`; no bytes mean the end. After an error, `text` ends where the fault is.
    pub(super) fn decode(&mut self, bytes: &[u8], text: &mut String) -> Result<(), String> {
        let at_end = bytes.is_empty();
        self.pending.extend_from_slice(bytes);
        if self.encoding.is_none() && self.pending.len() < 2 && !at_end {
            return Ok(());
        }
        let encoding = *self.encoding.get_or_insert(match self.pending[..] {
            [0xff, 0xfe, ..] => Encoding::Utf16(u16::from_le_bytes),
            [0xfe, 0xff, ..] => Encoding::Utf16(u16::from_be_bytes),
            _ => Encoding::Utf8,
        });
        let (decoded, used_bytes, name) = match encoding {
            Encoding::Utf8 => {
                let chunk = self.pending.utf8_chunks().next();
                let valid = chunk.map_or("", |chunk| chunk.valid());
                (valid.to_owned(), valid.len(), "UTF-8")
            }
            Encoding::Utf16(unit) => {
                let units = self.pending.as_chunks().0.iter().copied().map(unit);
                let valid: String = char::decode_utf16(units).map_while(Result::ok).collect();
                let used_bytes = 2 * valid.encode_utf16().count();
                (valid, used_bytes, "UTF-16")
            }
        };
        self.pending.drain(..used_bytes);
        for c in decoded.chars() {
            match c {
                '\0' => return Err("a NUL byte: this is not text, or is UTF-16 without a byte order mark, or UTF-32; save the script as UTF-8".into()),
                '\u{feff}' if text.is_empty() => {}
                '\n' if self.after_return => {}
                '\r' => text.push('\n'),
                _ => text.push(c),
            }
            self.after_return = c == '\r';
        }
        match self.pending.first() {
            Some(byte) if at_end || self.pending.len() >= LONGEST_CHARACTER_BYTES => {
                Err(format!("byte 0x{byte:02X} is not valid {name}; save the script as UTF-8"))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8], piece_bytes: usize) -> Result<String, String> {
        let (mut decoder, mut text) = (Decoder::default(), String::new());
        for piece in bytes.chunks(piece_bytes).chain([&[][..]]) {
            decoder.decode(piece, &mut text)?;
        }
        Ok(text)
    }

    #[test]
    fn every_encoding_gives_the_same_text_in_pieces_of_any_size() {
        let saved = "\u{feff}SELECT\r\n'é😀'\r;\n\n";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect();
        let files: [Vec<u8>; 3] = [saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];
        for file in files {
            for piece_bytes in 1..=file.len() {
                assert_eq!(decode(&file, piece_bytes).unwrap(), "SELECT\n'é😀'\n;\n\n");
            }
        }
    }

    #[test]
    fn other_encodings_are_refused() {
        let refusal = |bytes| decode(bytes, 64).unwrap_err();
        assert!(refusal(b"SELECT 'caf\xe9' AS x").contains("0xE9 is not valid UTF-8"));
        assert!(refusal(b"SELECT 1 -- \xc3").contains("0xC3"));
        assert!(refusal(b"\xff\xfeS\0E").contains("not valid UTF-16"));
        assert!(refusal(b"\xff\xfe\x00\xd8A\0B\0").contains("not valid UTF-16"));
        assert!(refusal(b"S\0E\0").contains("byte order mark"));
    }
}
