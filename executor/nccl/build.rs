//! Also the build script of `rccl/`.

fn main() {
    // A preloaded library stands in for the one whose soname it has.
    let is_rccl = env!("CARGO_PKG_NAME") == "msccl-rccl";
    let soname = if is_rccl { "librccl.so.1" } else { "libnccl.so.2" };
    // Cargo would pass a `rustc-link-arg-cdylib` on to `rccl/`, which would then get both sonames.
    println!("cargo::rustc-link-arg=-Wl,-soname,{soname}");
    // Its threads may outlive a `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    // A tool that stands in for `ncclSend` must not catch the jump from `pncclSend`.
    println!("cargo::rustc-link-arg=-Wl,-Bsymbolic-functions");
    // Cargo runs a script again whenever the script itself has changed.
    println!("cargo::rerun-if-changed=Cargo.toml");
}
