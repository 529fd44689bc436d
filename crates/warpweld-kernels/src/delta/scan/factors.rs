//! The scratch in which the WY pass leaves each chunk's factors for the scan.

use bytemuck::{Pod, Zeroable};
use warpweld_simt::arch::has_sm90a;
use warpweld_simt::global::DevPtr;
use warpweld_simt::shared::SharedPtr;

use crate::element::Half;
use crate::recurrent::tensor::HeadTensor;
use crate::tile::{GlobalTile, PerColumn, TILE, has_narrow_range};

/// The size of a *record*, which has each `Field` of two adjacent tokens. The scratch has room for one
/// record for each token, because a chunk may have only one token.
pub const RECORD_BYTES: u32 = 8 * FIELDS as u32;
/// The number of a chunk's matrices: `N`, and the two terms of `Z`. Each is one tile.
pub const MATRICES: u32 = 3;
pub(super) const FIELDS: usize = 6;

/// How the scan takes a chunk. The WY pass chooses that from the chunk's own keys and gates.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Method(pub u32);

impl Method {
    /// The chunk is well conditioned, so `Z` and the updates have one term each. The second is not stored.
    pub const ONE_TERM: Self = Self(0);
    /// The updates cancel each other, so they and `Z` have two terms.
    pub const TWO_TERMS: Self = Self(1);
    /// The recurrence would amplify the rounding of the residuals, or may diverge. The matrices are not used.
    pub const SEQUENTIAL: Self = Self(2);

    /// Whether the kernels for `T` have [`Self::ONE_TERM`], if the keys fit two tiles.
    #[cfg_attr(gpu, inline(always))]
    pub fn has_one_term<T: Half>() -> bool {
        has_sm90a() && !has_narrow_range::<T>()
    }
}

/// The numbers that the scan needs for each token, in the order in which a record holds them. In a
/// [sequential](Method::SEQUENTIAL) chunk, they have no decay from other tokens and no scale.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// The factor of `S Kᵀ`, which is `-c`.
    Key,
    /// The factor of `S Qᵀ`, which is `d` times the scale of the token's column of `N`.
    Query,
    /// The factor of `R Z`, which is `w`. For f16, it also undoes the scale of the token's column of `Z`. In a
    /// sequential chunk, it is the diagonal of `Z`.
    Weight,
    /// The first token has the decay over the whole chunk here, and the second the chunk's [`Method`].
    Chunk,
    /// For f16, the factor of the token's residual, which undoes the scale of its row of the matrices.
    Residual,
    /// For f16, the factor of the token's output, which undoes the scale of its column of `N`.
    Output,
}

/// Where the factors lie. They are indexed by token, so neither pass has to count chunks.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Factors {
    /// `[tokens, heads, 192]` in the activations' type: each token's row of each of the [`MATRICES`].
    pub matrices: HeadTensor,
    /// `[heads, tokens]` records. A chunk's records follow each other from its first token's place on.
    pub records: DevPtr<u8>,
}

impl Factors {
    /// The matrices of a chunk of `rows` tokens.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn matrices(&self, token: u32, head: u32, rows: u32) -> GlobalTile {
        self.matrices.global_tile(token, head, rows, MATRICES * TILE)
    }

    /// The first record of the chunk that starts at `token`, in a batch of `tokens`.
    #[cfg_attr(gpu, inline(always))]
    pub(super) fn records(&self, token: u32, head: u32, tokens: u32) -> DevPtr<u8> {
        let index = u64::from(head) * u64::from(tokens) + u64::from(token);
        self.records.offset(index * u64::from(RECORD_BYTES))
    }

    /// Loads the method of the chunk that starts at `token`.
    ///
    /// # Safety
    /// The WY pass has finished, and had such a chunk.
    #[cfg_attr(gpu, inline(always))]
    pub(super) unsafe fn method(&self, token: u32, head: u32, tokens: u32) -> Method {
        let at = Field::offset(Field::Chunk as u32, 1);
        // SAFETY: every chunk has a first record.
        Method(unsafe { self.records(token, head, tokens).offset::<u32>(at.into()).load() })
    }
}

impl Field {
    /// In a sequential chunk, the logarithm of the token's own decay, to base 2. So a record of zeros changes nothing.
    pub const LOG_DECAY: Self = Self::Residual;

    /// Where one token's number lies, in bytes from its chunk's first record. `field` is a `Field`.
    #[cfg_attr(gpu, inline(always))]
    pub fn offset(field: u32, row: u32) -> u32 {
        row / 2 * RECORD_BYTES + 8 * field + 4 * (row % 2)
    }
}

/// A chunk's records in shared memory.
///
/// # Safety
/// Each load needs the records to have landed, and no thread to be writing them.
#[derive(Clone, Copy)]
pub(super) struct Records(pub SharedPtr);

impl Records {
    pub const BYTES: u32 = TILE / 2 * RECORD_BYTES;

    /// One field, for the tokens in this lane's columns.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn load(self, field: Field) -> PerColumn<8> {
        let first = self.0.offset(Field::offset(field as u32, 0));
        // SAFETY: the records have landed, and there is one for each pair of columns.
        unsafe { PerColumn::load_strided(first, RECORD_BYTES) }
    }

    /// One field of one token.
    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn of(self, field: Field, token: u32) -> f32 {
        // SAFETY: the records have landed, and there is one for each pair of tokens.
        unsafe { self.0.offset(Field::offset(field as u32, token)).load_f32() }
    }

    #[cfg_attr(gpu, inline(always))]
    pub unsafe fn method(self) -> Method {
        // SAFETY: the records have landed.
        Method(unsafe { self.of(Field::Chunk, 1) }.to_bits())
    }
}
