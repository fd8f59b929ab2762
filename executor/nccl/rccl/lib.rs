//! `librccl.so`: the code and exports of `libnccl.so`, linked again since a file has only one soname.

extern crate nccl;
