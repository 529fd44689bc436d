//! An operator's parameters: their schema, and how a call's arguments are bound to them.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::argument::{Kind, MAX_PARAMETERS, Parameter};

pub(super) struct Signature {
    operator: &'static str,
    pub parameters: Vec<Parameter>,
    /// The parameters' interned names. A keyword in Python's source is one of these very objects.
    names: Vec<Py<PyString>>,
    /// The position of a name that has this [`hash`]. It spares most keywords the search.
    guesses: [u8; 256],
}

/// A call's object for each parameter.
pub(super) struct Objects<'py> {
    pub all: [Option<Bound<'py, PyAny>>; MAX_PARAMETERS],
    /// The parameters that take a tensor, and have been given an object.
    tensors: u64,
}

impl Objects<'_> {
    pub fn new() -> Self {
        Self { all: [const { None }; MAX_PARAMETERS], tensors: 0 }
    }

    pub fn tensor_count(&self) -> usize {
        self.tensors.count_ones() as usize
    }
}

fn hash<T>(name: &Bound<'_, T>) -> usize {
    // Objects are aligned to 16 bytes, and may be any multiple of that apart.
    (name.as_ptr().addr() as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_be_bytes()[0].into()
}

/// A parameter's name in the schema. PyTorch's compilers keep `out` for PyTorch's own functions.
fn in_schema(name: &str) -> &str {
    if name == "out" { "output" } else { name }
}

impl Signature {
    pub fn new(py: Python<'_>, operator: &'static str, parameters: Vec<Parameter>) -> Self {
        assert!(parameters.len() <= MAX_PARAMETERS, "{operator} has too many parameters");
        let (mut names, mut guesses) = (Vec::new(), [0; 256]);
        for (position, parameter) in parameters.iter().enumerate() {
            let name = PyString::intern(py, parameter.name);
            guesses[hash(&name)] = position as u8;
            names.push(name.unbind());
        }
        Self { operator, parameters, names, guesses }
    }

    /// The schema for `torch.library`, without the operator's name.
    pub fn schema(&self) -> String {
        let declare = |&Parameter { name, kind, is_optional }: &Parameter| {
            let name = in_schema(name);
            let kind = match kind {
                Kind::Input => "Tensor".into(),
                Kind::Output => format!("Tensor({name}!)"),
                Kind::Plain(kind) => kind.into(),
            };
            if is_optional { format!("{kind}? {name}=None") } else { format!("{kind} {name}") }
        };
        format!("({}) -> ()", Vec::from_iter(self.parameters.iter().map(declare)).join(", "))
    }

    fn position(&self, name: &Bound<'_, PyAny>) -> PyResult<usize> {
        let guess = self.guesses[hash(name)].into();
        if self.names.get(guess).is_some_and(|known: &Py<_>| known.is(name)) {
            return Ok(guess);
        }
        self.search(name)
    }

    #[cold]
    fn search(&self, name: &Bound<'_, PyAny>) -> PyResult<usize> {
        if let Some(position) = self.names.iter().position(|known| known.is(name)) {
            return Ok(position);
        }
        let name = name.cast::<PyString>()?.to_str()?;
        let position =
            self.parameters.iter().position(|it| [it.name, in_schema(it.name)].contains(&name));
        position.ok_or_else(|| PyTypeError::new_err(format!("{} takes no `{name}`", self.operator)))
    }

    /// Puts a call's arguments in `objects`. `None` leaves a parameter out.
    pub fn bind<'py>(
        &self,
        objects: &mut Objects<'py>,
        positional: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyDict>,
    ) -> PyResult<()> {
        let mut put = |position: usize, object: Bound<'py, PyAny>| {
            if !object.is_none() {
                let is_tensor = !matches!(self.parameters[position].kind, Kind::Plain(_));
                objects.tensors |= u64::from(is_tensor) << position;
                objects.all[position] = Some(object);
            }
        };
        for (position, object) in positional.iter().enumerate() {
            put(position, object);
        }
        for (name, object) in named {
            put(self.position(&name)?, object);
        }
        Ok(())
    }

    /// The tensors of a call, with their parameters.
    pub fn tensors<'a, 'py>(
        &'a self,
        objects: &'a Objects<'py>,
    ) -> impl Iterator<Item = (&'a Parameter, &'a Bound<'py, PyAny>)> {
        let mut rest = objects.tensors;
        std::iter::from_fn(move || {
            let position = (rest != 0).then(|| rest.trailing_zeros() as usize)?;
            rest &= rest - 1;
            Some((&self.parameters[position], objects.all[position].as_ref()?))
        })
    }
}
