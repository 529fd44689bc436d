//! The safetensors file that an operation reads, and the one that it writes.

mod destination;
mod input;
mod tensor;
mod unread;
mod value;

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use safetensors::tensor::TensorView;

pub use destination::{Destination, is_stdout_taken};
pub use input::Input;
pub use tensor::{Tensor, without_ones};
pub use value::Value;

#[derive(clap::Args)]
#[group(skip)]
pub struct Paths {
    /// The safetensors file to read.
    pub input: PathBuf,
    /// The safetensors file to write.
    #[arg(short, long)]
    output: PathBuf,
    /// Passes over the input's tensor, parameter or metadata key of this name. It can be repeated.
    #[arg(long, value_name = "NAME")]
    ignore: Vec<String>,
}

pub struct Files {
    pub input: Input,
    pub output: Destination,
}

impl Paths {
    /// Reads the input, if the output would destroy neither it nor `also_read`.
    pub fn open(&self, also_read: Option<&Path>) -> Result<Files> {
        let output = Destination::new(&self.output, also_read.into_iter().chain([&*self.input]))?;
        Ok(Files { input: Input::read(&self.input, &self.ignore)?, output })
    }
}

impl Files {
    /// Lists what the operation passed over, and writes its results.
    pub fn write(&self, tensors: &[Tensor<'_>], metadata: HashMap<String, String>) -> Result<()> {
        let _ = std::io::stderr().write_all(unread::list(&self.input).as_bytes());
        let mut views = Vec::new();
        for Tensor { name, dtype, shape, bytes } in tensors {
            views.push((name, TensorView::new(*dtype, shape.to_vec(), bytes)?));
        }
        self.output.write(&safetensors::serialize(views, Some(metadata))?)
    }
}
