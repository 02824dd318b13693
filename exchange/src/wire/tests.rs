//! Messages through the framer and the assembler, against what prost writes.

use std::io::IoSlice;

use arrow::buffer::MutableBuffer;
use arrow_flight::FlightData;
use bytes::{Buf, Bytes};
use prost::Message as _;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::assembler::{Assembler, LargestChunk};
use super::framer::{Chunk, Framer};
use super::message::{ALIGNMENT, LONE_BYTES, Message, PREFIX_BYTES};

const SMALL_BYTES: usize = 8 << 10;

fn message(rng: &mut StdRng) -> Message {
    let header_bytes = rng.random_range(60..140);
    let mut piece = |bytes: usize| Bytes::from(vec![rng.random::<u8>(); bytes]);
    let (header, metadata) = (piece(header_bytes), piece(9));
    let sizes = [0, SMALL_BYTES, 64, 6400, LONE_BYTES, 128];
    let body = sizes.map(piece).into_iter().filter(|_| rng.random()).collect();
    let head = FlightData::new().with_data_header(header).with_app_metadata(metadata);
    Message { head: if rng.random_bool(0.9) { head } else { FlightData::new() }, body }
}

fn messages() -> impl Iterator<Item = Message> {
    let mut rng = StdRng::seed_from_u64(1);
    (0..100).map(move |_| message(&mut rng))
}

fn as_tonic_frames(message: Message) -> Vec<u8> {
    let framed_bytes = message.framed_bytes();
    let encoded = FlightData::from(message).encode_to_vec();
    assert_eq!(framed_bytes, PREFIX_BYTES + encoded.len());
    [&[0], &(encoded.len() as u32).to_be_bytes()[..], &encoded].concat()
}

fn chunks(messages: impl Iterator<Item = Message>) -> Vec<Chunk> {
    let mut framer = Framer::new(SMALL_BYTES);
    messages.for_each(|message| framer.push(message).unwrap());
    framer.flush();
    Vec::from_iter(std::iter::from_fn(|| framer.pop()))
}

#[test]
fn the_wire_is_what_prost_writes_however_much_a_write_takes() {
    let (mut rng, mut wire) = (StdRng::seed_from_u64(3), Vec::new());
    for mut chunk in chunks(messages()) {
        while chunk.has_remaining() {
            let mut slices = [IoSlice::new(&[]); 3];
            let count = chunk.chunks_vectored(&mut slices);
            assert_eq!(&*slices[0], chunk.chunk());
            let offered = Vec::from_iter(slices[..count].iter().flat_map(|slice| slice.to_vec()));
            let taken = rng.random_range(0..2 * offered.len()).min(offered.len());
            wire.extend_from_slice(&offered[..taken]);
            chunk.advance(taken);
        }
    }
    assert!(wire == Vec::from_iter(messages().flat_map(as_tonic_frames)));
}

#[test]
fn large_pieces_are_not_copied() {
    let messages = Vec::from_iter(messages());
    let pieces = messages.iter().flat_map(|message| &message.body);
    let large = Vec::from_iter(pieces.filter(|piece| piece.len() >= SMALL_BYTES).cloned());
    let pieces = |mut chunk: Chunk| std::iter::from_fn(move || chunk.pop());
    let sent = Vec::from_iter(chunks(messages.into_iter()).into_iter().flat_map(pieces));
    let was_sent = |piece: &Bytes| sent.iter().any(|other| other.as_ptr() == piece.as_ptr());
    assert!(large.len() > 10 && large.iter().all(was_sent));
}

#[test]
fn a_stream_keeps_nothing_of_what_it_has_sent() {
    let mut framer = Framer::new(SMALL_BYTES);
    let body = vec![Bytes::from(vec![7; SMALL_BYTES - 1]); 16];
    framer.push(Message { head: FlightData::new(), body }).unwrap();
    let mut chunk = framer.pop().unwrap();
    let copy = chunk.pop().unwrap();
    assert!(copy.len() > 15 * SMALL_BYTES && copy.is_unique());
}

#[test]
fn messages_cut_anywhere_come_out_whole_with_aligned_bodies() {
    let mut rng = StdRng::seed_from_u64(2);
    for longest in [30, 500, 200_000] {
        let mut wire = Bytes::from_iter(messages().flat_map(as_tonic_frames));
        let (mut assembler, mut found) = (Assembler::default(), Vec::new());
        while !wire.is_empty() {
            let mut chunk = wire.split_to(rng.random_range(1..=longest).min(wire.len()));
            while !chunk.is_empty() {
                found.extend(assembler.take(&mut chunk).unwrap());
            }
        }
        assert!(found == Vec::from_iter(messages().map(FlightData::from)));
        let bodies = found.iter().map(|data| &data.data_body).filter(|body| !body.is_empty());
        bodies.for_each(|body| assert_eq!(body.as_ptr().addr() % ALIGNMENT, 0));
    }
}

#[test]
fn a_large_message_stays_in_its_frame_only_where_that_aligns_it() {
    for (offset, stays) in [(9, true), (10, false)] {
        let (mut found, mut large) = (Vec::new(), 0);
        for mut chunk in chunks(messages().map(Message::aligned)) {
            let mut frame = MutableBuffer::from_len_zeroed(offset + chunk.remaining());
            chunk.copy_to_slice(&mut frame[offset..]);
            let frame = Bytes::from(arrow::buffer::Buffer::from(frame));
            let mut payload = frame.slice(offset..);
            while let Some(data) = Assembler::default().take(&mut payload).unwrap() {
                let is_large = PREFIX_BYTES + data.encoded_len() >= LONE_BYTES;
                let is_inside = frame.as_ptr_range().contains(&data.data_body.as_ptr());
                assert_eq!(is_inside, is_large && stays);
                assert!(!is_large || data.data_body.as_ptr().addr() % ALIGNMENT == 0);
                large += usize::from(is_large);
                found.push(data);
            }
        }
        assert!(large > 10);
        assert!(found == Vec::from_iter(messages().map(Message::aligned).map(FlightData::from)));
    }
}

#[test]
fn a_message_is_copied_if_another_stream_may_have_left_it_a_far_larger_buffer() {
    let largest = LargestChunk::default();
    let stays = |body_bytes: usize| {
        let wire = as_tonic_frames(FlightData::new().with_data_body(vec![7; body_bytes]).into());
        let start = wire.len().wrapping_neg() % ALIGNMENT;
        let mut frame = MutableBuffer::from_len_zeroed(start);
        frame.extend_from_slice(&wire);
        let frame = Bytes::from(arrow::buffer::Buffer::from(frame));
        let data = Assembler::new(largest.clone()).take(&mut frame.slice(start..)).unwrap();
        frame.as_ptr_range().contains(&data.unwrap().data_body.as_ptr())
    };
    let sizes = [LONE_BYTES, 8 * LONE_BYTES, 5 * LONE_BYTES, 3 * LONE_BYTES, LONE_BYTES];
    assert_eq!(sizes.map(stays), [true, true, true, false, false]);
}

#[test]
fn a_bad_prefix_or_message_is_refused() {
    let refusal = |wire: &'static [u8]| {
        Assembler::default().take(&mut Bytes::from(wire)).unwrap_err().to_string()
    };
    assert!(refusal(&[0, 255, 255, 255, 255]).contains("the limit is 268435456"));
    assert!(refusal(&[1, 0, 0, 0, 0]).contains("compressed"));
    assert!(refusal(&[0, 0, 0, 0, 2, 0x12, 9]).contains("garbled"));
}
