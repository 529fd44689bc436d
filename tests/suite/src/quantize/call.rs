//! Puts a case in device memory, and makes its calls through the typed builders.

use std::collections::HashMap;
use std::marker::PhantomData;

use anyhow::Result;
use bytemuck::Pod;
use warpweld::{
    Buffer, DecodeScale, Device, E4m3, E8m0, Element, EncodeScale, Format, Quantizable, Quantize,
    Quantized, QuantizedMut, Stream, View, ViewMut,
};
use warpweld_reference::Storage;

use super::case::{Case, PerTensorScale};
use super::expected::Expected;
use crate::harness::image::{Contents, Image, Misalignment, TensorLocation, Uploaded};

/// Scales hold this byte before a call. A GEMM would read it as NaN if it were left in a layout's padding.
const STALE_SCALE: u8 = 0x7F;

/// Each tensor's address and row stride, by name.
pub type Addresses = HashMap<&'static str, (u64, usize)>;

/// The memory of a case, with the calls that use it.
pub struct UploadedCase<'a, T> {
    pub memory: Uploaded,
    pub call: Call<'a, T>,
}

/// The calls of a case. Its `addresses` must hold the case's tensors until its launches have run.
pub struct Call<'a, T> {
    pub device: &'a Device,
    pub case: &'a Case,
    pub addresses: Addresses,
    pub element: PhantomData<T>,
}

impl PerTensorScale {
    fn given(self) -> Option<[f32; 1]> {
        match self {
            Self::Encode(scale) | Self::Decode(scale) => Some([scale]),
            _ => None,
        }
    }
}

fn is_nan<T: Storage + Pod>(bytes: &[u8]) -> bool {
    bytemuck::pod_read_unaligned::<T>(bytes).is_nan()
}

