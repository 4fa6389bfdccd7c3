use crate::module::translate;

fn kernel(body: &str) -> Result<String, String> {
    translate(&format!(".visible .entry k(\n.param .u64 p\n)\n{{\n{body}\n}}"))
}

#[test]
fn whatever_is_not_known_fails_with_its_line() {
    kernel("add.rn.f32 %f1, %f2, %f3;").unwrap();
    for unknown in [
        "add.f32 %f1, %f2, %f3",
        "add.rz.f32 %f1, %f2, %f3",
        "add.sat.s32 %r1, %r2, %r3",
        "add.s32 %r1, %r2",
        "div.approx.f32 %f1, %f2, %f3",
        "cvt.rz.f32.f64 %f1, %fd1",
        "ld.shared.u32 %r1, [%rd1]",
        "ld.global.v2.u32 %r1, [%rd1]",
        "atom.global.add.f32 %f1, [%rd1], %f2",
        "shfl.sync.down.b32 %r1, %r2, 1, 31, -1",
        "bar.sync 1",
        ".shared .align 4 .b8 tile[16]",
    ] {
        assert_eq!(
            kernel(&format!("{unknown};")),
            Err(format!("line 5: cannot execute `{unknown}`"))
        );
    }
}
