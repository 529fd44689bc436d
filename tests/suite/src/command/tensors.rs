//! The contents of a safetensors file.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result};
use bytemuck::Pod;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

#[derive(Clone, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// The shape as entries, rows and columns.
    pub fn batched_shape(&self) -> [usize; 3] {
        let mut shape = [1; 3];
        shape[3 - self.shape.len()..].copy_from_slice(&self.shape);
        shape
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Tensors {
    pub by_name: BTreeMap<String, Tensor>,
    pub metadata: Option<HashMap<String, String>>,
}

impl Tensors {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| path.display().to_string())?;
        let own = |(name, view): (String, TensorView)| {
            let (dtype, shape, bytes) = (view.dtype(), view.shape().into(), view.data().into());
            (name, Tensor { dtype, shape, bytes })
        };
        Ok(Self {
            by_name: SafeTensors::deserialize(&bytes)?.tensors().into_iter().map(own).collect(),
            metadata: SafeTensors::read_metadata(&bytes)?.1.metadata().clone(),
        })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let mut views = Vec::new();
        for (name, Tensor { dtype, shape, bytes }) in &self.by_name {
            views.push((name, TensorView::new(*dtype, shape.clone(), bytes)?));
        }
        Ok(std::fs::write(path, safetensors::serialize(views, self.metadata.clone())?)?)
    }

    /// A copy with one tensor added or replaced.
    pub fn with<T: Pod>(&self, name: &str, dtype: Dtype, shape: &[usize], values: &[T]) -> Self {
        let tensor =
            Tensor { dtype, shape: shape.into(), bytes: bytemuck::cast_slice(values).into() };
        let mut copy = self.clone();
        copy.by_name.insert(name.into(), tensor);
        copy
    }

    /// A copy with one metadata key added or replaced.
    pub fn noted(&self, key: &str, value: &str) -> Self {
        let mut copy = self.clone();
        copy.metadata.get_or_insert_default().insert(key.into(), value.into());
        copy
    }

    /// A copy in which one tensor has the same bytes under another type and shape.
    pub fn viewed(&self, name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        self.with(name, dtype, shape, &self.by_name[name].bytes)
    }

    pub fn get(&self, name: &str) -> Result<&Tensor> {
        self.by_name.get(name).with_context(|| format!("there is no tensor `{name}`"))
    }

    pub fn values<T: Pod>(&self, name: &str) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(&self.get(name)?.bytes))
    }
}
