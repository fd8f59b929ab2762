//! Ranks without peer access, machines that a variable describes, and memory that peers cannot reach.

use super::*;
use cudarc::driver::sys;
use msccl_compiler::{Collective, CollectiveKind, Placement, Rank, Shape};
use msccl_executor::{Address, DataType, Group, Operation, ReduceOp};
use msccl_selection::{Fabric, Reach, Selector, Settings};
use msccl_topology::Host;

fn options_with(target: Target, (name, value): (&str, &str), way: Option<Way>) -> Options {
    target.options_under(|it| (it == name).then(|| value.to_owned()), way)
}

/// Calls of every kind, and then a message from each rank to each other.
fn assert_calls_and_messages_right(target: Target, ranks: usize, options: &Options) -> Vec<Rig> {
    let (calls, bytes) = if target.is_emulated() { (8, 1 << 13) } else { (30, 4 << 20) };
    let (rigs, mut random) = (target.rigs_with(ranks, bytes, options), fastrand::Rng::with_seed(4));
    let trials: Vec<_> =
        (0..calls).map(|_| calls::random_trial(&mut random, ranks, bytes)).collect();
    assert_right(&rigs, &trials);

    let allocate = |rig: &Rig| rig.comm.device().allocate(2 * ranks).unwrap();
    let buffers: Vec<_> = rigs.iter().map(allocate).collect();
    let exchange = |rig: &Rig| {
        let (rank, mut group) = (rig.comm.rank(), Group::new());
        let mut bytes: Vec<_> = (0..ranks).map(|peer| (rank * ranks + peer) as u8).collect();
        buffers[rank].write(0, &bytes)?;
        for peer in 0..ranks {
            let [from, to] = [peer, ranks + peer].map(|at| buffers[rank].address() + at as u64);
            let (send, receive) = (
                Operation::send(from, 1, DataType::U8, peer),
                Operation::receive(to, 1, DataType::U8, peer),
            );
            [send, receive]
                .into_iter()
                .for_each(|it| group.push(&rig.comm, it, rig.stream.stream()));
        }
        // SAFETY: the buffers outlive the wait.
        unsafe { group.submit() }.and_then(|()| rig.wait())?;
        buffers[rank].read(ranks, &mut bytes).map(|()| bytes)
    };
    let received = on_each(&rigs, exchange).unwrap().concat();
    assert!(
        received
            .into_iter()
            .eq((0..ranks * ranks).map(|at| (at % ranks * ranks + at / ranks) as u8))
    );
    rigs
}

on_targets!(without_peer_access_messages_go_through_host_memory: lanes32, gpu, hosts);
fn without_peer_access_messages_go_through_host_memory(target: Target) {
    for protocol in [Protocol::Ll, Protocol::Simple] {
        let way = Some((Form::Staged, protocol));
        let mut options = options_with(target, ("NCCL_P2P_DISABLE", "1"), way);
        // LL's flags wrap around on the way.
        options.first_round = (1 << 32) - 4;
        let rigs = assert_calls_and_messages_right(target, 4, &options);
        // The CPU's ranks have no other memory than the host's.
        let expected = if target == Target::Cpu { Path::IDEAL } else { Path::HostMemory };
        assert_eq!(rigs[0].comm.path_to(1), expected);
    }
}

on_targets!(a_described_machine_decides_the_paths_and_the_choice: lanes64, gpu);
fn a_described_machine_decides_the_paths_and_the_choice(target: Target) {
    let dgx1 = Host::preset("dgx1", 0).unwrap().cluster(None).unwrap();
    let options = |way| options_with(target, ("MSCCL_TOPOLOGY", "dgx1"), way);
    let ways = [(Form::Direct, Protocol::Simple), (Form::Staged, Protocol::Ll128)];
    for way in ways.into_iter().filter(|&it| target.allows(it)) {
        assert_calls_and_messages_right(target, 6, &options(Some(way)));
    }
    let rigs = target.rigs_with(6, 1 << 20, &options(None));
    // Rank 0 has NVLinks to the next four, and reaches rank 5 only across both CPUs.
    assert_eq!(rigs[0].comm.path_to(5), Path::HostMemory);
    let shape = Shape { collective: Collective::AllGather, ranks: 6, segment_chunks: 1 };
    assert_right(&rigs, &[Trial::new(shape, 1 << 12)]);
    if target.is_emulated() {
        assert_eq!(rigs[0].comm.path_to(4), Path::IDEAL);
        let predicted = Selector::on_topology(&Settings::default(), Fabric::new(6), dgx1).unwrap();
        let [used, predicted] = [rigs[0].comm.selector(), &predicted].map(|selector| {
            let selection =
                selector.select(CollectiveKind::AllReduce, Rank(0), Placement::InPlace).unwrap();
            selection.candidates()[selection.choose(1 << 26, Reach::Expected).unwrap()].name.clone()
        });
        assert_eq!(used, predicted);
    }
}