/// Lays out the memory of a case, with each tensor's contents before and after the calls. Also returns
/// the name and the position of each tensor.
pub fn image<T: Element + Storage>(
    case: &Case,
    expected: &Expected<T>,
) -> (Image, Vec<(&'static str, TensorLocation)>) {
    let (mut image, mut locations) = (Image::new(case.packing), Vec::new());
    let (rows, columns) = (case.shape[0] * case.shape[1], case.shape[2]);
    macro_rules! place {
        ($name:literal, $rows:expr, $skew:expr, $before:expr, $after:expr, $is_nan:expr) => {{
            let (before, after): (Option<&[_]>, Option<&[_]>) = ($before, $after);
            let len = before.or(after).map_or(0, <[_]>::len);
            let (shape, is_nan) = ([$rows, len.checked_div($rows).unwrap_or(columns)], $is_nan);
            let contents = Contents { before, after, is_nan };
            locations.push(($name, image.place($name.into(), shape, $skew, contents)));
        }};
    }
    let ([values_skew, codes_skew], dense, never) =
        (case.skews, Misalignment::default(), |_: &[u8]| false);
    let Expected { residual: [residual, z], .. } = expected;
    match case.fp8_input {
        Some(_) => place!("x", rows, values_skew, Some(&expected.fp8_input), None, never),
        None => place!("x", rows, values_skew, Some(&expected.x), None, never),
    }
    if case.residual {
        place!("residual", rows, values_skew, Some(residual), Some(z), is_nan::<T>);
    }
    if case.plain {
        place!("y", rows, values_skew, None, Some(&expected.y), is_nan::<T>);
    }
    place!("gamma", 1, values_skew, Some(&expected.gamma), None, never);
    place!("beta", 1, values_skew, Some(&expected.beta), None, never);
    place!("codes", rows, codes_skew, None, Some(&expected.code.pack(&expected.codes)), never);
    let stale = vec![STALE_SCALE; expected.scales.len()];
    place!("scales", 1, dense, Some(&stale), Some(&expected.scales), never);
    match case.given_scales() {
        Some(scales) => place!("scale", 1, dense, Some(&scales), None, never),
        None if case.scale == PerTensorScale::Absent => {}
        None => place!("scale", 1, dense, None, Some(&expected.global_scales), never),
    }
    if let Some(scale) = case.fp8_input.and_then(PerTensorScale::given) {
        place!("input_scale", 1, dense, Some(&scale), None, never);
    }
    if let Some(bounds) = case.clamp {
        place!("clamp", 1, dense, Some(&bounds), None, never);
    }
    if let Some(counts) = &case.counts {
        place!("counts", 1, dense, Some(counts), None, never);
    }
    if case.sums {
        place!("sums", 1, dense, None, Some(&expected.sums), is_nan::<f32>);
    }
    place!("decoded", rows, values_skew, None, Some(&expected.decoded), is_nan::<T>);
    (image, locations)
}

impl<'a, T: Element + Storage> UploadedCase<'a, T> {
    pub fn new(device: &'a Device, case: &'a Case, expected: &Expected<T>) -> Result<Self> {
        let (image, locations) = image(case, expected);
        let (memory, mut addresses) = (image.upload(device)?, Addresses::new());
        for (name, place) in locations {
            addresses.insert(name, (memory.address(place)?, place.stride));
        }
        Ok(Self { memory, call: Call { device, case, addresses, element: PhantomData } })
    }

    pub fn launch(&self, stream: &Stream) -> Result<()> {
        self.call.quantize(stream)?;
        self.call.dequantize(stream)
    }
}

impl Case {
    /// The static or global scales, if the caller gives them.
    pub fn given_scales(&self) -> Option<Vec<f32>> {
        let scales = (0..self.scales()).flat_map(|index| self.nth_scale(index).given());
        self.scale.given().map(|_| scales.flatten().collect())
    }

    /// Dequantizes codes and scales that were made elsewhere.
    pub fn decode<T: Element>(
        &self,
        device: &Device,
        codes: &[u8],
        scales: &[u8],
    ) -> Result<Vec<T>> {
        let (codes, scales) = (device.upload(codes)?, device.upload(scales)?);
        let scale = device.upload(&self.scale.given().unwrap_or_default())?;
        let (decoded, stream) = (device.zeros::<T>(self.len())?, device.stream()?);
        let addresses = Addresses::from([
            ("codes", (address(&codes)?, self.format.codes_shape(self.shape)?[2])),
            ("scales", (address(&scales)?, 0)),
            ("scale", (address(&scale)?, 0)),
            ("decoded", (address(&decoded)?, self.shape[2])),
        ]);
        Call::<T> { device, case: self, addresses, element: PhantomData }.dequantize(&stream)?;
        Ok(decoded.read(&stream)?)
    }
}

pub fn address<T: Pod>(buffer: &Buffer<T>) -> Result<u64> {
    Ok(buffer.view([buffer.len()])?.address())
}

/// The case's quantized tensor, as a `$tensor` of `$view`s.
macro_rules! quantized {
    ($call:expr, $tensor:ident, $view:ident) => {{
        let (call, &Case { format, layout, scale, in_bytes, .. }) = ($call, $call.case);
        let (shape, scales) = (call.case.padded_shape(), call.case.scales());
        let (codes, len) = (format.codes_shape(shape)?, format.scales_len(layout, shape)?);
        let decodes = matches!(scale, PerTensorScale::Decode(_));
        macro_rules! with {
            ($constructor:ident, $scales:expr) => {
                $tensor::$constructor(call.matrix("codes", codes, $view::from_raw_strided), $scales)
            };
        }
        macro_rules! scales {
            ($type:ty) => {
                call.vector("scales", len, $view::<$type, 1>::from_raw)
            };
        }
        let encode = || call.vector("scale", scales, View::<EncodeScale, 1>::from_raw);
        let decode = || call.vector("scale", scales, View::<DecodeScale, 1>::from_raw);
        match format {
            Format::Int8 if decodes => with!(int8, decode()),
            Format::Int8 => with!(int8, encode()),
            Format::Fp8 if decodes => with!(fp8, decode()),
            Format::Fp8 => with!(fp8, encode()),
            Format::Int8PerToken => with!(int8_per_token, scales!(_)),
            Format::Fp8PerToken => with!(fp8_per_token, scales!(_)),
            Format::Fp8PerGroup if in_bytes => with!(fp8_per_group, scales!(E8m0)),
            Format::Fp8PerGroup => with!(fp8_per_group, scales!(DecodeScale)),
            Format::Fp8PerBlock if in_bytes => with!(fp8_per_block, scales!(E8m0)),
            Format::Fp8PerBlock => with!(fp8_per_block, scales!(DecodeScale)),
            Format::Nvfp4 if scale == PerTensorScale::Absent => with!(nvfp4, scales!(_)),
            Format::Nvfp4 if decodes => with!(nvfp4, scales!(_)).global_scale(decode()),
            Format::Nvfp4 => with!(nvfp4, scales!(_)).global_scale(encode()),
            Format::Mxfp4 => with!(mxfp4, scales!(_)),
            _ => with!(mxfp8, scales!(_)),
        }
        .layout(layout)
    }};
}

impl<T: Element> Call<'_, T> {
    pub fn quantize(&self, stream: &Stream) -> Result<()> {
        let (case, shape @ [.., columns]) = (self.case, self.case.shape);
        let to = self.destination()?;
        if let Some(scale) = case.fp8_input {
            let x = self.matrix("x", shape, View::<E4m3, 3>::from_raw_strided);
            let (call, name) = (self.device.quantize(x, to), "input_scale");
            let call = match scale {
                PerTensorScale::Encode(_) => {
                    call.input_scale(self.vector(name, 1, View::<EncodeScale, 1>::from_raw))
                }
                PerTensorScale::Decode(_) => {
                    call.input_scale(self.vector(name, 1, View::<DecodeScale, 1>::from_raw))
                }
                _ => call,
            };
            return self.count_and_launch(call, stream);
        }
        let mut call =
            self.device.quantize(self.matrix("x", shape, View::<T, 3>::from_raw_strided), to);
        if case.residual {
            call = call.add_residual(self.matrix("residual", shape, ViewMut::from_raw_strided));
        }
        if case.norm {
            call = call.rms_norm(self.vector("gamma", columns, View::from_raw), case.norm_eps);
        }
        if case.norm && case.beta {
            call = call.beta(self.vector("beta", columns, View::from_raw));
        }
        if case.plain {
            call = call.output(self.matrix("y", shape, ViewMut::from_raw_strided));
        }
        self.count_and_launch(call, stream)
    }

    pub fn dequantize(&self, stream: &Stream) -> Result<()> {
        let output = self.matrix("decoded", self.case.shape, ViewMut::<T, 3>::from_raw_strided);
        let call = self.device.dequantize(quantized!(self, Quantized, View), output);
        Ok(if let Some(counts) = self.counts() { call.row_counts(counts) } else { call }
            .launch(stream)?)
    }

    fn destination(&self) -> Result<QuantizedMut<'_, 3>> {
        let (case, mut to) = (self.case, quantized!(self, QuantizedMut, ViewMut));
        if case.scale == PerTensorScale::Computed {
            to = to.compute_global_scale(self.vector("scale", case.scales(), ViewMut::from_raw));
        }
        if let Some(rule) = case.rule {
            to = to.rule(rule);
        }
        if let Some(eps) = case.eps {
            to = to.eps(eps);
        }
        to = to.power_of_two_scales(case.power_of_two).min_scale(case.min_scale);
        if case.clamp.is_some() {
            to = to.clamp(self.vector("clamp", 2, View::from_raw));
        }
        if case.sums {
            to = to.row_sums(self.vector("sums", case.shape[0] * case.shape[1], ViewMut::from_raw));
        }
        Ok(to)
    }

    fn count_and_launch<'a, I: Quantizable>(
        &'a self,
        call: Quantize<'a, I, 3>,
        stream: &Stream,
    ) -> Result<()> {
        Ok(if let Some(counts) = self.counts() { call.row_counts(counts) } else { call }
            .launch(stream)?)
    }

    fn counts(&self) -> Option<View<'_, i32, 1>> {
        self.case.counts.as_ref().map(|counts| self.vector("counts", counts.len(), View::from_raw))
    }

    fn matrix<V>(
        &self,
        name: &str,
        shape: [usize; 3],
        view: unsafe fn(u64, [usize; 3], [usize; 3]) -> V,
    ) -> V {
        let (address, stride) = self.addresses[name];
        // SAFETY: a `Call`'s addresses hold the case's tensors, with these shapes, until its launches
        // have run.
        unsafe { view(address, shape, [shape[1] * stride, stride, 1]) }
    }

    fn vector<V>(&self, name: &str, len: usize, view: unsafe fn(u64, [usize; 1]) -> V) -> V {
        // SAFETY: a `Call`'s addresses hold the case's tensors, with these lengths, until its launches
        // have run.
        unsafe { view(self.addresses[name].0, [len]) }
    }
}
