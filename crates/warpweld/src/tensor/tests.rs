//! Tests of the transforms. The property tests compare them with plain lists of elements.

use std::collections::BTreeSet;
use std::fmt::Debug;

use proptest::collection::vec;
use proptest::prelude::*;

use super::layout::{Layout, product};
use super::untyped::{TensorMut, TensorRef};
use super::view::{View, ViewMut};
use crate::dtype::DType;
use crate::error::Result;

fn matrix() -> View<'static, f32, 2> {
    View::new(Layout::contiguous(1000, [4, 6], None))
}

fn matrix_mut() -> ViewMut<'static, f32, 2> {
    ViewMut::new(matrix().layout)
}

/// `len` bytes at address 0, so that an element's address is its index.
fn bytes(len: usize) -> TensorRef<'static> {
    TensorRef::new(Layout::contiguous(0, [len], None), DType::U8)
}

/// The indices of a tensor's elements, in row-major order.
fn elements(start: usize, shape: &[usize], strides: &[usize]) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![start], |outer, (&length, &stride)| {
        outer.iter().flat_map(|first| (0..length).map(move |i| first + i * stride)).collect()
    })
}

fn elements_of(tensor: TensorRef<'_>) -> Vec<usize> {
    elements(tensor.address() as usize, tensor.shape(), tensor.strides())
}

