fn main() -> std::process::ExitCode {
    // SAFETY: no thread has been started.
    #[allow(unsafe_code)]
    unsafe {
        msccl::main()
    }
}
