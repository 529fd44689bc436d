//! The Python class of an operator, which checks a call's tensors and runs it.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::argument::{Kind, Parameter, Values};
use super::call::Call;
use super::signature::{Objects, Signature};
use crate::error::{catching_panics, refuse};
use crate::tensor::overlap::{InPlace, refuse_overlaps};
use crate::tensor::{Operand, Place, read};
use crate::torch::Torch;

type Function = for<'a> fn(&mut Call<'_>, &mut Values<'a>) -> PyResult<()>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Caller {
    Dispatcher,
    Direct,
    /// A direct caller that has just allocated `out`, of which autograd can thus have no copy.
    DirectWithNewOut,
}

/// An operation on tensors, which writes its results to some of them.
#[pyclass(frozen, module = "warpweld._native")]
pub(crate) struct Operator {
    signature: Signature,
    function: Function,
    /// If this is `None`, the function itself checks how the tensors overlap.
    in_place: Option<InPlace>,
}

/// Adds to the module's `OPERATORS` one that passes the struct `$arguments` to `$function`.
///
/// With `$in_place`, overlapping tensors are refused unless it allows them. Without it that is the task of
/// `$function`.
macro_rules! register {
    ($module:expr, $name:literal, $arguments:ty, $function:expr $(, $in_place:expr)?) => {
        $crate::operator::Operator::register(
            $module,
            $name,
            <$arguments as $crate::operator::Argument>::declare,
            |call, values| $function(call, $crate::operator::Argument::take_from(values, &mut 0)?),
            None$(.or(Some::<$crate::tensor::overlap::InPlace>($in_place)))?,
        )
    };
}
pub(crate) use register;

impl Operator {
    pub fn register(
        module: &Bound<'_, PyModule>,
        name: &'static str,
        declare: fn(&'static str, &mut Vec<Parameter>),
        function: Function,
        in_place: Option<InPlace>,
    ) -> PyResult<()> {
        let mut parameters = Vec::new();
        declare(name, &mut parameters);
        let signature = Signature::new(module.py(), name, parameters);
        module.getattr("OPERATORS")?.set_item(name, Self { signature, function, in_place })
    }

    /// Binds a call's arguments, and gives them to `run`.
    fn with_objects<'py, T>(
        &self,
        positional: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyDict>,
        run: impl FnOnce(&Objects<'py>) -> PyResult<T>,
    ) -> PyResult<T> {
        catching_panics(|| {
            let mut objects = Objects::new();
            self.signature.bind(&mut objects, positional, named)?;
            run(&objects)
        })
    }

    fn refuse_gradients(&self, py: Python<'_>, objects: &Objects<'_>) -> PyResult<()> {
        let torch = Torch::get(py)?;
        if torch.has_dual_level(py)? {
            for (parameter, tensor) in self.signature.tensors(objects) {
                if torch.has_tangent(tensor)? {
                    let problem = "has a tangent, which warpweld does not carry; detach it";
                    return Err(refuse(parameter.name, problem));
                }
            }
        }
        if !torch.is_grad_enabled(py)? {
            return Ok(());
        }
        for (parameter, tensor) in self.signature.tensors(objects) {
            if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
                let problem = "needs a gradient, which warpweld does not compute; make the call \
                               within `torch.no_grad()` or `torch.inference_mode()`";
                return Err(refuse(parameter.name, problem));
            }
        }
        Ok(())
    }

