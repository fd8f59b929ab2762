//! Ranks that share a host and its network, but not their processes, users or IPC.

use crate::*;
use msccl_compiler::Form;

const CONTAINER: [&str; 6] =
    ["unshare", "--map-root-user", "--ipc", "--pid", "--fork", "--mount-proc"];

#[test]
#[ignore = "needs user namespaces"]
fn they_share_memory_and_see_each_other_end() {
    on_ranks_under(&CONTAINER, 3, |me| {
        assert_eq!(std::process::id(), 1);
        let comm = me.join("id", &options(&[("MSCCL_ALGO", "allreduce_allpairs")])).unwrap();
        let buffer = cpu().allocate_shared(4 << 20).unwrap();
        let _window = comm.register_window(buffer.address(), buffer.len()).unwrap();
        sum(&comm, &buffer, 1 << 20).unwrap();
        assert_eq!(comm.last_choice().unwrap().form, Form::Direct);
        assert!((0..3).all(|peer| !comm.path_to(peer).is_network()));
        me.meet("summed");
        if me.rank == 2 {
            // SAFETY: the call has no pointers.
            unsafe { libc::_exit(PASSED) };
        }
        assert_says(small_sum(&comm, 10), &["rank 2", "has ended"]);
    });
}

#[test]
#[ignore = "needs user namespaces and the stand-in CUDA driver"]
fn stand_in_gpus_whose_ipc_handles_stay_inside_use_host_memory() {
    on_ranks_under(&[&CONTAINER[..], &["env", "NCCL_CUMEM_ENABLE=0"]].concat(), 2, |me| {
        let comm = gpus::join(&me, &[]);
        assert_eq!(comm.path_to(1 - me.rank), msccl_wiring::Path::HostMemory);
        sum(&comm, &comm.device().allocate(4000).unwrap(), 1000).unwrap();
    });
}
