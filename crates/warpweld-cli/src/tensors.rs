//! Reading and writing safetensors files.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::Value;

/// A file starts with the length of its header.
const LENGTH_BYTES: usize = size_of::<u64>();

pub struct Input {
    bytes: Vec<u8>,
    data_start: usize,
    header: Metadata,
}

#[derive(Clone, Copy)]
pub struct Tensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [usize],
    pub bytes: &'a [u8],
}

impl Input {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (header_bytes, header) = SafeTensors::read_metadata(&bytes).map_err(|error| {
            use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
            let (path, len) = (path.display(), bytes.len());
            match error {
                HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => anyhow!(
                    "{path} is truncated or damaged: its {len} bytes are not what its header promises"
                ),
                other => anyhow!("{path} is not a valid safetensors file: {other}"),
            }
        })?;
        Ok(Self { bytes, data_start: LENGTH_BYTES + header_bytes, header })
    }

    pub fn tensor<'a>(&'a self, name: &'a str) -> Option<Tensor<'a>> {
        let info = self.header.info(name)?;
        let bytes = &self.bytes[self.data_start..][info.data_offsets.0..info.data_offsets.1];
        Some(Tensor { name, dtype: info.dtype, shape: &info.shape, bytes })
    }

    pub fn required<'a>(&'a self, name: &'a str) -> Result<Tensor<'a>> {
        self.tensor(name).with_context(|| format!("the input has no tensor `{name}`"))
    }

    /// An entry of the metadata.
    pub fn note(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// A number from the JSON object that the metadata holds as `params`.
    pub fn parameter(&self, name: &str) -> Result<Option<f64>> {
        let Some(text) = self.note("params") else {
            return Ok(None);
        };
        let params: Value = serde_json::from_str(text)
            .with_context(|| format!("the metadata's `params` is not JSON, so give `--{name}`"))?;
        let number = |value: &Value| {
            value.as_f64().with_context(|| format!("`{name}` in `params` is {value}, not a number"))
        };
        params.get(name).map(number).transpose()
    }
}

impl Tensor<'_> {
    /// The elements, if the tensor has this type and shape.
    pub fn values<T: Pod>(self, dtype: Dtype, shape: &[usize]) -> Result<Vec<T>> {
        let name = self.name;
        ensure!(self.dtype == dtype, "`{name}` has type {}, but {dtype} is needed", self.dtype);
        ensure!(
            self.shape == shape,
            "`{name}` has shape {:?}, but {shape:?} is needed",
            self.shape
        );
        Ok(bytemuck::pod_collect_to_vec(self.bytes))
    }

    /// The only element of an `f32` tensor of any rank.
    pub fn scalar(self) -> Result<f32> {
        Ok(self.values(Dtype::F32, &vec![1; self.shape.len()])?[0])
    }

    /// The same, if it can be a scale.
    pub fn positive(self) -> Result<f32> {
        let (name, value) = (self.name, self.scalar()?);
        ensure!(
            value > 0.0 && value.is_finite() && value.recip().is_finite(),
            "`{name}` is {value}, but it and its reciprocal must be finite and positive"
        );
        Ok(value)
    }
}

/// Writes a file that appears whole or not at all.
pub fn write(path: &Path, tensors: &[Tensor<'_>], metadata: HashMap<String, String>) -> Result<()> {
    let mut views = Vec::new();
    for Tensor { name, dtype, shape, bytes } in tensors {
        views.push((name, TensorView::new(*dtype, shape.to_vec(), bytes)?));
    }
    let bytes = safetensors::serialize(views, Some(metadata))?;
    write_bytes(path, &bytes)
}

/// The same for a file of any kind.
pub fn write_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    // A rename would replace a link, or a device such as /dev/null, and not write to it.
    let dangling = |_| fs::read_link(path).map(|target| path.with_file_name("").join(target));
    let path = fs::canonicalize(path).or_else(dangling).unwrap_or_else(|_| path.into());
    if path.exists() && !path.is_file() {
        return Ok(fs::write(path, bytes)?);
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let permissions =
        path.metadata().map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let mut file = tempfile::Builder::new()
        .permissions(permissions)
        .tempfile_in(folder.unwrap_or(Path::new(".")))?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
