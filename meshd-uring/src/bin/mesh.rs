//! The command.

#[global_allocator]
static ALLOCATOR: meshd_uring::Allocator = meshd_uring::Allocator;

fn main() -> std::process::ExitCode {
    meshd_uring::mesh_main()
}
