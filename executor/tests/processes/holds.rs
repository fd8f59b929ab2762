//! A call that fails on a GPU holds back the later work of its stream, until the program has the error.
//!
//! These tests wait for a stream through the driver, as a program does that knows only CUDA.

use crate::gpus::{join_with, on_gpus};
use crate::*;
use msccl_devices::{DeviceInternals, Event};
use msccl_executor::OwnedStream;

/// A rank whose only peer has died after one call.
struct Survivor {
    comm: Communicator,
    stream: OwnedStream,
    buffer: Buffer,
}

impl Survivor {
    fn new(me: &Rank, change: impl FnOnce(&mut Options)) -> Survivor {
        let mut options = options(&[("NCCL_DEBUG", "NONE")]);
        options.specialise = msccl_executor::internal::Specialise::Never;
        change(&mut options);
        let comm = join_with(me, "id", options);
        let device = comm.device();
        let (stream, buffer) = (device.create_stream().unwrap(), device.allocate(16).unwrap());
        sum(&comm, &buffer, 4).unwrap();
        me.meet("used");
        if me.rank == 1 {
            me.die();
        }
        Survivor { comm, stream, buffer }
    }

    fn call(&self) -> Result<()> {
        let at = self.buffer.address();
        let call = Operation::all_reduce(at, at, 4, DataType::U32, ReduceOp::Sum);
        // SAFETY: the buffer outlives the communicator.
        unsafe { self.comm.enqueue(&call, self.stream.stream()) }
    }

    fn wait_unawares(&self) {
        self.comm.device().driver().gpu().unwrap().synchronize(self.stream.stream()).unwrap();
    }

    /// Makes a call that fails, and sees that what follows it does not run.
    fn call_and_be_held(&self) {
        self.call().unwrap();
        let (device, start) = (self.comm.device(), Instant::now());
        let gpu = device.driver().gpu().unwrap();
        let later = Event::new(device, gpu, false).unwrap();
        gpu.record(later.handle, self.stream.stream()).unwrap();
        let watchdog = || {
            while self.comm.poll().is_ok() {
                assert!(start.elapsed() < TIMEOUT);
                std::thread::sleep(Duration::from_millis(10));
            }
        };
        std::thread::scope(|scope| _ = scope.spawn(watchdog));
        std::thread::sleep(Duration::from_millis(300));
        assert!(gpu.is_pending(later.handle), "the stream has gone on");
    }
}

/// Tells this test's ranks apart from those that it starts for its other cases.
fn in_case(case: &str, body: impl FnOnce(Rank)) -> String {
    match std::env::var("TEST_CASE") {
        Ok(running) if running != case => String::new(),
        // Under MPS, a process that is ended while its kernel spins would fail the next case's too.
        _ => {
            let wrapper = ["env", "--unset=CUDA_MPS_PIPE_DIRECTORY", &format!("TEST_CASE={case}")];
            on_ranks_under(&wrapper, 2, body)
        }
    }
}

const LOST: &str = "lost rank 1 on ";

on_gpus!(the_stream_goes_on_once_the_program_has_the_error);
fn the_stream_goes_on_once_the_program_has_the_error() {
    type Ask = fn(&Survivor) -> Result<()>;
    let ways: [(&str, Ask); 6] = [
        ("check", |it| it.comm.check()),
        ("poll", |it| it.comm.poll()),
        ("synchronize", |it| it.comm.synchronize()),
        ("stream", |it| it.stream.synchronize()),
        ("call", Survivor::call),
        ("abort", |it| {
            it.comm.abort();
            it.comm.peek()
        }),
    ];
    for (case, ask) in ways {
        in_case(case, |me| {
            let survivor = Survivor::new(&me, |_| {});
            survivor.call_and_be_held();
            assert_says(ask(&survivor), &[LOST]);
            survivor.wait_unawares();
            // The stream may serve another communicator now.
            survivor.stream.synchronize().unwrap();
        });
    }
}

on_gpus!(a_wait_that_began_before_the_fault_gives_it);
fn a_wait_that_began_before_the_fault_gives_it() {
    type Wait = fn(&Survivor) -> Result<()>;
    let ways: [(&str, Wait); 2] =
        [("stream", |it| it.stream.synchronize()), ("destroy", |it| it.comm.finish())];
    for (case, wait) in ways {
        in_case(case, |me| {
            let survivor = Survivor::new(&me, |_| {});
            survivor.call().unwrap();
            assert_says(wait(&survivor), &[LOST]);
        });
    }
}

on_gpus!(a_program_that_never_asks_is_ended_with_the_message);
fn a_program_that_never_asks_is_ended_with_the_message() {
    type GoOn = fn(Survivor);
    let ways: [(&str, GoOn, &str); 3] = [
        (
            "eager",
            |it| it.call().map(|()| it.wait_unawares()).unwrap(),
            "has not asked for the error within 300ms",
        ),
        (
            "replay",
            |it| {
                let graph = it.stream.capture(|| it.call()).unwrap();
                // SAFETY: the buffer outlives the graph.
                unsafe { graph.launch() }.unwrap();
                it.wait_unawares();
            },
            "has not asked for the error within 300ms",
        ),
        ("drop", |it| it.call().unwrap(), "drops the communicator without asking for the error"),
    ];
    for (case, go_on, omission) in ways {
        let printed = in_case(case, |me| {
            let survivor = Survivor::new(&me, |it| it.fault_grace = Duration::from_millis(300));
            me.post("0.is-ended", &[]);
            go_on(survivor);
        });
        let parts = ["the process is ended", omission, LOST, "allreduce of 4 u32"];
        let is_rank = std::env::var("TEST_RANK").is_ok();
        assert!(is_rank || parts.iter().all(|it| printed.contains(it)), "{case}: {printed}");
    }
}
