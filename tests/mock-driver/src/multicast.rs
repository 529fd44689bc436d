//! Multicast objects.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;

use bytemuck::Zeroable;

use crate::calls::{answer, broken};
use crate::object::{Facts, Object, host};
use crate::state::{Binding, GRANULE, state};
use crate::{mode, vmm};

/// Larger than memory's, so that a caller has to ask for both.
const LEAST_GRANULE: usize = 2 * GRANULE;
const RECOMMENDED_GRANULE: usize = 512 << 20;

#[repr(C)]
struct Properties {
    devices: c_uint,
    bytes: usize,
    handle_types: u64,
    flags: u64,
}

fn member(device: c_int) -> u32 {
    1 << (4 * host() + device as u32)
}

/// The real driver would block here.
pub fn require_whole_team(facts: &Facts) {
    rule!(facts.joined.count_ones() == facts.team, "a bind or map comes before all devices are in");
}

calls! {
    fallible fn cuMulticastGetGranularity(out: &mut usize, properties: &Properties, which: c_int) {
        rule!(mode("multicast") && properties.devices > 1, "multicast cannot be had here");
        answer(out, [LEAST_GRANULE, RECOMMENDED_GRANULE][which as usize])
    }
    fallible fn cuMulticastCreate(handle: &mut u64, properties: &Properties) {
        let &Properties { devices: team, bytes, handle_types, flags } = properties;
        rule!(mode("multicast") && team > 1 && flags == 0, "bad multicast properties");
        rule!(bytes.is_multiple_of(LEAST_GRANULE), "a multicast object is not whole granules");
        rule!(bytes < RECOMMENDED_GRANULE, "a test's small buffer has become huge");
        vmm::permit(handle_types)?;
        let object = Object::create(Facts { bytes, team, handle_types, ..Facts::zeroed() });
        answer(handle, state().add_reference(object))
    }
    fallible fn cuMulticastAddDevice(handle: u64, device: c_int) {
        state().referent(handle).update(|facts| {
            let has_room = facts.joined.count_ones() < facts.team;
            rule!(has_room && facts.joined & member(device) == 0, "a device too many is added");
            facts.joined |= member(device);
        });
        Ok(())
    }
    fallible fn cuMulticastBindMem(
        handle: u64, offset: usize, memory: u64, memory_offset: usize, bytes: usize, flags: u64
    ) {
        let mut state = state();
        let (team, memory) = (state.referent(handle), state.referent(memory));
        let (of_team, of_memory) = (team.facts(), memory.facts());
        rule!(of_team.team > 0 && of_memory.team == 0 && flags == 0, "bad handles or flags");
        require_whole_team(&of_team);
        rule!(of_team.joined & member(of_memory.device) != 0, "the memory's device was not added");
        let whole = [offset, memory_offset, bytes].iter().all(|n| n.is_multiple_of(LEAST_GRANULE));
        let fits = offset + bytes <= of_team.bytes && memory_offset + bytes <= of_memory.bytes;
        rule!(whole && fits, "a binding is not whole granules, or does not fit");
        let shareable = of_team.handle_types == 0 || of_memory.handle_types != 0;
        rule!(shareable, "a shareable multicast object takes only shareable memory");
        let (device, span) = (of_memory.device, (offset, bytes));
        state.bindings.push(Binding { team, memory, device, span });
        Ok(())
    }
    reliable fn cuMulticastUnbind(handle: u64, device: c_int, offset: usize, bytes: usize) {
        let mut state = state();
        let team = state.referent(handle);
        let found = state.bindings.iter().position(|bound| {
            Arc::ptr_eq(&bound.team, &team) && (bound.device, bound.span) == (device, (offset, bytes))
        });
        state.bindings.remove(found.unwrap_or_else(|| broken("an unbind matches no bind")));
        Ok(())
    }
}
