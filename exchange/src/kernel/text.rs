//! Validates the string views of a peer's page a column at a time.
//!
//! Arrow checks each string alone, which takes longer than moving it across a socket. So such columns
//! are read unchecked, and pass here if they are well formed and ASCII. All others get Arrow's checks.

use std::hint::select_unpredictable;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use arrow::error::ArrowError;
use arrow::ipc::reader::RecordBatchDecoder;
use arrow_data::UnsafeFlag;

use super::views::INLINE_BYTES;

/// Reads and validates `columns`, which must be string views. It may panic on a malformed header.
pub(crate) fn read_text<'a>(
    decoder: RecordBatchDecoder<'a>,
    columns: &'a [usize],
) -> Result<Vec<ArrayRef>, ArrowError> {
    let mut unchecked = UnsafeFlag::new();
    // SAFETY: building a view array reads no value, and asserts that its views and its bitmap are
    // long enough. The arrays are then only taken apart.
    unsafe { unchecked.set(true) };
    let decoder = decoder.with_projection(Some(columns)).with_skip_validation(unchecked);
    let batch = decoder.read_record_batch()?;
    let validate = |column: &ArrayRef| Ok(Arc::new(validated(column.as_string_view())?) as _);
    batch.columns().iter().map(validate).collect()
}

fn validated(claimed: &StringViewArray) -> Result<StringViewArray, ArrowError> {
    let nulls = claimed.nulls().map(|nulls| NullBuffer::new(nulls.inner().clone()));
    if nulls.as_ref().map_or(0, NullBuffer::null_count) != claimed.null_count() {
        return Err(ArrowError::IpcError("a column's count of nulls is wrong".to_owned()));
    }
    let (views, data, _) = claimed.clone().into_parts();
    if !is_well_formed_ascii(&views, &data) {
        return StringViewArray::try_new(views, data, nulls);
    }
    // SAFETY: that was all that Arrow asks of a view, and any run of ASCII is UTF-8.
    Ok(unsafe { StringViewArray::new_unchecked(views, data, nulls) })
}

/// By length, the bits that a view must not have. An inline one has neither padding nor a byte's
/// highest bit. A long one is forbidden the bits of its length, which is how it gets noticed.
static FORBIDDEN: [[u32; 4]; 14] = {
    let mut masks = [[u32::MAX, 0, 0, 0]; 14];
    let mut len = 0;
    while len <= INLINE_BYTES as usize {
        let mask = u128::from_le_bytes([0x80; 16]) | u128::MAX << 31 << (8 * len) << 1;
        masks[len] = [0, (mask >> 32) as u32, (mask >> 64) as u32, (mask >> 96) as u32];
        len += 1;
    }
    masks
};

fn is_well_formed_ascii(views: &ScalarBuffer<u128>, data: &[Buffer]) -> bool {
    // As four words, a view is one vector register.
    let views = views.inner().typed_data::<u32>().as_chunks::<4>().0;
    let mut found = [0; 4];
    for view in views {
        let forbidden = FORBIDDEN[view[0].min(INLINE_BYTES + 1) as usize];
        found = std::array::from_fn(|word| found[word] | view[word] & forbidden[word]);
    }
    let [long, stray_bits @ ..] = found;
    stray_bits == [0; 3] && (long == 0 || long_strings_are_ascii(views, data))
}

fn long_strings_are_ascii(views: &[[u32; 4]], data: &[Buffer]) -> bool {
    data.iter().all(|data| data.is_ascii())
        && match data {
            // As in every page that the kernel has built.
            [only] => long_strings_lie_in(views, |index| (index == 0).then_some(only)),
            _ => long_strings_lie_in(views, |index| Some(data.get(index)?)),
        }
}

fn long_strings_lie_in<'a>(views: &[[u32; 4]], data: impl Fn(usize) -> Option<&'a [u8]>) -> bool {
    let is_long = |view: &&[u32; 4]| view[0] > INLINE_BYTES;
    let Some(first) = views.iter().find(is_long) else { return true };
    let is_in_data = |&[len, prefix, index, offset]: &[u32; 4]| {
        let text = data(index as usize).and_then(|d| d.get(offset as usize..)?.get(..len as usize));
        text.and_then(<[u8]>::first_chunk) == Some(&prefix.to_le_bytes())
    };
    // Short and long strings often alternate at random, so a short one checks `first` once more.
    views.iter().all(|view| is_in_data(select_unpredictable(is_long(&view), view, first)))
}

#[cfg(test)]
mod tests {
    use arrow::array::StringViewBuilder;

    use super::*;

    #[test]
    fn nothing_passes_that_arrow_would_refuse() {
        [(40, false), (400, true)].into_iter().for_each(flip_every_bit);
    }

    fn flip_every_bit((block_bytes, in_one_buffer): (u32, bool)) {
        let mut builder = StringViewBuilder::new().with_fixed_block_size(block_bytes);
        (0..20)
            .for_each(|len| builder.append_value(&"abcdefghijklmnopqrstuvwxyz"[len / 4..][..len]));
        let (views, data, _) = builder.finish().into_parts();
        assert!((data.len() == 1) == in_one_buffer && is_well_formed_ascii(&views, &data));
        let mut verdicts = [0, 0];
        let mut compare = |views: Vec<u128>, data: Vec<Buffer>| {
            let views = ScalarBuffer::from(views);
            let passes = is_well_formed_ascii(&views, &data);
            let by_arrow = StringViewArray::try_new(views, data, None);
            assert_eq!(passes, by_arrow.is_ok());
            verdicts[usize::from(passes)] += 1;
        };
        for bit in 0..128 * views.len() {
            let mut views = views.to_vec();
            views[bit / 128] ^= 1 << (bit % 128);
            compare(views, data.to_vec());
        }
        for bit in 0..8 * data[0].len() {
            let mut first = data[0].to_vec();
            first[bit / 8] ^= 1 << (bit % 8);
            compare(views.to_vec(), [&[first.into()], &data[1..]].concat());
        }
        compare(views.to_vec(), Vec::new());
        assert!(verdicts[0] > 500 && verdicts[1] > 500, "{verdicts:?}");
    }

    #[test]
    fn other_text_passes_through_arrow() {
        let text = StringViewArray::from_iter([Some("é"), None, Some("thirteen bytés")]);
        assert_eq!(validated(&text).unwrap(), text);
    }
}