#[track_caller]
fn assert_refused(outcome: Result<impl Debug>, words: &[&str]) {
    let message = outcome.expect_err("it must be refused").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

#[test]
fn narrowing_moves_the_start_and_keeps_the_strides() -> Result<()> {
    let window = matrix().narrow(0, 1..3)?.narrow(1, 2..5)?;
    assert_eq!((window.address(), window.shape(), window.strides()), (1032, [2, 3], [6, 1]));
    assert_refused(matrix().narrow(1, 2..7), &["`range` of `narrow`", "0..6", "[4, 6]"]);
    assert_refused(matrix().narrow(2, 0..0), &["`axis` of `narrow`", "0..2"]);
    Ok(())
}

#[test]
fn reshaping_keeps_the_elements_and_their_order() -> Result<()> {
    assert_eq!(matrix().reshape([2, 3, 4])?.strides(), [12, 4, 1]);
    assert_refused(matrix().reshape([25]), &["`reshape`", "25", "24", "`narrow`"]);
    assert!(matrix().reshape([usize::MAX, 2]).is_err());
    assert_refused(matrix().narrow(1, 0..3)?.reshape([12]), &["`reshape`", "[6, 1]"]);
    let columns = matrix().narrow(1, 2..6)?;
    assert_eq!(columns.reshape([2, 2, 2, 2])?.strides(), [12, 6, 2, 1]);
    assert_eq!(columns.reshape([4, 1, 4])?.strides(), [6, 4, 1]);
    assert!(columns.reshape([2, 8]).is_err());
    assert_eq!(matrix().reshape([3, 8])?.strides(), [8, 1]);
    assert_eq!(matrix().reshape([24])?.reshape([2, 1, 12])?.strides(), [12, 12, 1]);
    assert_eq!(matrix().narrow(1, 0..1)?.reshape([4])?.reshape([2, 2])?.strides(), [12, 6]);
    Ok(())
}

#[test]
fn permuting_moves_lengths_and_strides_together() -> Result<()> {
    let transposed = matrix_mut().transpose(0, 1)?;
    assert_eq!((transposed.shape(), transposed.strides()), ([6, 4], [1, 6]));
    let permuted = matrix().reshape([2, 3, 4])?.permute([2, 0, 1])?;
    assert_eq!((permuted.shape(), permuted.strides()), ([4, 2, 3], [1, 12, 4]));
    let untyped = TensorRef::from(permuted).permute(&[1, 2, 0])?.transpose(0, 2)?;
    assert_eq!((untyped.shape(), untyped.strides()), (&[4, 3, 2][..], &[1, 4, 12][..]));
    assert_refused(matrix().permute([1, 1]), &["`order` of `permute`", "0..2"]);
    assert_refused(untyped.permute(&[1, 0]), &["`order` of `permute`", "0..3"]);
    assert_refused(untyped.transpose(0, 3), &["`axis` of `transpose`", "0..3"]);
    Ok(())
}

#[test]
fn splitting_gives_two_parts_that_cover_the_tensor() -> Result<()> {
    let (left, right) = matrix_mut().split_at(1, 2)?;
    assert_eq!((left.address(), left.shape(), left.strides()), (1000, [4, 2], [6, 1]));
    assert_eq!((right.address(), right.shape(), right.strides()), (1008, [4, 4], [6, 1]));
    let (all, none) = TensorMut::from(right).split_at(0, 4)?;
    assert_eq!((all.shape(), none.shape()), (&[4, 4][..], &[0, 4][..]));
    assert_refused(matrix().split_at(1, 7), &["`index` of `split_at`", "at most 6"]);
    // The gaps of `left` hold the elements of `right`.
    assert_refused(left.as_strided([8], [1], 0), &["`as_strided`", "contiguous"]);
    let repeated = Layout { strides: [0, 1], ..matrix().layout };
    assert_refused(ViewMut::<f32, 2>::new(repeated).split_at(0, 2), &["`split_at`", "overlap"]);
    View::<f32, 2>::new(repeated).split_at(0, 2).map(drop)
}

#[test]
fn a_strided_view_stays_inside_and_only_a_reader_may_repeat_elements() -> Result<()> {
    let padded = matrix_mut().as_strided([3, 2, 2], [8, 1, 2], 4)?;
    assert_eq!((padded.address(), padded.strides()), (1016, [8, 1, 2]));
    assert_refused(matrix().as_strided([3, 2, 2], [8, 1, 2], 5), &["spans 25", "has 24"]);
    assert_eq!(matrix().as_strided([100, 24], [0, 1], 0)?.shape(), [100, 24]);
    assert_refused(matrix_mut().as_strided([2, 24], [0, 1], 0), &["`as_strided`", "overlap"]);
    assert_refused(matrix().as_strided([usize::MAX, 2], [0, 0], 0), &["addressed"]);
    assert_refused(matrix().as_strided([1], [usize::MAX], 0), &["addressed"]);
    assert!(matrix().as_strided([1], [1], usize::MAX).is_err());
    Ok(())
}

#[test]
fn untyped_tensors_never_show_their_padding() -> Result<()> {
    let tensor = TensorRef::from(matrix());
    assert_eq!(format!("{tensor:?}"), "f32 [4, 6] with strides [6, 1] at 0x3e8");
    assert_refused(tensor.narrow(1, 0..7), &["of [4, 6]"]);
    assert_refused(tensor.narrow(2, 0..1), &["[4, 6] has the axes 0..2"]);
    assert_refused(tensor.reshape(&[5, 5]), &["is [5, 5],", "[4, 6] has 24"]);
    assert_refused(tensor.narrow(1, 0..3)?.reshape(&[12]), &["[4, 3]", "[6, 1],", "[12];"]);
    assert_refused(tensor.reshape(&[24, 1, 1, 1, 1, 1, 1, 1, 1]), &["9 axes", "most is 8"]);
    assert_refused(tensor.as_strided(&[2, 2], &[1], 0), &["`strides`", "[2, 2]"]);
    assert_refused(tensor.layout::<3>("x", DType::F32), &["`x` has shape [4, 6]", "3 axes"]);
    assert_refused(tensor.layout::<2>("x", DType::Bf16), &["`x` has type f32", "bf16"]);
    assert_eq!(tensor.layout::<2>("x", DType::F32)?.strides, [6, 1]);
    let scalar = bytes(1).reshape(&[])?;
    assert_eq!((scalar.shape(), scalar.reshape(&[1, 1])?.shape()), (&[][..], &[1, 1][..]));
    Ok(())
}

fn shapes_and_strides() -> impl Strategy<Value = (Vec<usize>, Vec<usize>)> {
    vec((0..5usize, 0..17usize), 0..4).prop_map(|axes| axes.into_iter().unzip())
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn as_strided_accepts_what_fits_and_never_lets_a_writer_overlap(
        (shape, strides) in shapes_and_strides(),
        offset in 0..8usize,
    ) {
        let expected = elements(offset, &shape, &strides);
        let reader = bytes(48).as_strided(&shape, &strides, offset).ok();
        let fits = expected.iter().all(|&index| index < 48);
        prop_assert_eq!(reader.map(elements_of), fits.then(|| expected.clone()));
        if TensorMut(bytes(48)).as_strided(&shape, &strides, offset).is_ok() {
            prop_assert!(fits && BTreeSet::from_iter(&expected).len() == expected.len());
        }
    }

    #[test]
    fn a_reshaped_tensor_lists_the_same_elements(
        (shape, strides) in shapes_and_strides(),
        mut new_shape in vec(1..5usize, 0..3),
    ) {
        new_shape.retain(|&length| product(&shape).is_multiple_of(length));
        new_shape.push(product(&shape) / product(&new_shape));
        let tensor = bytes(256).as_strided(&shape, &strides, 0)?;
        if let Ok(reshaped) = tensor.reshape(&new_shape) {
            prop_assert_eq!(elements_of(reshaped), elements_of(tensor));
        }
    }
}
