# Builds versus_mpi.c in $folder, which is removed at exit. Sourced from the repository root.
[[ -n ${LIBRARY-} ]] || cargo build --release --locked
folder=$(mktemp -d)
trap 'rm -r "$folder"' EXIT
cp "${LIBRARY:-target/release/libnccl.so}" "$folder/libnccl.so.2"
mpicc -O2 -I executor/nccl/include benches/versus_mpi.c "$folder/libnccl.so.2" -Wl,-rpath,"$folder" \
    -o "$folder/versus_mpi"
