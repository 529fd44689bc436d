//! Writes a ring as a plan, has it checked, and runs it: each rank passes its data to the next. A
//! file from MSCCL++ runs in the same way, after `Plan::from_file`.

mod common;

use warpweld::plan::{Builder, Chunks, Collective, ExecutorOptions, Plan};
use warpweld::{Bootstrap, Group, GroupOptions, ThreadBootstrap};

const RANKS: usize = 3;
const LEN: usize = 1024;

fn main() -> warpweld::Result<()> {
    let mut ring = Builder::new("ring", Collective::SendReceive, RANKS, 1);
    for rank in 0..RANKS {
        let (before, next) = ((rank + RANKS - 1) % RANKS, (rank + 1) % RANKS);
        ring.block(rank, 0)
            .copy(Chunks::input(0..1), [Chunks::output(0..1).on(next)])
            .signal([next])
            .wait([before]);
    }
    let plans = [Plan::new(ring)?];
    println!("To run it back to back, the checker added: {}", plans[0].additions());

    let devices = common::devices(RANKS)?;
    let received = ThreadBootstrap::run(RANKS, |bootstrap| {
        let device = &devices[bootstrap.rank()];
        let x = device.upload(&[bootstrap.rank() as u32; LEN])?;
        let (stream, mut y) = (device.stream()?, device.zeros::<u32>(LEN)?);
        let mut group = Group::new(device, &bootstrap, &GroupOptions::new::<f32>(1, 1))?;
        let options = ExecutorOptions::new(LEN * size_of::<u32>());
        let mut executor = group.executor(&bootstrap, &plans, &options)?;

        group.execute(&mut executor, x.view([LEN])?, y.view_mut([LEN])?).launch(&stream)?;
        group.synchronize(&stream)?;
        y.read(&stream)
    })?;
    for (rank, y) in received.into_iter().enumerate() {
        let sender = (rank + RANKS - 1) % RANKS;
        assert_eq!(y?, [sender as u32; LEN]);
        println!("rank {rank} has the data of rank {sender}");
    }
    Ok(())
}
