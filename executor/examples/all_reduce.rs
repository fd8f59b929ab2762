//! Sums a vector over all ranks, on GPUs if there are any.
//!
//! `cargo run -p msccl-executor --example all_reduce` runs four ranks as threads. Under torchrun,
//! mpirun or srun, each process is one rank.

#![allow(unsafe_code)]

use msccl_executor::{
    Backend, Buffer, Communicator, DataType, Device, Job, Operation, Options, ReduceOp, Result,
};

const COUNT: usize = 1000;

fn main() -> Result<()> {
    let (backend, options) = (Backend::detect(), Options::from_env()?);
    let device = |local_rank: usize| Device::open(backend, local_rank % backend.device_count()?);
    let comms = match Job::from_env()? {
        Some(job) => {
            let (id, device) = (job.unique_id()?, device(job.local_rank)?);
            vec![Communicator::join(&id, job.rank, job.ranks, &device, &options)?]
        }
        None => Communicator::local(&(0..4).map(device).collect::<Result<Vec<_>>>()?, &options)?,
    };

    // Allocating and freeing may wait for the whole GPU, so neither happens while a rank is in a call.
    let buffers = comms.iter().map(|comm| comm.device().allocate(COUNT * size_of::<f32>()));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    std::thread::scope(|scope| {
        let ranks = comms.iter().zip(&buffers);
        let threads: Vec<_> =
            ranks.map(|(comm, buffer)| scope.spawn(|| sum(comm, buffer))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked"))
    })
}

fn sum(comm: &Communicator, buffer: &Buffer) -> Result<()> {
    let mut values = [comm.rank() as f32 + 1.0; COUNT];
    buffer.write(0, bytemuck::cast_slice(&values))?;

    let (stream, address) = (comm.device().create_stream()?, buffer.address());
    let call = Operation::all_reduce(address, address, COUNT, DataType::F32, ReduceOp::Sum);
    // SAFETY: the buffer holds COUNT floats, and nothing touches it until the call has ended.
    unsafe { comm.enqueue(&call, stream.stream()) }?;
    comm.synchronize()?;

    buffer.read(0, bytemuck::cast_slice_mut(&mut values))?;
    let expected = (comm.ranks() * (comm.ranks() + 1) / 2) as f32;
    assert_eq!(values, [expected; COUNT]);
    println!("{comm:?}: every sum is {expected}");
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
