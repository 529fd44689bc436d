//! The Python class of a checked plan.

use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use warpweld::plan::{self, Builder, Collective, Reduction};

use super::options::value;
use crate::error::{raise, refuse};
use crate::operator::choose;
use crate::wait::interruptible;

/// Makes a built-in plan from the number of ranks, the number of blocks and the root.
type BuiltIn = fn(usize, usize, usize) -> Builder;

const BUILT_IN: &[(&str, BuiltIn)] = &[
    ("all_reduce", |ranks, blocks, _| Builder::all_reduce(ranks, blocks)),
    ("all_reduce_packets", |ranks, blocks, _| Builder::all_reduce_packets(ranks, blocks)),
    ("all_gather", |ranks, blocks, _| Builder::all_gather(ranks, blocks)),
    ("reduce_scatter", |ranks, blocks, _| Builder::reduce_scatter(ranks, blocks)),
    ("all_to_all", |ranks, blocks, _| Builder::all_to_all(ranks, blocks)),
    ("broadcast", Builder::broadcast),
];
const REDUCTIONS: &[(&str, Reduction)] =
    &[("sum", Reduction::Sum), ("min", Reduction::Min), ("max", Reduction::Max)];

#[pyclass(frozen, from_py_object, module = "warpweld._native")]
#[derive(Clone)]
pub(super) struct Plan(pub plan::Plan);

impl Plan {
    /// The checker can take seconds.
    fn checked(
        py: Python<'_>,
        check: impl FnOnce() -> warpweld::Result<plan::Plan> + Send + 'static,
    ) -> PyResult<Self> {
        interruptible(py, check)?.map(Self).map_err(raise)
    }
}

#[pymethods]
impl Plan {
    #[staticmethod]
    fn from_file(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        Self::checked(py, || plan::Plan::from_file(path))
    }

    #[staticmethod]
    fn from_json(py: Python<'_>, json: Vec<u8>) -> PyResult<Self> {
        Self::checked(py, move || plan::Plan::from_json(&json))
    }

    #[staticmethod]
    fn built_in(
        name: &str,
        numbers: [Bound<'_, PyAny>; 3],
        options: &Bound<'_, PyDict>,
    ) -> PyResult<Self> {
        let [ranks, blocks, root] = numbers;
        let make = choose("name", name, BUILT_IN)?;
        let mut builder =
            make(value("ranks", &ranks)?, value("blocks", &blocks)?, value("root", &root)?);
        for (option, given) in options.iter().filter(|(_, given)| !given.is_none()) {
            builder = match option.extract()? {
                option @ "in_place" => builder.in_place(value(option, &given)?),
                option @ "reduction" => builder.reduction(choose(
                    option,
                    &value::<String>(option, &given)?,
                    REDUCTIONS,
                )?),
                option @ "message_sizes" => {
                    let [least, greatest] = value(option, &given)?;
                    builder.message_sizes(least..=greatest)
                }
                option => return Err(PyTypeError::new_err(format!("{name} takes no `{option}`"))),
            };
        }
        let made = Self::checked(options.py(), || plan::Plan::new(builder))?;
        let reduces =
            matches!(made.0.collective(), Collective::AllReduce | Collective::ReduceScatter);
        if !reduces && options.get_item("reduction")?.is_some_and(|given| !given.is_none()) {
            return Err(refuse("reduction", format!("is given, but {name} reduces nothing")));
        }
        Ok(made)
    }

    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn collective(&self) -> String {
        self.0.collective().to_string()
    }

    #[getter]
    fn ranks(&self) -> usize {
        self.0.ranks()
    }

    #[getter]
    fn is_in_place(&self) -> bool {
        self.0.is_in_place()
    }

    #[getter]
    fn is_result_checked(&self) -> bool {
        self.0.is_result_checked()
    }

    #[getter]
    fn message_sizes(&self) -> (u64, u64) {
        self.0.message_sizes().into_inner()
    }
}
