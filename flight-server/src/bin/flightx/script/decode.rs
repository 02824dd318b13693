//! Turns the bytes of a script into text with `\n` line ends, in whatever pieces they arrive.
//! It reads UTF-8, and UTF-16 with a byte order mark. It guesses no other encoding, because a wrong
//! guess would change the strings in a query without a word.

use encoding_rs::{DecoderResult, UTF_8};

/// How far back from where the decoder stops a malformed sequence can begin.
const LOOK_BACK_BYTES: usize = 6;

pub(super) struct Decoder {
    decoder: encoding_rs::Decoder,
    /// The last bytes that it has taken, for the message about a malformed character.
    recent: Vec<u8>,
    after_return: bool,
}

impl Default for Decoder {
    fn default() -> Self {
        // It switches to UTF-16 by itself if it meets that byte order mark.
        Self { decoder: UTF_8.new_decoder(), recent: Vec::new(), after_return: false }
    }
}

impl Decoder {
    /// Appends to `text`; no bytes mean the end. After an error, `text` ends where the fault is.
    pub(super) fn decode(&mut self, bytes: &[u8], text: &mut String) -> Result<(), String> {
        let too_long = || "the script is too long".to_owned();
        let room = self.decoder.max_utf8_buffer_length_without_replacement(bytes.len());
        let mut decoded = String::with_capacity(room.ok_or_else(too_long)?);
        let (outcome, taken) = self.decoder.decode_to_string_without_replacement(
            bytes,
            &mut decoded,
            bytes.is_empty(),
        );
        self.append(&decoded, text)?;
        self.recent.extend(&bytes[taken.saturating_sub(LOOK_BACK_BYTES)..taken]);
        self.recent.drain(..self.recent.len().saturating_sub(LOOK_BACK_BYTES));
        match outcome {
            DecoderResult::InputEmpty => Ok(()),
            DecoderResult::OutputFull => Err(too_long()),
            DecoderResult::Malformed(length, after) => {
                let first = self.recent.iter().nth_back(usize::from(length + after) - 1);
                let byte = first.copied().unwrap_or_default();
                let name = if self.decoder.encoding() == UTF_8 { "UTF-8" } else { "UTF-16" };
                Err(format!("byte 0x{byte:02X} is not valid {name}; save the script as UTF-8"))
            }
        }
    }

    fn append(&mut self, decoded: &str, text: &mut String) -> Result<(), String> {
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
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8], piece_bytes: usize) -> Result<String, String> {
        let mut decoder = Decoder::default();
        let mut text = String::new();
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
        assert!(decode(b"SELECT 'caf\xe9' AS x", 1).unwrap_err().contains("0xE9"));
        assert!(refusal(b"S\0E\0").contains("byte order mark"));
    }
}
