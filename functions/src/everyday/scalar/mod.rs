//! Makes a DataFusion scalar function from a short description.
//!
//! A [`Function`] has one or more forms, each with the kinds of its arguments, the type of its result
//! and a kernel. The first form that fits the arguments' types is the one that runs, which is how
//! `date_add` serves three dialects. The kernel gets a [`Call`], whose arguments have been converted
//! to one Arrow type for each [`Kind`].

mod call;
mod kind;
mod memo;
mod moment;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
    Volatility,
};

pub(super) use call::{Call, Row};
pub(super) use kind::{Kind, sql_name};
pub(super) use memo::Memo;
pub(super) use moment::{Moment, out_of_range};

type Kernel = Arc<dyn Fn(&Call) -> Result<ArrayRef> + Send + Sync>;

/// The type of a form's result.
#[derive(Clone)]
pub(super) enum Returns {
    Always(DataType),
    Depending(fn(&[DataType]) -> DataType),
}

impl From<DataType> for Returns {
    fn from(data_type: DataType) -> Self {
        Self::Always(data_type)
    }
}

pub(super) fn text_list() -> DataType {
    DataType::List(Arc::new(Field::new_list_field(DataType::Utf8View, true)))
}

/// Lets every call through, so that the function itself can say what is wrong with it.
pub(super) fn any_arguments() -> Signature {
    let counts = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
    Signature::one_of(counts, Volatility::Immutable)
}

/// One way to call a function.
#[derive(Clone)]
struct Form {
    kinds: &'static [Kind],
    /// How many of `kinds` a call must give.
    required: usize,
    /// Whether the last kind may be given any number of times.
    repeats: bool,
    returns: Returns,
    kernel: Kernel,
}

impl Form {
    fn kind(&self, position: usize) -> Option<Kind> {
        let repeated = self.kinds.last().filter(|_| self.repeats);
        self.kinds.get(position).or(repeated).copied()
    }

    fn fits(&self, types: &[DataType]) -> bool {
        let accepts = |(position, given)| self.kind(position).is_some_and(|k| k.accepts(given));
        types.len() >= self.required && types.iter().enumerate().all(accepts)
    }

    /// Such as `(text, text[, integer])`.
    fn usage(&self) -> String {
        let (required, optional) = self.kinds.split_at(self.required);
        let required: Vec<_> = required.iter().map(|kind| kind.name()).collect();
        let optional: String = optional.iter().map(|kind| format!("[, {}]", kind.name())).collect();
        let more = if self.repeats { ", ..." } else { "" };
        format!("({}{optional}{more})", required.join(", "))
    }
}

#[derive(Clone)]
pub(super) struct Function {
    /// The first is the one that it goes by.
    names: &'static [&'static str],
    forms: Vec<Form>,
    signature: Signature,
}

impl Function {
    pub fn new(names: &'static [&'static str]) -> Self {
        Self { names, forms: Vec::new(), signature: any_arguments() }
    }

    pub fn form(
        mut self,
        kinds: &'static [Kind],
        returns: impl Into<Returns>,
        kernel: impl Fn(&Call) -> Result<ArrayRef> + Send + Sync + 'static,
    ) -> Self {
        self.forms.push(Form {
            kinds,
            required: kinds.len(),
            repeats: false,
            returns: returns.into(),
            kernel: Arc::new(kernel),
        });
        self
    }

    /// Makes the last `count` arguments of the latest form optional.
    pub fn optional(mut self, count: usize) -> Self {
        self.latest_form().required -= count;
        self
    }

    /// Lets the last argument of the latest form be given any number of times.
    pub fn repeating(mut self) -> Self {
        self.latest_form().repeats = true;
        self
    }

    fn latest_form(&mut self) -> &mut Form {
        self.forms.last_mut().expect("a form comes before its options")
    }

    /// A function of its own for each name, so that columns and errors show the name that was used.
    pub fn under_each_name(self) -> Vec<Arc<ScalarUDF>> {
        let named = |name| Self { names: std::slice::from_ref(name), ..self.clone() };
        self.names.iter().map(|name| Arc::new(ScalarUDF::from(named(name)))).collect()
    }

    fn form_for(&self, types: &[DataType]) -> Result<&Form> {
        self.forms.iter().find(|form| form.fits(types)).ok_or_else(|| {
            let given: Vec<_> = types.iter().map(sql_name).collect();
            let usages: Vec<_> = self.forms.iter().map(Form::usage).collect();
            let name = self.name();
            plan_datafusion_err!("{name} takes {}, not ({})", usages.join(" or "), given.join(", "))
        })
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        self.names[0]
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match &self.form_for(types)?.returns {
            Returns::Always(data_type) => data_type.clone(),
            Returns::Depending(choose) => choose(types),
        })
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let types: Vec<_> = args.args.iter().map(ColumnarValue::data_type).collect();
        let form = self.form_for(&types)?;
        let is_constant = args.args.iter().all(|arg| matches!(arg, ColumnarValue::Scalar(_)));
        let rows = if is_constant { 1 } else { args.number_rows };
        let mut call = Call::new(self.names[0], rows, args.return_type().clone());
        for (argument, kind) in args.args.into_iter().zip((0..).map_while(|at| form.kind(at))) {
            call.push(argument, kind)?;
        }
        let result = (form.kernel)(&call)?;
        if is_constant {
            return ScalarValue::try_from_array(&result, 0).map(ColumnarValue::Scalar);
        }
        Ok(ColumnarValue::Array(result))
    }
}

impl fmt::Debug for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        self.names == other.names
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.names.hash(state);
    }
}
