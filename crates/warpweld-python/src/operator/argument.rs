//! The types that an operator's arguments can have. One declaration gives both the schema and the parser.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::error::refuse;
use crate::tensor::{Input, Operand, Output};

/// The most parameters that an operator can have. A set of them is the bits of a `u64`.
pub(super) const MAX_PARAMETERS: usize = 52;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Input,
    Output,
    /// Anything but a tensor, with its type in a schema.
    Plain(&'static str),
}

/// One parameter of an operator. An optional one has the default `None`.
pub(crate) struct Parameter {
    pub name: &'static str,
    pub kind: Kind,
    pub is_optional: bool,
}

/// The values of a call, in the order of the parameters.
pub(crate) struct Values<'a> {
    pub(super) parameters: &'a [Parameter],
    pub(super) objects: &'a [Option<Bound<'a, PyAny>>; MAX_PARAMETERS],
    /// The tensors among the objects that have not been taken yet.
    pub(super) operands: std::slice::Iter<'a, Operand<'a>>,
}

/// A type that one parameter can have.
pub(crate) trait Value<'a>: Sized {
    const KIND: Kind;
    fn convert(object: &'a Bound<'a, PyAny>, values: &mut Values<'a>) -> PyResult<Self>;
}

macro_rules! tensor_values {
    ($($kind:ident),*) => {$(
        impl<'a> Value<'a> for $kind<'a> {
            const KIND: Kind = Kind::$kind;
            fn convert(_: &Bound<'a, PyAny>, values: &mut Values<'a>) -> PyResult<Self> {
                Ok(Self(values.operands.next().expect("each tensor has been read")))
            }
        }
    )*};
}

macro_rules! plain_values {
    ($($type:ty => $schema:literal),*) => {$(
        impl<'a> Value<'a> for $type {
            const KIND: Kind = Kind::Plain($schema);
            fn convert(object: &Bound<'a, PyAny>, _: &mut Values<'a>) -> PyResult<Self> {
                object.extract().map_err(Into::into)
            }
        }
    )*};
}

tensor_values!(Input, Output);
plain_values!(bool => "bool", f32 => "float", [f32; 2] => "float[]");
plain_values!(i32 => "SymInt", i64 => "SymInt", usize => "SymInt");

impl<'a> Value<'a> for &'a str {
    const KIND: Kind = Kind::Plain("str");
    fn convert(object: &'a Bound<'a, PyAny>, _: &mut Values<'a>) -> PyResult<Self> {
        object.cast::<PyString>()?.to_str()
    }
}

/// One parameter, or a struct of them.
pub(crate) trait Argument<'a>: Sized {
    fn declare(name: &'static str, parameters: &mut Vec<Parameter>);
    /// Takes the values from position `next` on. Once this is inlined, each position is a constant.
    fn take_from(values: &mut Values<'a>, next: &mut usize) -> PyResult<Self>;
}

#[cold]
fn unfit(parameter: &Parameter, object: &Bound<'_, PyAny>, error: PyErr) -> PyErr {
    refuse(parameter.name, format!("cannot be {object:?}: {error}"))
}

#[cold]
fn missing(parameter: &Parameter) -> PyErr {
    PyTypeError::new_err(format!("`{}` is missing", parameter.name))
}

impl<'a, T: Value<'a>> Argument<'a> for Option<T> {
    fn declare(name: &'static str, parameters: &mut Vec<Parameter>) {
        parameters.push(Parameter { name, kind: T::KIND, is_optional: true });
    }

    #[inline(always)]
    fn take_from(values: &mut Values<'a>, next: &mut usize) -> PyResult<Self> {
        let position = std::mem::replace(next, *next + 1);
        let Some(object) = &values.objects[position] else { return Ok(None) };
        match T::convert(object, values) {
            Ok(value) => Ok(Some(value)),
            Err(error) => Err(unfit(&values.parameters[position], object, error)),
        }
    }
}

impl<'a, T: Value<'a>> Argument<'a> for T {
    fn declare(name: &'static str, parameters: &mut Vec<Parameter>) {
        parameters.push(Parameter { name, kind: T::KIND, is_optional: false });
    }

    #[inline(always)]
    fn take_from(values: &mut Values<'a>, next: &mut usize) -> PyResult<Self> {
        let position = *next;
        Option::take_from(values, next)?.ok_or_else(|| missing(&values.parameters[position]))
    }
}

/// Declares a struct of arguments. Its fields become parameters in their order, and the fields of a
/// nested struct take its place. A schema needs the parameters that are not optional first.
macro_rules! arguments {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident<$a:lifetime> {
            $($(#[$about:meta])* $field_visibility:vis $field:ident: $type:ty),* $(,)?
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $name<$a> { $($(#[$about])* $field_visibility $field: $type),* }

        impl<$a> $crate::operator::Argument<$a> for $name<$a> {
            fn declare(_: &'static str, parameters: &mut Vec<$crate::operator::Parameter>) {
                $(<$type as $crate::operator::Argument<$a>>::declare(stringify!($field), parameters);)*
            }

            #[inline(always)]
            fn take_from(
                values: &mut $crate::operator::Values<$a>,
                next: &mut usize,
            ) -> pyo3::PyResult<Self> {
                Ok(Self { $($field: $crate::operator::Argument::take_from(values, next)?),* })
            }
        }
    };
}
pub(crate) use arguments;

/// The choice that the argument `name` names.
pub(crate) fn choose<T: Copy>(name: &str, text: &str, choices: &[(&str, T)]) -> PyResult<T> {
    let chosen = choices.iter().find(|(known, _)| *known == text);
    chosen.map(|&(_, choice)| choice).ok_or_else(|| {
        let known = Vec::from_iter(choices.iter().map(|(known, _)| *known)).join(", ");
        refuse(name, format!("is {text:?}, but must be one of {known}"))
    })
}

/// Two optional arguments, each with its name, of which neither means anything without the other.
pub(crate) fn together<A, B>(
    first: (&str, Option<A>),
    second: (&str, Option<B>),
) -> PyResult<Option<(A, B)>> {
    match (first, second) {
        ((_, Some(first)), (_, Some(second))) => Ok(Some((first, second))),
        ((_, None), (_, None)) => Ok(None),
        ((given, Some(_)), (missing, None)) | ((missing, None), (given, Some(_))) => {
            Err(refuse(missing, format!("is missing, but `{given}` needs it")))
        }
    }
}
