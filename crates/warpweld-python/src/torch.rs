//! The few functions and types of PyTorch that a call needs, each looked up once.

use std::ffi::c_void;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

pub(crate) struct Torch {
    module: Py<PyModule>,
    pub tensor: Py<PyType>,
    parameter: Py<PyAny>,
    /// The `__torch_dispatch__` of a type that intercepts nothing.
    plain_dispatch: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    forward_ad: Py<PyModule>,
    /// That module's variables. A lookup here is faster than `getattr`.
    forward_ad_globals: Py<PyDict>,
    dispatch_modes: Py<PyAny>,
    is_jit_tracing: Py<PyAny>,
    increment_version: Py<PyAny>,
    /// Only a PyTorch that is built for CUDA has this function.
    current_stream: PyOnceLock<Py<PyAny>>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            let (native, tensor) = (module.getattr("_C")?, module.getattr("Tensor")?);
            let function = |name| native.getattr(name).map(Bound::unbind);
            let forward_ad = py.import("torch.autograd.forward_ad")?;
            Ok(Self {
                parameter: module.getattr("nn")?.getattr("Parameter")?.unbind(),
                plain_dispatch: tensor.getattr("__torch_dispatch__")?.unbind(),
                tensor: tensor.cast_into()?.unbind(),
                is_grad_enabled: function("is_grad_enabled")?,
                forward_ad_globals: forward_ad.dict().unbind(),
                forward_ad: forward_ad.unbind(),
                dispatch_modes: function("_len_torch_dispatch_stack")?,
                is_jit_tracing: function("_is_tracing")?,
                increment_version: function("_increment_version")?,
                current_stream: PyOnceLock::new(),
                module: module.unbind(),
            })
        })
    }

    pub fn attribute<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        self.module.bind(py).getattr(name)
    }

    /// Whether a dispatch mode or a tracer wants to see this thread's operators.
    pub fn is_tracing(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.dispatch_modes.bind(py).call0()?.is_truthy()?
            || self.is_jit_tracing.bind(py).call0()?.is_truthy()?)
    }

    /// Whether a tensor's type wants to see its operators, as those of fake and distributed tensors do.
    /// It refuses an argument that is no tensor.
    pub fn intercepts(&self, name: &str, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, class) = (tensor.py(), tensor.get_type());
        if class.is(&self.tensor) || class.is(&self.parameter) {
            return Ok(false);
        }
        if !class.is_subclass(self.tensor.bind(py))? {
            let class = class.name()?;
            return Err(PyTypeError::new_err(format!("`{name}` is a {class}, not a tensor")));
        }
        Ok(!class.getattr(intern!(py, "__torch_dispatch__"))?.is(&self.plain_dispatch))
    }

    pub fn is_grad_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    /// Whether forward-mode differentiation is on. `torch.no_grad()` does not turn it off.
    pub fn has_dual_level(&self, py: Python<'_>) -> PyResult<bool> {
        let level =
            self.forward_ad_globals.bind(py).as_any().get_item(intern!(py, "_current_level"))?;
        Ok(level.extract::<i64>()? >= 0)
    }

    pub fn has_tangent(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let parts = self.forward_ad.bind(tensor.py()).call_method1("unpack_dual", (tensor,))?;
        Ok(!parts.getattr("tangent")?.is_none())
    }

    /// Tells autograd that these tensors have changed, so that it refuses a saved copy of them.
    pub fn mark_written<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        tensors: impl Iterator<Item = &'a Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        // An inference tensor has no version, and asking that is several times as fast as the increment.
        let mut versioned = Vec::new();
        for tensor in tensors {
            if !tensor.call_method0(intern!(py, "is_inference"))?.is_truthy()? {
                versioned.push(tensor);
            }
        }
        if !versioned.is_empty() {
            self.increment_version.bind(py).call1((PyTuple::new(py, versioned)?,))?;
        }
        Ok(())
    }

    /// This thread's current `CUstream` on a GPU.
    pub fn current_stream(&self, py: Python<'_>, ordinal: usize) -> PyResult<*mut c_void> {
        let find = || self.attribute(py, "_C")?.getattr("_cuda_getCurrentRawStream");
        let function = self.current_stream.get_or_try_init(py, || find().map(Bound::unbind))?;
        let stream = function.bind(py).call1((ordinal,))?.extract()?;
        Ok(std::ptr::with_exposed_provenance_mut(stream))
    }

    /// A new vector of bytes on a GPU, from PyTorch's allocator.
    pub fn empty<'py>(
        &self,
        py: Python<'py>,
        ordinal: usize,
        bytes: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let options = PyDict::new(py);
        options.set_item("dtype", self.attribute(py, "uint8")?)?;
        options.set_item("device", ordinal)?;
        self.attribute(py, "empty")?.call((bytes,), Some(&options))
    }
}
