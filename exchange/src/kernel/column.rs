//! Sees every Arrow array as one of a dozen memory layouts, so that no other file lists the types.
//!
//! A column is downcast once per batch. Measuring, copying and hashing then go by its layout.

use std::ops::Range;

use arrow::array::{
    Array, ArrayRef, AsArray, GenericByteArray, GenericByteViewArray, GenericListArray,
    GenericListViewArray, OffsetSizeTrait, RunArray, UnionArray, downcast_dictionary_array,
    downcast_primitive_array, downcast_run_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, ScalarBuffer};
use arrow::datatypes::{ArrowNativeType, ByteArrayType, ByteViewType, DataType, RunEndIndexType};

use super::views::Views;

/// An array, borrowed and already downcast.
#[derive(Clone, Copy)]
pub(super) struct Column<'a> {
    pub layout: Layout<'a>,
    /// Present only if some row is null.
    pub nulls: Option<&'a NullBuffer>,
}

#[derive(Clone, Copy)]
pub(super) enum Layout<'a> {
    Null,
    Bits(&'a BooleanBuffer),
    /// Values, and the bytes in each.
    Fixed(&'a Buffer, usize),
    /// Offsets and data.
    Bytes(Ints<'a>, &'a Buffer),
    Views(Views<'a>),
    /// Offsets and items, also of a map.
    List(Ints<'a>, &'a dyn Array),
    ListView {
        offsets: Ints<'a>,
        sizes: Ints<'a>,
        items: &'a dyn Array,
    },
    /// Items per row, and the items.
    FixedList(usize, &'a dyn Array),
    Struct(&'a [ArrayRef]),
    Union(&'a UnionArray),
    /// Keys and values.
    Dictionary(Ints<'a>, &'a dyn Array),
    Runs(Runs<'a>),
}

impl<'a> Column<'a> {
    pub fn of(array: &'a dyn Array) -> Self {
        Self {
            layout: Layout::of(array),
            nulls: array.nulls().filter(|nulls| nulls.null_count() > 0),
        }
    }

    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.is_some_and(|nulls| nulls.is_null(row))
    }
}

impl<'a> Layout<'a> {
    fn of(array: &'a dyn Array) -> Self {
        match array.data_type() {
            DataType::Null => Self::Null,
            DataType::Boolean => Self::Bits(array.as_boolean().values()),
            DataType::FixedSizeBinary(_) => {
                let array = array.as_fixed_size_binary();
                Self::Fixed(array.values(), array.value_size())
            }
            DataType::Utf8 => Self::bytes(array.as_string::<i32>()),
            DataType::LargeUtf8 => Self::bytes(array.as_string::<i64>()),
            DataType::Binary => Self::bytes(array.as_binary::<i32>()),
            DataType::LargeBinary => Self::bytes(array.as_binary::<i64>()),
            DataType::Utf8View => Self::views(array.as_string_view()),
            DataType::BinaryView => Self::views(array.as_binary_view()),
            DataType::List(_) => Self::list(array.as_list::<i32>()),
            DataType::LargeList(_) => Self::list(array.as_list::<i64>()),
            DataType::Map(..) => {
                let array = array.as_map();
                Self::List(Ints::of(array.offsets().inner()), array.entries())
            }
            DataType::ListView(_) => Self::list_view(array.as_list_view::<i32>()),
            DataType::LargeListView(_) => Self::list_view(array.as_list_view::<i64>()),
            DataType::FixedSizeList(_, size) => {
                Self::FixedList(size.as_usize(), array.as_fixed_size_list().values())
            }
            DataType::Struct(_) => Self::Struct(array.as_struct().columns()),
            DataType::Union(..) => Self::Union(array.as_union()),
            DataType::Dictionary(..) => downcast_dictionary_array! {
                array => Self::Dictionary(Ints::of(array.keys().values()), array.values()),
                other => unreachable!("no array has the type {other}"),
            },
            DataType::RunEndEncoded(..) => downcast_run_array! {
                array => Self::runs(array),
                other => unreachable!("no array has the type {other}"),
            },
            _ => downcast_primitive_array! {
                array => Self::fixed(array.values()),
                other => unreachable!("no array has the type {other}"),
            },
        }
    }

    fn fixed<T: ArrowNativeType>(values: &'a ScalarBuffer<T>) -> Self {
        Self::Fixed(values.inner(), size_of::<T>())
    }

    fn bytes<T: ByteArrayType>(array: &'a GenericByteArray<T>) -> Self {
        Self::Bytes(Ints::of(array.offsets().inner()), array.values())
    }

    fn views<T: ByteViewType>(array: &'a GenericByteViewArray<T>) -> Self {
        Self::Views(Views { views: array.views(), data: array.data_buffers() })
    }

    fn list<O: OffsetSizeTrait>(array: &'a GenericListArray<O>) -> Self {
        Self::List(Ints::of(array.offsets().inner()), array.values())
    }

    fn list_view<O: OffsetSizeTrait>(array: &'a GenericListViewArray<O>) -> Self {
        Self::ListView {
            offsets: Ints::of(array.offsets()),
            sizes: Ints::of(array.sizes()),
            items: array.values(),
        }
    }

    fn runs<R: RunEndIndexType>(array: &'a RunArray<R>) -> Self {
        Self::Runs(Runs {
            ends: Ints::of(array.run_ends().inner()),
            offset: array.run_ends().offset(),
            values: array.values(),
        })
    }
}

/// Just the bytes of the rows of an array without children, apart from its nulls.
pub(crate) enum Flat<'a> {
    /// Values, and the bytes in each, rounded up.
    Values(Buffer, usize),
    Bytes {
        offsets: Buffer,
        data: Buffer,
    },
    Views {
        views: Buffer,
        data: &'a [Buffer],
    },
}

/// `None` for any other array, and for strings whose offsets would have to be renumbered from 0.
pub(crate) fn flat(array: &dyn Array) -> Option<Flat<'_>> {
    let first = |buffer: &Buffer, bytes| buffer.slice_with_length(0, bytes);
    Some(match Layout::of(array) {
        Layout::Bits(bits) => Flat::Values(first(&bits.sliced(), bits.len().div_ceil(8)), 1),
        Layout::Fixed(values, width) => Flat::Values(first(values, array.len() * width), width),
        Layout::Bytes(offsets, data) if offsets.get(0) == 0 => {
            let data = first(data, offsets.get(array.len()));
            Flat::Bytes { offsets: offsets.buffer.clone(), data }
        }
        Layout::Views(Views { views, data }) => Flat::Views { views: views.inner().clone(), data },
        _ => return None,
    })
}

/// Offsets, sizes, keys or run ends, of any integer type. Those that matter are never negative.
#[derive(Clone, Copy)]
pub(super) struct Ints<'a> {
    pub buffer: &'a Buffer,
    pub width: usize,
    /// The largest value of the type.
    pub max: usize,
}

impl<'a> Ints<'a> {
    pub fn of<T: ArrowNativeType>(values: &'a ScalarBuffer<T>) -> Self {
        let width = size_of::<T>();
        let unsigned_max = usize::try_from(u64::MAX >> (64 - 8 * width)).unwrap_or(usize::MAX);
        let signed = T::from_usize(unsigned_max).is_none();
        Self { buffer: values.inner(), width, max: unsigned_max >> usize::from(signed) }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> usize {
        Self::read(self.buffer, self.width, index)
    }

    #[inline(always)]
    pub fn read(bytes: &[u8], width: usize, index: usize) -> usize {
        match width {
            4 => u32::from_le_bytes(bytes.as_chunks().0[index]) as usize,
            1 => bytes[index].into(),
            2 => u16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            _ => u64::from_le_bytes(bytes.as_chunks().0[index]) as usize,
        }
    }

    /// What these offsets give to `row`.
    #[inline(always)]
    pub fn range(self, row: usize) -> Range<usize> {
        self.get(row)..self.get(row + 1)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Runs<'a> {
    pub ends: Ints<'a>,
    offset: usize,
    pub values: &'a dyn Array,
}

impl Runs<'_> {
    /// The run of each row. Neighbouring rows mostly share a run, and then need no search.
    pub fn find(self, rows: impl Iterator<Item = usize>) -> impl Iterator<Item = usize> {
        let mut run = 0;
        let mut covered = 0..0;
        rows.map(move |row| {
            let row = row + self.offset;
            if !covered.contains(&row) {
                let mut past = self.ends.buffer.len() / self.ends.width;
                run = 0;
                while run < past {
                    let middle = run.midpoint(past);
                    if self.ends.get(middle) <= row {
                        run = middle + 1;
                    } else {
                        past = middle;
                    }
                }
                covered = row..self.ends.get(run);
            }
            run
        })
    }
}

/// The rows of the union's child `type_id` that `rows` select.
pub(super) fn union_rows(
    union: &UnionArray,
    type_id: i8,
    rows: impl Iterator<Item = usize>,
) -> Vec<usize> {
    rows.filter(|&row| union.type_id(row) == type_id).map(|row| union.value_offset(row)).collect()
}
