fn main() {
    // A preloaded library stands in for the one whose soname it has.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnccl.so.2");
    // Its threads may outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
