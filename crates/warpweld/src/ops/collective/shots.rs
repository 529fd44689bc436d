//! The algorithms with barriers.

use bytemuck::Zeroable;
use warpweld_kernels::batch::Divisor;
use warpweld_kernels::collective::{Addends, EntryBarrier, Order, PeerPtrs, Reduction, Shards};
use warpweld_kernels::element::PACK;
use warpweld_kernels::matrix::Matrix;
use warpweld_kernels::row::RowParams;

use super::Algorithm;
use super::call::{Call, Room, shifted};
use super::chain::{BarrierConfig, Launcher, Whose};
use super::gather::Gather;
use super::offer::Share;
use super::places::{Adjust, Area, Symmetric, callers, is_aligned, local, staged};
use crate::Result;

impl Launcher<'_> {
    pub fn one_shot(&self, call: &Call) -> Result<()> {
        // Peers would still be reading what this rank has overwritten.
        let overwritten = [call.rows.plain, call.rows.epilogue.residual_out];
        let input = self.symmetric(call, call.input);
        let input = input.filter(|_| !overwritten.iter().any(|&output| same(output, call.input)));
        let chain = self.signed([Algorithm::OneShot as u64]).signed_for(input, None);
        call.in_pieces(self.room(call, input.is_none()), |piece| {
            let (addends, entry) = chain.offer(piece, input, Share::Everything)?;
            let ends = BarrierConfig { entry, exit: self.last_barrier(input.is_some()) };
            if !piece.is_plain() {
                return chain.sum_rows(ends, piece, (addends, PeerPtrs::zeroed()));
            }
            let to = local(piece.rows.plain).to_ranks(1);
            chain.sum(ends, piece, 0..piece.rows.shape.total_packs(), (addends, to))
        })
    }

    pub fn two_shot(&self, call: &Call, pulls: bool) -> Result<()> {
        let RowParams { epilogue, plain, .. } = call.rows;
        let (input, output) = (self.symmetric(call, call.input), self.symmetric(call, plain));
        // A residual that every rank keeps whole needs every rank to have the sums.
        let by_owners = call.sharded
            || !call.is_plain()
                && !epilogue.residual_out.is_given()
                && (output.is_some() || !plain.is_given());
        let output = output.filter(|_| by_owners || call.is_plain());
        // Sums that a rank fetches go straight into its epilogue. A switch spreads them with fewer bytes.
        // Ragged rows are walked twice, and so would be fetched twice.
        let fetches = !(by_owners || call.is_plain() || self.state.has_multicast())
            && input.is_some_and(|input| is_aligned(input.copies))
            && call.columns.is_multiple_of(PACK);
        let kind = [Algorithm::TwoShot as u64, pulls.into(), by_owners.into(), fetches.into()];
        let chain = self.signed(kind).signed_for(input, output);
        let direct = output.is_some() || by_owners && !plain.is_given() && !call.quantizes();
        let mut room = self.room(call, input.is_none() || !direct);
        if !by_owners {
            return call.in_pieces(room, |piece| match fetches && piece.tokens() >= self.world() {
                true => chain.fetch_sums(piece),
                false => chain.share_sums(piece, output.is_some(), pulls),
            });
        }
        let steps =
            [plain.is_given(), call.sharded, epilogue.residual.is_given(), epilogue.normalises()];
        // Each rank gets rows that its peers have normalised, so they must do that as it would.
        let norm = [epilogue.eps.to_bits().into(), epilogue.beta.is_given().into()];
        let mut chain = chain.signed(steps.map(u64::from)).signed(norm);
        if !plain.is_given() && call.quantizes() {
            chain = chain.signed_for_codes(call);
            // Only what is signed may decide where the pieces are cut.
            room.row_bytes = room.row_bytes.max(Gather::quantized_row_bytes(call));
        }
        let shards = |call: &Call| Shards::deal(call.tokens(), self.world());
        if !call.sharded {
            call.in_pieces(room, |piece| chain.share_results(piece, shards(piece)))?;
        } else {
            let too_large = || call.too_large(room, self.world().min(call.tokens()));
            let mut slices = self.slices(shards(call), room).ok_or_else(too_large)?;
            slices.try_for_each(|rows| chain.share_results(call, rows))?;
        }
        if !(plain.is_given() && call.quantizes()) {
            return Ok(());
        }
        let rows = RowParams {
            shape: call.rows.shape,
            quantized: call.rows.quantized,
            ..Zeroable::zeroed()
        };
        chain.finish(&Call { rows, ..*call }, EntryBarrier::NONE, local(plain), 1)
    }

    /// `call.rows.plain` has only this rank's rows.
    pub fn reduce_scatter(&self, call: &Call) -> Result<()> {
        let input = self.symmetric(call, call.input);
        let chain = self.signed_for(input, None);
        let room = Room { row_bytes: call.pack_bytes(), ..self.room(call, input.is_none()) };
        let shards = Shards::deal(call.tokens(), self.world()).times(call.rows.shape.packs);
        let first = Shards::deal(call.tokens(), self.world()).start(self.rank(), Order::WHOLE);
        let in_place = same(shifted(call.rows.plain, first, 0), shifted(call.input, first, 0));
        for cells in self.slices(shards, room).into_iter().flatten() {
            let (mut addends, entry) = chain.offer(call, input, Share::Part(cells))?;
            // No fence would lie between the switch's load and the store over it.
            if in_place && input.is_some() {
                addends.copies = addends.copies.unicast();
            }
            let ends = BarrierConfig { entry, exit: self.last_barrier(input.is_some()) };
            chain.sum(
                ends,
                call,
                self.own(cells),
                (addends, local(call.rows.plain).to_ranks(1)),
            )?;
        }
        Ok(())
    }

    /// Each rank sums a shard of the cells, and all get the sums.
    fn share_sums(&self, call: &Call, direct: bool, pulls: bool) -> Result<()> {
        let (plain, row_bytes) = (call.rows.plain, call.row_bytes());
        let cells = Shards::deal(call.rows.shape.total_packs(), self.world());
        let (mut addends, entry) =
            self.offer(call, self.symmetric(call, call.input), Share::Part(cells))?;
        let output = self.symmetric(call, plain).filter(|_| direct);
        let to = match output {
            Some(_) if pulls => local(plain).to_ranks(1),
            None if pulls => self.own_area(Area::Next, row_bytes).to_ranks(1),
            Some(output) => self.storable(call, output, &addends),
            None => self.areas(Area::Next, row_bytes).to_ranks(self.world()),
        };
        if pulls {
            addends.copies = addends.copies.unicast();
        }
        let (exit, next) = match output {
            _ if pulls => self.between(call, EntryBarrier::AFTER_OWN_STORES),
            Some(_) => (true, EntryBarrier::NONE),
            None => self.between(call, EntryBarrier::AFTER_PUSHES),
        };
        self.sum(BarrierConfig { entry, exit }, call, self.own(cells), (addends, to))?;

        let (own_area, exact) = (self.own_area(Area::Last, row_bytes), call.exact_row_bytes());
        let (from, whose, exit) = match output {
            Some(output) if pulls => (callers(output.copies, exact), Whose::Peers, true),
            None if pulls => {
                (staged(self.areas(Area::Last, row_bytes), Order::WHOLE), Whose::All, false)
            }
            Some(_) => return Ok(()),
            None if call.is_plain() => (staged(own_area, Order::WHOLE), Whose::All, false),
            None => return self.finish(call, next, own_area, 1),
        };
        let moves = call.moves(cells, from, callers(local(plain), exact));
        self.copy(BarrierConfig { entry: next, exit: self.last_barrier(exit) }, whose, moves)
    }

    /// Each rank sums some rows of a symmetric input, and all fetch them. The ranks own the rows in
    /// turn, so that a walk through them keeps every link busy.
    fn fetch_sums(&self, call: &Call) -> Result<()> {
        let (rank, world, row_bytes) = (self.rank(), self.world(), call.row_bytes());
        let own_rows = |copies: PeerPtrs| PeerPtrs {
            row_bytes: copies.row_bytes * u64::from(world),
            ..copies.moved((copies.row_bytes * u64::from(rank)) as i64)
        };
        let (all, entry) = self.offer(call, self.symmetric(call, call.input), Share::Everything)?;
        let addends = Addends { copies: own_rows(all.copies), ..all };
        let to = own_rows(self.own_area(Area::Next, row_bytes)).to_ranks(1);
        let own = call.on_rows(0, (call.tokens() - rank).div_ceil(world));
        let (exit, next) = self.between(call, EntryBarrier::AFTER_OWN_STORES);
        self.sum(
            BarrierConfig { entry, exit },
            &own,
            0..own.rows.shape.total_packs(),
            (addends, to),
        )?;
        self.finish(call, next, self.areas(Area::Last, row_bytes), world)
    }

    /// Each rank takes its `rows` through the epilogue, and all get `y`, or else its codes.
    fn share_results(&self, call: &Call, rows: Shards) -> Result<()> {
        let (plain, row_bytes) = (call.rows.plain, call.row_bytes());
        let (cells, first) =
            (rows.times(call.rows.shape.packs), rows.start(self.rank(), Order::WHOLE));
        let from_first =
            |copies: PeerPtrs| copies.moved((u64::from(first) * copies.row_bytes) as i64);
        let input = self.symmetric(call, call.input);
        let (all, entry) = self.offer(call, input, Share::Part(cells))?;
        let addends =
            Addends { copies: from_first(all.copies), own: shifted(all.own, first, 0), ..all };
        let mut own =
            Call { padding: Zeroable::zeroed(), ..call.on_rows(first, rows.len(self.rank())) };
        if !plain.is_given() {
            let exit = self.last_barrier(input.is_some() && !call.quantizes());
            self.sum_rows(BarrierConfig { entry, exit }, &own, (addends, PeerPtrs::zeroed()))?;
            return if call.quantizes() { self.gather_quantized(call, rows) } else { Ok(()) };
        }
        own.rows.quantized = Zeroable::zeroed();
        if let Some(output) = self.symmetric(call, plain) {
            own.rows.plain = Zeroable::zeroed();
            return self.sum_rows(
                BarrierConfig { entry, exit: true },
                &own,
                (addends, from_first(self.storable(call, output, &all))),
            );
        }
        let packed = rows.start(self.rank(), Order::PACKED) as usize * row_bytes;
        let to = self.areas(Area::Next, row_bytes).moved(packed as i64).to_ranks(self.world() - 1);
        let (exit, next) = self.between(call, EntryBarrier::AFTER_PUSHES);
        self.sum_rows(BarrierConfig { entry, exit }, &own, (addends, to))?;
        let from = staged(self.own_area(Area::Last, row_bytes), Order::PACKED);
        let moves = call.moves(cells, from, callers(local(plain), call.exact_row_bytes()));
        self.copy(BarrierConfig::entry(next), Whose::Peers, moves)
    }

    /// Takes all rows through the epilogue, from this many copies in turn.
    fn finish(
        &self,
        call: &Call,
        entry: EntryBarrier,
        copies: PeerPtrs,
        holders: u32,
    ) -> Result<()> {
        let (own, holders) = (Matrix::zeroed(), Divisor::new(holders));
        let addends = Addends { copies, own, reduction: Reduction::NONE, holders };
        self.sum_rows(BarrierConfig::entry(entry), call, (addends, PeerPtrs::zeroed()))
    }

    /// An output as the target of every rank's stores. A kernel must not store by multicast to what
    /// it loads by unicast, for no fence would lie between the two.
    fn storable(&self, call: &Call, output: Symmetric, addends: &Addends) -> PeerPtrs {
        let (plain, copies) = (call.rows.plain, output.copies.to_ranks(self.world()));
        let loaded = same(plain, call.input) && addends.copies.multicast.is_null();
        if loaded || same(plain, call.rows.epilogue.residual) { copies.unicast() } else { copies }
    }

    fn symmetric(&self, call: &Call, matrix: Matrix) -> Option<Symmetric> {
        self.state.symmetric(matrix, call.tokens(), call.exact_row_bytes())
    }

    fn signed_for(self, input: Option<Symmetric>, output: Option<Symmetric>) -> Self {
        self.signed([input, output].into_iter().flat_map(Symmetric::words))
    }

    fn room(&self, call: &Call, stages: bool) -> Room {
        let bytes = if stages { self.config.layout.area } else { usize::MAX };
        Room { bytes, row_bytes: call.row_bytes(), in_slots: false }
    }

    fn own(&self, parts: Shards) -> std::ops::Range<u32> {
        let start = parts.start(self.rank(), Order::WHOLE);
        start..start + parts.len(self.rank())
    }

    /// Cuts shards, whose unit takes `room.row_bytes`, so that all ranks' parts fit together.
    pub fn slices(&self, shards: Shards, room: Room) -> Option<impl Iterator<Item = Shards>> {
        let (units, fitting) =
            (shards.start(self.world(), Order::WHOLE), room.bytes / room.row_bytes);
        let most = if units as usize <= fitting { units } else { fitting as u32 / self.world() };
        (most > 0).then(|| shards.slices(most))
    }
}

fn same(one: Matrix, other: Matrix) -> bool {
    one.base.address() == other.base.address()
}

impl Launcher<'_> {
    pub(crate) fn all_reduce(mut self, call: &Call, mut algorithm: Algorithm) -> Result<()> {
        if algorithm == Algorithm::Auto && !call.sharded {
            let symmetric = self.state.symmetric(call.input, call.tokens(), call.exact_row_bytes());
            let rule = self.config.rule(self.state, call.bytes(), symmetric.is_some());
            (algorithm, self.budget) = (rule.algorithm, self.budget.capped(rule.max_blocks));
        }
        match algorithm {
            Algorithm::LamportOneShot => self.lamport_one_shot(call),
            Algorithm::LamportTwoShot => self.lamport_two_shot(call),
            Algorithm::OneShot => self.one_shot(call),
            Algorithm::TwoShotPull => self.two_shot(call, call.is_plain()),
            Algorithm::Auto | Algorithm::TwoShot => self.two_shot(call, false),
        }
    }
}
