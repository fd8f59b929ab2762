fn main() {
    // A preloaded library stands in for the one whose soname it has.
    let soname = if cfg!(feature = "hip") { "librccl.so.1" } else { "libnccl.so.2" };
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,{soname}");
    // Its threads may outlive a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // A tool that stands in for `ncclSend` must not catch the jump from `pncclSend`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic-functions");
    println!("cargo::rerun-if-changed=build.rs");
}