const PAGE_BYTES: usize = 2 << 20;

/// Memory of a device's default pool, and memory of the virtual memory calls. Neither is freed.
fn special_memory(device: &Device) -> [Address; 2] {
    let location = sys::CUmemLocation {
        type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device.ordinal() as i32,
    };
    let access = sys::CUmemAccessDesc {
        location,
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    let (mut context, mut pooled, mut mapped, mut pages) = (std::ptr::null_mut(), 0, 0, 0);
    // SAFETY: each call gets pointers to live values, and what the calls before it made.
    let outcomes = unsafe {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location,
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: std::mem::zeroed(),
        };
        [
            sys::cuDevicePrimaryCtxRetain(&mut context, location.id),
            sys::cuCtxPushCurrent_v2(context),
            sys::cuMemAllocAsync(&mut pooled, PAGE_BYTES, std::ptr::null_mut()),
            sys::cuStreamSynchronize(std::ptr::null_mut()),
            sys::cuMemAddressReserve(&mut mapped, PAGE_BYTES, 0, 0, 0),
            sys::cuMemCreate(&mut pages, PAGE_BYTES, &properties, 0),
            sys::cuMemMap(mapped, PAGE_BYTES, 0, pages, 0),
            sys::cuMemSetAccess(mapped, PAGE_BYTES, &access, 1),
            sys::cuCtxPopCurrent_v2(&mut context),
        ]
    };
    assert_eq!(outcomes, [sys::CUresult::CUDA_SUCCESS; 9]);
    [pooled, mapped]
}

on_targets!(memory_that_peer_access_does_not_cover_is_staged: stand_in, gpu);
fn memory_that_peer_access_does_not_cover_is_staged(target: Target) {
    const COUNT: usize = 3001;
    let (devices, direct) = (target.devices(2), (Form::Direct, Protocol::Simple));
    let driver = devices[1].driver();
    let [own, other] = [0, 1].map(|rank| devices[rank].allocate(4 * COUNT).unwrap());
    let polled = devices[1].allocate_as(4 * COUNT, msccl_devices::MemoryKind::Polled).unwrap();
    let special = match devices[1].backend() {
        Backend::Cuda => special_memory(&devices[1]).to_vec(),
        // HIP's back end takes only its own ordinary allocations for plain.
        _ => vec![polled.address()],
    };
    let memory =
        [(other.address(), true)].into_iter().chain(special.into_iter().map(|it| (it, false)));
    let rigs = target.rigs(2, 0, Some(direct).filter(|&it| target.allows(it)));
    for (address, is_plain) in memory {
        assert_eq!(driver.plain_allocation(address + 8).is_some(), is_plain);
        let sum = |rig: &Rig| {
            let (at, driver) =
                ([own.address(), address][rig.comm.rank()], rig.comm.device().driver());
            let mut values = vec![1 + rig.comm.rank() as u32; COUNT];
            let call = Operation::all_reduce(at, at, COUNT, DataType::U32, ReduceOp::Sum);
            // SAFETY: the memory has room for the values, and outlives the wait.
            unsafe {
                driver.write(at, bytemuck::cast_slice(&values))?;
                rig.comm.enqueue(&call, rig.stream.stream()).and_then(|()| rig.wait())?;
                driver.read(at, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
            }
        };
        assert_eq!(on_each(&rigs, sum).unwrap().concat(), [3; 2 * COUNT]);
        let is_reached = target.allows(direct) && (is_plain || devices[1].ordinal() == 0);
        assert_eq!(rigs[1].comm.last_choice().unwrap().form == Form::Direct, is_reached);
    }
}
