//! Partial copies, prefixes and split views of a buffer, as a user meets them.

use std::fmt::Debug;

use warpweld::{DType, DecodeScale, Quantized, QuantizedMut, Result, Simulator};

#[track_caller]
fn assert_refused(outcome: Result<impl Debug>, words: &[&str]) {
    let message = outcome.expect_err("it must be refused").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn a_partial_copy_touches_only_its_range() -> Result<()> {
    let device = Simulator::new(0)?.device();
    let (stream, mut buffer) = (device.stream()?, device.upload(&[1u16, 2, 3, 4, 5])?);
    buffer.write_at(&stream, 1, &[20, 30])?;
    buffer.write_at(&stream, 4, &[50])?;
    buffer.write_at(&stream, 5, &[])?;
    assert_eq!(buffer.read_range(&stream, 2..5)?, [30, 4, 50]);
    assert!(buffer.read_range(&stream, 5..5)?.is_empty());

    assert_refused(buffer.write(&stream, &[0; 4]), &["`Buffer::write`", "has 5", "`write_at`"]);
    assert_refused(buffer.write_at(&stream, 4, &[0; 2]), &["`Buffer::write_at`", "index 4"]);
    assert_refused(buffer.write_at(&stream, usize::MAX, &[0]), &["`Buffer::write_at`"]);
    assert_refused(buffer.read_range(&stream, 3..6), &["`Buffer::read_range`", "0..5"]);
    assert_eq!(buffer.read(&stream)?, [1, 20, 30, 4, 50]);
    Ok(())
}

#[test]
fn a_kernel_writes_only_the_prefix() -> Result<()> {
    let device = Simulator::new(0)?.device();
    let (stream, scale) = (device.stream()?, device.upload(&[DecodeScale(2.0)])?);
    let (codes, mut y) = (device.upload(&[1i8, 2, 3, 4, 5, 6])?, device.upload(&[-1f32; 6])?);
    let from = Quantized::int8(codes.view_prefix([2, 2])?, scale.view([1])?);
    device.dequantize(from, y.view_prefix_mut([2, 2])?).launch(&stream)?;
    assert_eq!(y.read(&stream)?, [2.0, 4.0, 6.0, 8.0, -1.0, -1.0]);

    assert_refused(y.view([2, 2]), &["`Buffer::view`", "4 elements", "has 6", "`view_prefix`"]);
    assert_refused(y.view_mut([2, 2]), &["`Buffer::view_mut`", "`view_prefix_mut`"]);
    assert_refused(y.view_prefix([7]), &["`Buffer::view_prefix`", "larger buffer"]);
    assert_refused(y.view_prefix_mut([usize::MAX, 2]), &["larger buffer"]);
    Ok(())
}

#[test]
fn an_untyped_tensor_accounts_for_every_byte() -> Result<()> {
    let mut bytes = Simulator::new(0)?.device().zeros::<u8>(10)?;
    let halves = bytes.tensor(DType::F16, &[1, 5])?;
    assert_eq!((halves.shape(), halves.strides()), (&[1, 5][..], &[5, 1][..]));
    assert_refused(bytes.tensor(DType::F32, &[2]), &["is [2],", "8 bytes as f32", "has 10"]);
    assert_refused(bytes.tensor_mut(DType::F32, &[2]), &["`tensor_prefix_mut`"]);
    assert_refused(bytes.tensor_prefix(DType::F32, &[3]), &["12 bytes", "larger buffer"]);
    assert_refused(bytes.tensor_prefix(DType::U8, &[1; 9]), &["`tensor_prefix`", "9 axes"]);
    let start = bytes.view([10])?.address();
    let second = bytes.tensor_prefix_mut(DType::F32, &[2])?.narrow(0, 1..2)?;
    assert_eq!((second.address(), second.dtype(), start % 4), (start + 4, DType::F32, 0));
    Ok(())
}

#[test]
fn the_parts_of_a_split_view_and_a_broadcast_serve_as_operands() -> Result<()> {
    let device = Simulator::new(0)?.device();
    let (stream, one) = (device.stream()?, device.upload(&[DecodeScale(1.0)])?);
    let (row, mut codes) = (device.upload(&[7i8, 8])?, device.zeros::<i8>(2)?);
    let mut matrix = device.upload(&[1f32, 0.0, 0.0, 2.0, 0.0, 0.0])?;
    let (left, right) = matrix.view_mut([2, 3])?.split_at(1, 1)?;
    let both_rows = row.view([2])?.as_strided([2, 2], [0, 1], 0)?;
    device.dequantize(Quantized::int8(both_rows, one.view([1])?), right).launch(&stream)?;
    let to = QuantizedMut::int8(codes.view_mut([2, 1])?, one.view([1])?);
    device.quantize(left.as_view(), to).launch(&stream)?;
    assert_eq!(matrix.read(&stream)?, [1.0, 7.0, 8.0, 2.0, 7.0, 8.0]);
    assert_eq!(codes.read(&stream)?, [1, 2]);
    Ok(())
}
