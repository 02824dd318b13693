//! `mode` and `percentile_disc`, which pick one of their values by how often each occurs.
//!
//! The accumulator counts the distinct values in a sorted map. Its keys are in Arrow's row format, whose
//! bytes sort like the values, so one implementation serves every type. The partial state is the list
//! of values and the list of their counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::utils::{SingleRowListArrayBuilder, take_function_args};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::{AggregateOrderSensitivity, format_state_name};
use datafusion::logical_expr::{Accumulator, AggregateUDFImpl, Signature, Volatility};
use datafusion::physical_expr::expressions::Literal;

use super::without_dictionary;

/// About what an entry of the map takes besides the bytes of its key.
const ENTRY_BYTES: usize = 56;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Pick {
    /// Of several, the one that sorts first.
    Commonest,
    /// The first with at least the given fraction of the values at or before it.
    Quantile,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Tallied {
    name: &'static str,
    signature: Signature,
    pick: Pick,
}

impl Tallied {
    pub fn new(name: &'static str, pick: Pick) -> Self {
        Self { name, signature: Signature::user_defined(Volatility::Immutable), pick }
    }

    fn fraction(&self, args: &AccumulatorArgs) -> Result<f64> {
        match args.exprs[1].downcast_ref::<Literal>().map(Literal::value) {
            Some(ScalarValue::Float64(Some(fraction @ 0.0..=1.0))) => Ok(*fraction),
            _ => plan_err!("the fraction of {} must be a constant from 0 to 1", self.name),
        }
    }
}

impl AggregateUDFImpl for Tallied {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        Ok(match self.pick {
            Pick::Commonest => {
                let [value] = take_function_args(self.name, types)?;
                vec![without_dictionary(value)]
            }
            Pick::Quantile => {
                let [value, _] = take_function_args(self.name, types)?;
                vec![without_dictionary(value), DataType::Float64]
            }
        })
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(self.coerce_types(types)?.swap_remove(0))
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let list = |part, item: &DataType| {
            let item = Field::new_list_field(item.clone(), true);
            Arc::new(Field::new_list(format_state_name(args.name, part), item, true))
        };
        Ok(vec![list("values", args.return_type()), list("counts", &DataType::Int64)])
    }

    fn supports_within_group_clause(&self) -> bool {
        true
    }

    /// The accumulator needs the direction of WITHIN GROUP, but no sorted input. DataFusion would drop
    /// the clause for an aggregate that calls itself insensitive.
    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Beneficial
    }

    fn with_beneficial_ordering(
        self: Arc<Self>,
        _: bool,
    ) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        let data_type = args.return_type().clone();
        let descending = args.order_bys.first().is_some_and(|sort| sort.options.descending);
        let order = SortOptions { descending, nulls_first: descending };
        let fraction = match self.pick {
            Pick::Commonest => None,
            Pick::Quantile => Some(self.fraction(&args)?),
        };
        Ok(Box::new(Tally {
            converter: RowConverter::new(vec![SortField::new_with_options(
                data_type.clone(),
                order,
            )])?,
            data_type,
            fraction,
            is_distinct: args.is_distinct,
            counts: BTreeMap::new(),
            key_bytes: 0,
        }))
    }
}

#[derive(Debug)]
struct Tally {
    data_type: DataType,
    converter: RowConverter,
    /// `None` for the mode.
    fraction: Option<f64>,
    is_distinct: bool,
    /// Invariant: every count is positive.
    counts: BTreeMap<Box<[u8]>, i64>,
    key_bytes: usize,
}

impl Tally {
    /// Changes the count of each value that is not NULL by `change(row)`.
    fn add(&mut self, values: &ArrayRef, change: &dyn Fn(usize) -> i64) -> Result<()> {
        let keys = self.converter.convert_columns(std::slice::from_ref(values))?;
        let nulls = values.logical_nulls();
        for (row, key) in keys.iter().enumerate() {
            if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) {
                continue;
            }
            let key = key.data();
            match self.counts.get_mut(key) {
                Some(count) if *count + change(row) > 0 => *count += change(row),
                Some(_) => {
                    self.counts.remove(key);
                    self.key_bytes -= key.len();
                }
                None => {
                    self.counts.insert(key.into(), change(row));
                    self.key_bytes += key.len();
                }
            }
        }
        Ok(())
    }

    fn decode(&self, keys: &mut dyn Iterator<Item = &[u8]>) -> Result<ArrayRef> {
        let parser = self.converter.parser();
        let columns = self.converter.convert_rows(keys.map(|key| parser.parse(key)))?;
        // The row format does not keep dictionaries inside lists and structs.
        Ok(cast(&columns[0], &self.data_type)?)
    }

    fn weighted(&self) -> impl Iterator<Item = (&[u8], i64)> {
        self.counts.iter().map(|(key, count)| (&**key, if self.is_distinct { 1 } else { *count }))
    }

    fn commonest(&self) -> Option<&[u8]> {
        self.weighted().min_by_key(|(_, count)| -count).map(|(key, _)| key)
    }

    fn quantile(&self, fraction: f64) -> Option<&[u8]> {
        let total = self.weighted().map(|(_, count)| count).sum::<i64>() as f64;
        // This is ceil(total * fraction), but for rounding: 0.07 of 100 values are 7, and not 8.
        let wanted = (total - (total - total * fraction).floor()) as i64;
        let mut seen = 0;
        self.weighted().find_map(|(key, count)| {
            seen += count;
            (seen >= wanted).then_some(key)
        })
    }
}

impl Accumulator for Tally {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.add(&arguments[0], &|_| 1)
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.add(&arguments[0], &|_| -1)
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        let values = self.decode(&mut self.counts.keys().map(|key| &**key))?;
        let counts = Arc::new(Int64Array::from_iter_values(self.counts.values().copied()));
        let list = |items| SingleRowListArrayBuilder::new(items).build_list_scalar();
        Ok(vec![list(values), list(counts)])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        let values = states[0].as_list::<i32>().iter().flatten();
        let counts = states[1].as_list::<i32>().iter().flatten();
        for (values, counts) in values.zip(counts) {
            let counts = counts.as_primitive::<Int64Type>();
            self.add(&values, &|row| counts.value(row))?;
        }
        Ok(())
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let picked = match self.fraction {
            Some(fraction) => self.quantile(fraction),
            None => self.commonest(),
        };
        match picked {
            Some(key) => ScalarValue::try_from_array(&self.decode(&mut [key].into_iter())?, 0),
            None => ScalarValue::try_new_null(&self.data_type),
        }
    }

    fn size(&self) -> usize {
        size_of_val(self) + self.converter.size() + self.key_bytes + self.counts.len() * ENTRY_BYTES
    }
}