    /// Runs a call, and returns true. If the call is direct and the dispatcher must see it, it does
    /// nothing and returns false.
    fn run(&self, py: Python<'_>, objects: &Objects<'_>, caller: Caller) -> PyResult<bool> {
        let (torch, is_direct) = (Torch::get(py)?, caller != Caller::Dispatcher);
        if is_direct && torch.is_tracing(py)? {
            return Ok(false);
        }
        let mut operands: Vec<Operand> = Vec::with_capacity(objects.tensor_count());
        let mut first: Option<(&Bound<'_, PyAny>, Place)> = None;
        for (&Parameter { name, .. }, tensor) in self.signature.tensors(objects) {
            // A call in place gives its first tensor twice.
            if first.is_some_and(|(first, _)| first.is(tensor)) {
                operands.push(Operand { name, ..operands[0] });
                continue;
            }
            if torch.intercepts(name, tensor)? && is_direct {
                return Ok(false);
            }
            // SAFETY: the object is a tensor, which `objects` keeps alive.
            let place = match unsafe { read(torch, name, tensor, &mut operands) } {
                Err(_) if is_direct && tensor.getattr("is_meta")?.is_truthy()? => return Ok(false),
                other => other?,
            };
            let (_, first) = *first.get_or_insert((tensor, place));
            if place != first {
                return Err(on_two_devices((name, place), (operands[0].name, first)));
            }
        }
        let (_, place) = first.ok_or_else(|| PyTypeError::new_err("the call has no tensor"))?;
        self.refuse_gradients(py, objects)?;

        let is_written = |parameter: &Parameter| parameter.kind == Kind::Output;
        let written =
            || self.signature.tensors(objects).map(|(parameter, _)| is_written(parameter));
        if let Some(in_place) = self.in_place {
            refuse_overlaps(&operands, written(), in_place)?;
        }
        let launch = |call: &mut Call<'_>, operands: &[Operand<'static>]| {
            let (parameters, operands) = (&self.signature.parameters, operands.iter());
            (self.function)(call, &mut Values { parameters, objects: &objects.all, operands })?;
            let is_new = |name| caller == Caller::DirectWithNewOut && name == "out";
            let tensors = self.signature.tensors(objects);
            let written = tensors.filter(|(it, _)| is_written(it) && !is_new(it.name));
            torch.mark_written(py, written.map(|(_, tensor)| tensor))
        };
        // SAFETY: `objects` keeps the tensors alive, and all of them are at `place`.
        unsafe { Call::run(py, place, &operands, written(), launch) }.map(|()| true)
    }
}

fn on_two_devices<D: std::fmt::Display>(one: (&str, D), first: (&str, D)) -> PyErr {
    refuse(one.0, format!("is on {}, but `{}` is on {}", one.1, first.0, first.1))
}

#[pymethods]
impl Operator {
    /// The schema for `torch.library`, without the operator's name.
    #[getter]
    fn schema(&self) -> String {
        self.signature.schema()
    }

    /// Runs a call past PyTorch's dispatcher, or returns false if the dispatcher must see it.
    fn try_launch(
        &self,
        positional: &Bound<'_, PyTuple>,
        named: &Bound<'_, PyDict>,
        out_is_new: bool,
    ) -> PyResult<bool> {
        let caller = if out_is_new { Caller::DirectWithNewOut } else { Caller::Direct };
        self.with_objects(positional, named, |objects| self.run(named.py(), objects, caller))
    }

    /// Runs a call that the dispatcher has passed on.
    fn launch(&self, positional: &Bound<'_, PyTuple>, named: &Bound<'_, PyDict>) -> PyResult<()> {
        self.with_objects(positional, named, |objects| {
            self.run(named.py(), objects, Caller::Dispatcher).map(drop)
        })
    }

    /// Makes the checks of a traced call that its launch could no longer make.
    fn trace(&self, positional: &Bound<'_, PyTuple>, named: &Bound<'_, PyDict>) -> PyResult<()> {
        self.with_objects(positional, named, |objects| {
            let mut first = None;
            for (parameter, tensor) in self.signature.tensors(objects) {
                let own = (parameter.name, tensor.getattr("device")?);
                let first = first.get_or_insert_with(|| own.clone());
                if own.1.ne(&first.1)? {
                    return Err(on_two_devices(own, first.clone()));
                }
            }
            self.refuse_gradients(named.py(), objects)
        })
    }
}
