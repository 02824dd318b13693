//! Walks the types inside lists, structs and maps, so that callers need not tell those apart.

use std::sync::Arc;

use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::FieldRef;

/// The fields directly inside a type, in the order of an array's children.
pub(crate) fn children(data_type: &DataType) -> &[FieldRef] {
    match data_type {
        Struct(fields) => fields,
        List(item) | LargeList(item) | FixedSizeList(item, _) | Map(item, _) => {
            std::slice::from_ref(item)
        }
        ListView(item) | LargeListView(item) => std::slice::from_ref(item),
        _ => &[],
    }
}

/// `field`, with each of its [`children`] replaced.
pub(crate) fn map_children(
    field: &FieldRef,
    mut change: impl FnMut(&FieldRef) -> FieldRef,
) -> FieldRef {
    let data_type = match field.data_type() {
        Struct(fields) => Struct(fields.iter().map(change).collect()),
        List(item) => List(change(item)),
        LargeList(item) => LargeList(change(item)),
        FixedSizeList(item, size) => FixedSizeList(change(item), *size),
        ListView(item) => ListView(change(item)),
        LargeListView(item) => LargeListView(change(item)),
        Map(entries, is_sorted) => Map(change(entries), *is_sorted),
        _ => return Arc::clone(field),
    };
    with_type(field, data_type)
}

/// `field`, with each type in it that has no children replaced.
pub(crate) fn map_leaves(field: &FieldRef, change: &dyn Fn(&DataType) -> DataType) -> FieldRef {
    match children(field.data_type()) {
        [] => with_type(field, change(field.data_type())),
        _ => map_children(field, |child| map_leaves(child, change)),
    }
}

pub(crate) fn with_type(field: &FieldRef, data_type: DataType) -> FieldRef {
    match *field.data_type() == data_type {
        true => Arc::clone(field),
        false => Arc::new(field.as_ref().clone().with_data_type(data_type)),
    }
}
