fn main() {
    // Maturin sets the first variable. Alone it would make a wheel that holds only the module.
    let is_set = |name| {
        println!("cargo::rerun-if-env-changed={name}");
        std::env::var_os(name).is_some()
    };
    if is_set("PYO3_BUILD_EXTENSION_MODULE") & !is_set("PYMSCCL_HAS_PROGRAMS") {
        println!(
            "cargo::error=build the wheel with `pip wheel .`, which adds the command and the library"
        );
    }
}
