//! Checks the CUDA backend on a real GPU. `cargo xtask gpu-check` builds it.

fn main() -> std::process::ExitCode {
    meshd_uring::gpu_check_main()
}
