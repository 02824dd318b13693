//! One of DataFusion's aggregates, with further names and with sliding window frames.
//!
//! The work is passed on, so its results stay as they are. It must not rely on sorted input.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::utils::take_function_args;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, DistinctHandling, Documentation,
    GroupsAccumulator, Signature, Volatility,
};

use crate::sliding::Replay;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Adapted {
    inner: Arc<AggregateUDF>,
    name: String,
    aliases: Vec<String>,
    takes_within_group: bool,
    signature: Signature,
    reads_floats_as_text: bool,
}

impl Adapted {
    pub fn new(inner: Arc<AggregateUDF>, aliases: &[&str]) -> Self {
        Self {
            name: inner.name().to_owned(),
            aliases: aliases.iter().map(|alias| (*alias).to_owned()).collect(),
            takes_within_group: inner.supports_within_group_clause(),
            signature: inner.signature().clone(),
            reads_floats_as_text: false,
            inner,
        }
    }

    /// Under another name, which may be followed by WITHIN GROUP.
    pub fn ordered_set(name: &str, inner: Arc<AggregateUDF>) -> Self {
        Self { name: name.to_owned(), takes_within_group: true, ..Self::new(inner, &[]) }
    }

    /// For an aggregate of one argument that takes any type but floats.
    pub fn with_floats_as_text(self) -> Self {
        let signature = Signature::user_defined(Volatility::Immutable);
        Self { signature, reads_floats_as_text: true, ..self }
    }
}

impl AggregateUDFImpl for Adapted {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn supports_within_group_clause(&self) -> bool {
        self.takes_within_group
    }

    fn create_sliding_accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Replay::boxed(Arc::clone(&self.inner), &args)
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        if !self.reads_floats_as_text {
            return self.inner.coerce_types(types);
        }
        let [value] = take_function_args(&self.name, types)?;
        Ok(vec![if value.is_floating() { DataType::Utf8View } else { value.clone() }])
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.inner.return_type(types)
    }

    fn return_field(&self, fields: &[FieldRef]) -> Result<FieldRef> {
        self.inner.return_field(fields)
    }

    fn state_fields(&self, args: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.inner.state_fields(args)
    }

    fn accumulator(&self, args: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.inner.accumulator(args)
    }

    fn groups_accumulator_supported(&self, args: AccumulatorArgs) -> bool {
        self.inner.groups_accumulator_supported(args)
    }

    fn groups_accumulator_supported_for_types(
        &self,
        types: &[DataType],
        is_distinct: bool,
    ) -> Option<bool> {
        self.inner.inner().groups_accumulator_supported_for_types(types, is_distinct)
    }

    fn create_groups_accumulator(
        &self,
        args: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        self.inner.create_groups_accumulator(args)
    }

    /// `string_agg` demands sorted input, although it sorts by itself. That would rule out two calls
    /// with different orders in one query.
    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        match self.inner.order_sensitivity() {
            AggregateOrderSensitivity::HardRequirement => {
                AggregateOrderSensitivity::SoftRequirement
            }
            other => other,
        }
    }

    fn with_beneficial_ordering(
        self: Arc<Self>,
        _: bool,
    ) -> Result<Option<Arc<dyn AggregateUDFImpl>>> {
        Ok(Some(self))
    }

    fn default_value(&self, data_type: &DataType) -> Result<ScalarValue> {
        self.inner.default_value(data_type)
    }

    fn supports_null_handling_clause(&self) -> bool {
        self.inner.supports_null_handling_clause()
    }

    fn distinct_handling(&self) -> DistinctHandling {
        self.inner.inner().distinct_handling()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.inner.documentation()
    }
}
