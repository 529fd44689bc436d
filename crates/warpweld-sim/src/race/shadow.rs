//! Shadow memory: the records of an allocation's accesses.
//!
//! Each granule of 16 bytes has a linked list of records, so bytes with different writers or many
//! readers cost more only where they occur.

use std::ops::Range;

use super::host_copy::Copies;
use super::record::{GRANULE_BYTES, Record};
use super::rules::RaceRules;
use crate::util::map::{IdMap, get_or_insert};

const PAGE_GRANULES: usize = 256;
const PAGE_BYTES: usize = PAGE_GRANULES * GRANULE_BYTES;
/// How many unordered readers of one byte are remembered for each kernel. A weight has thousands of
/// readers.
const READERS_PER_KERNEL: usize = 4;
/// The link that ends a list. No page has a node with this index.
const END: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Shadow {
    /// The pages that a kernel has touched, by number.
    pages: IdMap<Box<Page>>,
    pub(super) copies: Copies,
}

struct Page {
    firsts: [u32; PAGE_GRANULES],
    nodes: Vec<Node>,
    first_free: u32,
}

struct Node {
    record: Record,
    next: u32,
}

pub(super) struct Granule<'a> {
    page: &'a mut Page,
    index: usize,
}

impl Shadow {
    #[inline]
    pub(super) fn granule(&mut self, offset: usize) -> Granule<'_> {
        let page = get_or_insert(&mut self.pages, (offset / PAGE_BYTES) as u64, || {
            Box::new(Page {
                firsts: [END; PAGE_GRANULES],
                nodes: Vec::with_capacity(PAGE_GRANULES),
                first_free: END,
            })
        });
        Granule { page, index: offset % PAGE_BYTES / GRANULE_BYTES }
    }

    /// The offset and the records of each granule in `range`. Untouched pages are skipped.
    pub(super) fn granules_in(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (usize, impl Iterator<Item = &Record> + Clone)> {
        let numbers = range.start / PAGE_BYTES..range.end.div_ceil(PAGE_BYTES);
        let pages = numbers.filter_map(|number| Some((number, self.pages.get(&(number as u64))?)));
        pages.flat_map(move |(number, page)| {
            let first = (range.start / GRANULE_BYTES).max(number * PAGE_GRANULES);
            let end = range.end.div_ceil(GRANULE_BYTES).min((number + 1) * PAGE_GRANULES);
            (first..end)
                .map(|granule| (granule * GRANULE_BYTES, page.records(granule % PAGE_GRANULES)))
        })
    }
}

impl Page {
    #[inline]
    fn records(&self, granule: usize) -> impl Iterator<Item = &Record> + Clone {
        let mut next = self.firsts[granule];
        std::iter::from_fn(move || {
            let node = self.nodes.get(next as usize)?;
            next = node.next;
            Some(&node.record)
        })
    }
}

impl Granule<'_> {
    /// The granule's records, newest first.
    #[inline]
    pub(super) fn records(&self) -> impl Iterator<Item = &Record> + Clone {
        self.page.records(self.index)
    }

    /// Adds the record of an access, and drops the records that it makes redundant.
    #[inline]
    pub(super) fn remember(&mut self, mut new: Record, rules: &RaceRules<'_>) {
        let (bytes, mut same_kernel_readers) = (new.bytes, 0);
        self.trim(|old| {
            if old.same_except_bytes(&new) {
                new.bytes |= std::mem::take(&mut old.bytes);
                new.displaced_witness |= old.displaced_witness;
            } else if new.kind.writes() {
                old.bytes &= !bytes;
            } else if !old.kind.writes() && old.bytes & bytes != 0 {
                let is_witness = old.witness || old.displaced_witness;
                same_kernel_readers += usize::from(old.grid == new.grid);
                if old.grid == new.grid && same_kernel_readers >= READERS_PER_KERNEL {
                    new.displaced_witness |= is_witness;
                    old.bytes &= !bytes;
                } else if !is_witness && subsumes(&new, old) && rules.follows(old, false) {
                    old.bytes &= !bytes;
                }
            }
        });
        let (page, first) = (&mut *self.page, self.index);
        let node = Node { record: new, next: page.firsts[first] };
        if let Some(free) = page.nodes.get_mut(page.first_free as usize) {
            page.firsts[first] = std::mem::replace(&mut page.first_free, free.next);
            *free = node;
        } else {
            page.firsts[first] = page.nodes.len() as u32;
            page.nodes.push(node);
        }
    }

    /// Lets `change` clear bytes of each record, and frees the records that have no bytes left.
    #[inline]
    fn trim(&mut self, mut change: impl FnMut(&mut Record)) {
        let Page { firsts, nodes, first_free } = &mut *self.page;
        let (mut previous, mut at) = (END, firsts[self.index]);
        while let Some(node) = nodes.get_mut(at as usize) {
            change(&mut node.record);
            let next = node.next;
            if node.record.bytes == 0 {
                node.record.message = None;
                node.next = std::mem::replace(first_free, at);
                match nodes.get_mut(previous as usize) {
                    Some(previous) => previous.next = next,
                    None => firsts[self.index] = next,
                }
            } else {
                previous = at;
            }
            at = next;
        }
    }
}

/// Whether any write that does not race with the later read does not race with the earlier one
/// either, given that the two reads are ordered.
#[inline]
fn subsumes(later: &Record, earlier: &Record) -> bool {
    (later.kind, later.order, later.scope) == (earlier.kind, earlier.order, earlier.scope)
}
